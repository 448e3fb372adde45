"""Collectives, fused GEMMs and expert parallelism. Each is declared in one file, as an `Op`."""

from tilewire.ops.attention.merge import merge_attention
from tilewire.ops.autotune import tune
from tilewire.ops.collectives.all_gather import all_gather
from tilewire.ops.collectives.all_reduce import all_reduce
from tilewire.ops.collectives.all_reduce_rms_norm import all_reduce_rms_norm
from tilewire.ops.collectives.all_to_all import all_to_all
from tilewire.ops.collectives.broadcast import broadcast
from tilewire.ops.collectives.reduce_scatter import reduce_scatter
from tilewire.ops.config import Config
from tilewire.ops.core.work import Work
from tilewire.ops.experts.moe import moe
from tilewire.ops.experts.tokens import Route, combine, dispatch
from tilewire.ops.fp8 import quantize
from tilewire.ops.matmul.all_gather_matmul import all_gather_matmul
from tilewire.ops.matmul.descriptors import gemm_operand
from tilewire.ops.matmul.matmul_all_gather import matmul_all_gather
from tilewire.ops.matmul.matmul_all_reduce import matmul_all_reduce
from tilewire.ops.matmul.matmul_reduce_scatter import matmul_reduce_scatter

__all__ = [
    "Config",
    "Route",
    "Work",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "broadcast",
    "combine",
    "dispatch",
    "gemm_operand",
    "matmul_all_gather",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "merge_attention",
    "moe",
    "quantize",
    "reduce_scatter",
    "tune",
]
