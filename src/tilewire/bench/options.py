"""The options of a run. Each is declared once, and is a flag, a column of a sweep and a key of the result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from tilewire.bench.values import (
    Parse,
    byte_count,
    byte_range,
    datatype,
    exponent,
    names,
    one_of,
    truth,
    whole,
)


class Option(NamedTuple):
    group: str
    parse: Parse
    help: str
    aliases: tuple[str, ...]


def _option(group: str, parse: Parse, help: str, *aliases: str, default: Any = None) -> Any:
    return field(default=default, metadata={"option": Option(group, parse, help, aliases)})


_PROBLEM, _RANKS, _KERNELS = "problem", "ranks", "kernels (by default, what suits the device)"
_INDEPENDENT, _MEASURING, FILES = "independent workloads", "measuring", "files"
_memory = one_of("symmetric", "ordinary")
_block = one_of(16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Options:
    """One configuration. Where a field is None, the workload or the device decides."""

    workload: str

    m: int = _option(
        _PROBLEM, whole(), "rows of the whole product; tokens for the norm, moe, attention and a layer"
    )
    n: int = _option(_PROBLEM, whole(), "its columns; the hidden size for those")
    k: int = _option(_PROBLEM, whole(), "its inner dimension; the width of an expert or of a layer's MLP")
    experts: int = _option(_PROBLEM, whole(), "experts on all ranks together (default: 64)")
    top_k: int = _option(_PROBLEM, whole(), "experts for each token (default: 8)")
    max_tokens: int = _option(
        _PROBLEM, whole(), "lets moe skip its wait for the host (default: m with --graph)"
    )
    skew: float = _option(_PROBLEM, exponent, "the i-th expert's popularity is i ** -skew (default: 0)")
    heads: int = _option(_PROBLEM, whole(), "attention's heads (default: 32; 64 for merge-attention)")
    kv_heads: int = _option(_PROBLEM, whole(), "its heads of keys and values (default: as many)")
    head_dim: int = _option(_PROBLEM, whole(), "values in a head (default: 128)")
    layout: str = _option(_PROBLEM, one_of("contiguous", "zigzag"), "contiguous (default) or zigzag")
    causal: bool = _option(_PROBLEM, truth, "a token attends to none after it", default=False)
    backward: bool = _option(_PROBLEM, truth, "attention's backward pass runs too", default=False)
    size: int = _option(_PROBLEM, byte_range, "bytes, such as 16KiB, or a range that doubles: 1KiB:1GiB")
    datatype: str = _option(
        _PROBLEM, datatype, "fp16, bf16 (default) or fp32; or fp8 for a fused GEMM or the norm"
    )
    scaling: str = _option(
        _PROBLEM, one_of("tensor", "row", "block"), "of fp8: tensor, row (default) or block"
    )
    fast_accum: bool = _option(_PROBLEM, truth, "leave fp8 sums in the tensor cores", default=False)
    compress: bool = _option(_PROBLEM, truth, "all-reduce or reduce-scatter sends fp8", default=False)
    algorithm: str = _option(_PROBLEM, names, "auto (default on a GPU), a name, a list a,b or all")
    input_memory: str = _option(_PROBLEM, _memory, "ordinary (default) or symmetric")
    output_memory: str = _option(_PROBLEM, _memory, "ordinary, or symmetric (default for gemm-all-reduce)")

    num_ranks: int = _option(_RANKS, whole(), "default: one for each GPU, and at least 2", "r")
    mode: str = _option(_RANKS, one_of("auto", "gpu", "split", "cpu"), "auto (default), gpu, split or cpu")
    link: str = _option(_RANKS, one_of("device", "host"), "device (default) or host", default="device")
    sms_per_rank: int = _option(
        _RANKS, whole(), "SMs of each partition in split mode (default: all are shared)"
    )
    heap_size: int = _option(_RANKS, byte_count, "bytes for each rank (default: what the problem needs)")

    BLK_M: int = _option(_KERNELS, _block, "rows of a tile")
    BLK_N: int = _option(_KERNELS, _block, "columns of a tile")
    BLK_K: int = _option(_KERNELS, _block, "a tile's step along K")
    gsize_m: int = _option(_KERNELS, whole(), "rows of tiles that are taken together")
    num_stages: int = _option(_KERNELS, whole(), "stages of the GEMM's pipeline")
    num_warps: int = _option(_KERNELS, one_of(1, 2, 4, 8, 16), "warps of a program that multiplies")
    gemm_sms: int = _option(_KERNELS, whole(), "programs that multiply")
    comm_sms: int = _option(_KERNELS, whole(), "programs that communicate")

    m_comm: int = _option(_INDEPENDENT, whole(), "rows of the transfer (default: m)")
    n_comm: int = _option(_INDEPENDENT, whole(), "columns of the transfer (default: n)")
    distribution: int = _option(_INDEPENDENT, one_of(0, 1), "tiles round-robin (0, default) or in runs (1)")
    schedule: str = _option(_INDEPENDENT, one_of("concurrent", "serial"), "concurrent (default) or serial")
    only_gemm: bool = _option(_INDEPENDENT, truth, "run the GEMM alone", "gemm_only", default=False)
    only_comm: bool = _option(_INDEPENDENT, truth, "run the transfer alone", "comm_only", default=False)

    validate: bool = _option(_MEASURING, truth, "check every rank's result (default)", "v", default=True)
    benchmark: bool = _option(_MEASURING, truth, "time the workload (default)", "b", default=True)
    baselines: bool = _option(_MEASURING, truth, "time its baselines too (default)", default=True)
    graph: int = _option(_MEASURING, whole(), "capture this many calls in a CUDA graph, and time one")
    warmup: int = _option(_MEASURING, whole(0), "repetitions that count in nothing (default: 3; CPU: 1)")
    repeat: int = _option(_MEASURING, whole(), "repetitions that count (default: 25; CPU: 3)")
    trace_tiles: bool = _option(_MEASURING, truth, "record each tile of one more run", "t", default=False)
    trace_file: str = _option(_MEASURING, str, "where that trace goes (default: tile_trace.json)")
    debug: bool = _option(_MEASURING, truth, "print every key, and errors' tracebacks", "d", default=False)

    csv: str = _option(FILES, str, "run one configuration for each row; columns are options")
    output_file: str = _option(FILES, str, "save the results: as CSV if it ends in .csv, else as JSON")
    plot: str = _option(FILES, str, "draw the results in a .png, .svg or .pdf (needs matplotlib)")

    def with_defaults(self, **defaults: Any) -> "Options":
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )


OPTIONS: Mapping[str, Option] = {f.name: f.metadata["option"] for f in fields(Options) if f.metadata}


def flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name}"
