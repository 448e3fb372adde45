"""A picture of a sweep or a comparison, with its baseline and floor."""

import importlib.util
import math
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tilewire.bench.labels import caveat, describe, differing, heading
from tilewire.bench.options import Options
from tilewire.bench.results import Result, failed
from tilewire.bench.values import format_bytes

_FORMATS = (".png", ".svg", ".pdf")
_LABEL_WIDTH = 40  # characters, which leave the bars more than half of the picture
_LINE_INCHES = 0.2
_MARKS = {
    "unfused_ms": ("unfused baseline", "tab:red"),
    "vendor_unfused_ms": ("unfused, with the vendor's GEMM", "tab:purple"),
    "nccl_unfused_ms": ("vendor's GEMM and NCCL", "tab:orange"),
    "floor_ms": ("floor (perfect overlap)", "black"),
}


def require_drawable(path: str, configurations: Sequence[Options]) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot must end in {', '.join(_FORMATS)}; got {path!r}")
    if not any(options.benchmark for options in configurations):
        raise ValueError("--plot draws times, and --no-benchmark measures none")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def draw(path: str, results: Sequence[Result]) -> None:
    chart([result for result in results if "total_ms" in result]).savefig(path, dpi=150)


def chart(results: Sequence[Result]) -> Any:
    from matplotlib.figure import Figure

    over_sizes = len({result["size"] for result in results}) > 2
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    (_curves if over_sizes else _bars)(axes, results)
    axes.spines[["top", "right"]].set_visible(False)
    title = "\n".join(filter(None, [heading(results), caveat(results[0])]))
    figure.suptitle(title, fontsize="medium", wrap=True)
    labels = axes.get_legend_handles_labels()[1]
    columns = 4 if max(map(len, labels)) <= _LABEL_WIDTH * 0.6 else 2
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    if over_sizes:
        figure.set_figheight(4.8 + _LINE_INCHES * _most_lines(labels) * math.ceil(len(labels) / columns))
    else:
        lines = _most_lines(label.get_text() for label in axes.get_yticklabels())
        figure.set_figheight(2.2 + _LINE_INCHES * (lines + 1) * len(results))
    return figure


def _label(result: Result, keys: Sequence[str]) -> str:
    words = [
        describe(result, key) if key == "algorithm" else f"{key}={describe(result, key)}" for key in keys
    ]
    label = " ".join(words) or result["algorithm"] or result["workload"]
    return textwrap.fill(label + " (wrong result)" * failed(result), _LABEL_WIDTH)


def _most_lines(labels: Iterable[str]) -> int:
    return max(len(label.splitlines()) for label in labels)


def _marks(results: Sequence[Result]) -> dict[str, tuple[str, str]]:
    """Where the vendor's GEMM is the faster, its mark would only hide the baseline's."""
    coincide = all(result.get("vendor_unfused_ms") == result.get("unfused_ms") for result in results)
    return {key: mark for key, mark in _MARKS.items() if key != "vendor_unfused_ms" or not coincide}


def _bars(axes: Any, results: Sequence[Result]) -> None:
    keys, rows = differing(results), range(len(results))
    spread = [
        [r["total_ms"] - r["total_min_ms"] for r in results],
        [r["total_max_ms"] - r["total_ms"] for r in results],
    ]
    axes.barh(
        rows, [result["total_ms"] for result in results], 0.6, xerr=spread, ecolor="grey", label="total"
    )
    for key, (label, colour) in _marks(results).items():
        if marks := [(row, result[key]) for row, result in enumerate(results) if key in result]:
            tops, bottoms = ([row + side for row, _ in marks] for side in (-0.45, 0.45))
            axes.vlines([ms for _, ms in marks], tops, bottoms, colors=colour, linewidth=2, label=label)
    axes.set_yticks(rows, [_label(result, keys) for result in results])
    axes.invert_yaxis()
    axes.set_xlabel("ms (median, and range)")


def _curves(axes: Any, results: Sequence[Result]) -> None:
    # `auto` is one curve, whatever it chooses at each size.
    results = [result | {"algorithm": result.get("requested_algorithm")} for result in results]
    keys = [key for key in differing(results) if key not in ("size", "m")]
    curves: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result["size"]):
        curves.setdefault(_label(result, keys) if keys or failed(result) else "total", []).append(result)
    for label, points in curves.items():
        axes.plot(
            [p["size"] for p in points], [p["total_ms"] for p in points], "o-", markersize=4, label=label
        )
    for key, (label, colour) in _marks(results).items():
        if marks := sorted((result["size"], result[key]) for result in results if key in result):
            axes.plot(*zip(*marks, strict=True), "--", color=colour, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: format_bytes(int(size)))
    axes.set(yscale="log", xlabel="size", ylabel="ms (median)")
    axes.grid(alpha=0.3)
