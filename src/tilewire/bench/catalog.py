"""The workloads by name, and the options that each takes. Nothing here loads torch."""

import pkgutil
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewire.bench.options import OPTIONS, Options, flag

if TYPE_CHECKING:
    from tilewire.bench.workload import Workload

_TILES = {"BLK_M", "BLK_N", "BLK_K", "gsize_m", "num_stages", "num_warps", "gemm_sms", "comm_sms"}
_OPERATION = {"datatype", "algorithm", "input_memory", "output_memory", "graph", "comm_sms"}
_OPTIONS_BY_FAMILY = {
    "fused": {"m", "n", "k", "scaling", "fast_accum", *_OPERATION, *_TILES},
    "collectives": {"size", "compress", *_OPERATION},
    "norm": {"m", "n", "size", "scaling", *_OPERATION},
    "experts": {
        "m",
        "n",
        "k",
        "experts",
        "top_k",
        "skew",
        "max_tokens",
        "datatype",
        "algorithm",
        "graph",
        *_TILES,
    },
    "attention": {
        "m",
        "heads",
        "kv_heads",
        "head_dim",
        "causal",
        "layout",
        "backward",
        "datatype",
        "algorithm",
    },
    "layer": {"m", "n", "k", "heads", "kv_heads", "head_dim", "datatype"},
    "merge": {"m", "heads", "head_dim", *_OPERATION},
    "independent": {
        *("m", "n", "k", "m_comm", "n_comm", "datatype", "distribution", "schedule"),
        *("only_gemm", "only_comm", *_TILES),
    },
    "memory": {"size", "comm_sms"},
    "latency": set(),
}
_SPECIFIC = set.union(*_OPTIONS_BY_FAMILY.values())


class Entry(NamedTuple):
    family: str  # its module
    name: str  # its class
    summary: str

    def load(self) -> "type[Workload]":
        workload: type[Workload] = pkgutil.resolve_name(f"tilewire.bench.workloads.{self.family}:{self.name}")
        return workload

    def takes(self, option: str) -> bool:
        return option not in _SPECIFIC or option in _OPTIONS_BY_FAMILY[self.family]


WORKLOADS = {
    "gemm-all-reduce": Entry("fused", "GemmAllReduce", "K is split; every rank gets the sum"),
    "gemm-reduce-scatter": Entry("fused", "GemmReduceScatter", "K is split; each rank gets rows of the sum"),
    "all-gather-gemm": Entry("fused", "AllGatherGemm", "rows are gathered; each rank has N/W columns"),
    "gemm-all-scatter": Entry("fused", "GemmAllScatter", "N is split; every rank gets all columns"),
    "all-reduce-rms-norm": Entry("norm", "AllReduceRmsNorm", "all-reduce, residual add and RMSNorm"),
    "transformer-layer": Entry("layer", "TransformerLayer", "a sharded Llama layer, forward and backward"),
    "attention": Entry("attention", "Attention", "attention over a sequence that is split between ranks"),
    "merge-attention": Entry("merge", "MergeAttention", "the ranks' partial attention is merged"),
    "all-reduce": Entry("collectives", "AllReduce", "every rank gets the sum"),
    "all-gather": Entry("collectives", "AllGather", "every rank gets all parts"),
    "reduce-scatter": Entry("collectives", "ReduceScatter", "each rank gets a part of the sum"),
    "all-to-all": Entry("collectives", "AllToAll", "each rank gets a part from every rank"),
    "broadcast": Entry("collectives", "Broadcast", "every rank gets rank 0's tensor"),
    "moe": Entry("experts", "Moe", "a mixture of experts: dispatch, the experts' GEMMs and combine"),
    "moe-dispatch": Entry("experts", "Dispatch", "each token goes to its experts' ranks"),
    "moe-combine": Entry("experts", "Combine", "the experts' rows come back, and are added up"),
    "gemm-all-scatter-independent": Entry("independent", "BesideAllScatter", "a GEMM beside an all-scatter"),
    "gemm-all-reduce-independent": Entry("independent", "BesideAllReduce", "a GEMM beside an all-reduce"),
    "load": Entry("memory", "Load", "bandwidth of remote loads, rank by rank"),
    "store": Entry("memory", "Store", "bandwidth of remote stores, rank by rank"),
    "atomic-add": Entry("memory", "AtomicAdd", "bandwidth of remote atomic adds, rank by rank"),
    "atomic-xchg": Entry("memory", "AtomicExchange", "bandwidth of remote atomic exchanges, rank by rank"),
    "all-load": Entry("memory", "AllLoad", "all ranks load from all others at once"),
    "all-store": Entry("memory", "AllStore", "all ranks store to all others at once"),
    "latency": Entry("latency", "Latency", "a signal's round trip, rank by rank"),
}


def configurations(
    workload: str, given: Mapping[str, Any], offered: Iterable[str] = OPTIONS
) -> list[Options]:
    """What the parsed values `given` ask for, out of those `offered`: one configuration for each size."""
    entry = WORKLOADS[workload]
    unused = [flag(name) for name, value in given.items() if value is not False and not entry.takes(name)]
    if unused:
        own = ", ".join(flag(name) for name in offered if name in _SPECIFIC and entry.takes(name))
        raise ValueError(
            f"{workload} has no use for {', '.join(unused)}" + (f"; it takes {own}" if own else "")
        )
    if given.get("only_gemm") and given.get("only_comm"):
        raise ValueError("--only_gemm and --only_comm exclude each other")
    if "size" in given and "m" in given:
        raise ValueError("--size and -m both set the number of tokens; give one of them")
    return [Options(workload, **{**given, "size": size}) for size in given.get("size", [None])]
