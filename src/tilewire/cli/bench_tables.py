"""Benchmark results as tables for a terminal."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from tilewire.bench import Result, caveat, describe, differing, heading
from tilewire.text import printable


def _ms(value: float) -> str:
    return f"{value * 1e3:.2f} us" if value < 0.1 else f"{value:.3f} ms" if value < 100 else f"{value:.1f} ms"


def _rate(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:.3g}"


class _Figure(NamedTuple):
    label: str
    show: Callable[[float], str]
    meaning: str = ""  # formatted with the result
    in_sweeps: bool = False
    on_cpu: bool = True  # the interpreter overlaps nothing, and its FLOP/s are numpy's


_FIGURES = {
    "total_ms": _Figure("total", _ms, in_sweeps=True),
    "gemm_ms": _Figure("gemm", _ms, in_sweeps=True),
    "communication_ms": _Figure("communication", _ms, in_sweeps=True),
    "overlap_ms": _Figure("overlap", _ms, "both running", in_sweeps=True),
    "idle_ms": _Figure("idle", _ms, "neither running", in_sweeps=True),
    "unfused_ms": _Figure("unfused", _ms, "the fastest steps, one after the other", in_sweeps=True),
    "vendor_unfused_ms": _Figure("vendor's unfused", _ms, "the same, with the vendor's GEMM"),
    "nccl_unfused_ms": _Figure("with NCCL", _ms, "the vendor's GEMM and NCCL", in_sweeps=True),
    "floor_ms": _Figure("floor", _ms, "perfect overlap", in_sweeps=True),
    "vendor_gemm_ms": _Figure("vendor's GEMM alone", _ms),
    "our_gemm_ms": _Figure("our GEMM alone", _ms),
    "attention_alone_ms": _Figure("attention alone", _ms, "{attention_alone_kernel}, on 1/W of the heads"),
    "all_reduce_ms": _Figure("all-reduce", _ms, "of as many bytes"),
    "comm_alone_ms": _Figure("communication alone", _ms, "by {comm_alone_algorithm}, the fastest"),
    "speedup": _Figure("speedup", "{:.2f}x".format, "unfused / total", in_sweeps=True, on_cpu=False),
    "overlap_efficiency": _Figure(
        "overlap efficiency", "{:.2f}".format, "1 is perfect, 0 is none", on_cpu=False
    ),
    "comm_hidden": _Figure(
        "communication hidden", "{:.2f}".format, "(unfused - total) / communication alone", on_cpu=False
    ),
    "tflops": _Figure("TFLOP/s", _rate, in_sweeps=True, on_cpu=False),
    "copy_ms": _Figure("plain copy", _ms, "of the experts' rows"),
    "plain_ms": _Figure("without fp8", _ms, "the same call in the ordinary type"),
    "kernels_ms": _Figure("kernels alone", _ms, "with no wait for the host"),
    "algbw_gb_s": _Figure("algorithm GB/s", _rate, "size / total", in_sweeps=True),
    "busbw_gb_s": _Figure("bus GB/s", _rate, "as nccl-tests defines it", in_sweeps=True),
    "bandwidth_gb_s": _Figure("GB/s", _rate, "of the slowest rank or pair", in_sweeps=True),
    "latency_us": _Figure("round trip", "{:.2f} us".format, "of the slowest pair", in_sweeps=True),
}
_MATRICES = {"bandwidth_gb_s": "GB/s", "latency_us": "us"}
_PARTS = ("gemm_ms", "communication_ms", "overlap_ms", "idle_ms")


def print_results(results: Sequence[Result]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    ran = [result for result in results if not result["error"]]
    if ran:
        console.print(heading(ran), style="bold")
    if len(results) > 1:
        _print_whole(console, _side_by_side(results))
    elif ran:
        _print_one(console, ran[0])
    for note in dict.fromkeys(filter(None, map(caveat, ran))):
        console.print(note)
    for result in ran:
        if result["trace_file"]:
            console.print(f"Tile trace, for Perfetto or tilewire overlap: {printable(result['trace_file'])}")
        if result["debug"]:
            console.print(json.dumps(result, indent=2))
    if len(results) == len(ran) == 1 and ran[0]["mode"] == "cpu":
        console.print(_conclusion(ran[0]), style="bold")


def _conclusion(result: Result) -> str:
    """What a run on a CPU does show."""
    size, kernels = result["world_size"], result["kernels"]
    ranks = f"{size} ranks" if size > 1 else "1 rank"
    ran = f"Ran {' and '.join(kernels.rsplit(', ', 1)) if kernels else 'only torch'} on {ranks}."
    verdicts = {
        True: "Every rank's result was right.",
        False: "A result was WRONG.",
        None: "Nothing was checked.",
    }
    return f"{ran} {verdicts[result['success']]}"


def _shown(result: Result, key: str) -> Any:
    """The figure, or None if this result's table leaves it out."""
    if result["mode"] == "cpu" and not _FIGURES[key].on_cpu:
        return None
    if key == "vendor_unfused_ms" and not result.keys() & {"vendor_gemm_ms", "copy_ms"}:
        return None
    return result.get(key)


def _print_whole(console: Console, table: Table) -> None:
    """A narrow terminal wraps the lines, where rich would cut digits off."""
    console.width = max(
        console.width, console.measure(table, options=console.options.update_width(1000)).maximum
    )
    console.print(table)


def _print_one(console: Console, result: Result) -> None:
    table = Table(box=box.SIMPLE, show_header=False)
    for justify in ("left", "right", "left"):
        table.add_column(justify=justify)
    for key, figure in _FIGURES.items():
        if _shown(result, key) is not None:
            meaning = _spread(result) if key == "total_ms" else figure.meaning.format_map(result)
            table.add_row(figure.label, figure.show(result[key]), meaning)
    table.add_row("validation", _verdict(result), "on every rank" if result["success"] else "")
    _print_whole(console, table)
    if "idle_ms" in result:
        gemm, comm, overlap, idle = (f"{result.get(key, 0):.4f}" for key in _PARTS)
        console.print("total = gemm + communication - overlap + idle")
        console.print(f"{result['total_ms']:.4f} = {gemm} + {comm} - {overlap} + {idle} ms")
    for key, unit in _MATRICES.items():
        if any(name.startswith(f"{key}_") for name in result):
            _print_whole(console, _matrix(result, key, unit))


def _spread(result: Result) -> str:
    return (
        f"median of {result['repeat']}, from {_ms(result['total_min_ms'])} to {_ms(result['total_max_ms'])}"
    )


def _verdict(result: Result) -> str:
    return "ERROR" if result["error"] else {True: "passed", False: "FAILED", None: "off"}[result["success"]]


def _matrix(result: Result, key: str, unit: str) -> Table:
    ranks = range(result["world_size"])
    table = _table([unit, *(f"to {peer}" for peer in ranks)])
    for rank in ranks:
        table.add_row(
            f"rank {rank}", *(_cell(result.get(f"{key}_{rank}_to_{peer}"), _rate) for peer in ranks)
        )
    return table


def _side_by_side(results: Sequence[Result]) -> Table:
    settings = differing(results)
    shown = {
        key: figure
        for key, figure in _FIGURES.items()
        if figure.in_sweeps and any(_shown(result, key) is not None for result in results)
    }
    table = _table(["run", *settings, *(figure.label for figure in shown.values()), "validation"])
    for number, result in enumerate(results, 1):
        figures = (_cell(_shown(result, key), figure.show) for key, figure in shown.items())
        table.add_row(str(number), *(describe(result, key) for key in settings), *figures, _verdict(result))
    return table


def _table(headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE, collapse_padding=True)
    for text in headings:
        table.add_column(text, justify="right")
    return table


def _cell(value: Any, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)
