"""Collectives and fused GEMMs: one module for each, with its plain-torch `reference` beside it."""

from tilewire.ops._all_gather import all_gather
from tilewire.ops._all_gather_matmul import all_gather_matmul
from tilewire.ops._all_reduce import all_reduce
from tilewire.ops._all_reduce_rms_norm import all_reduce_rms_norm
from tilewire.ops._all_to_all import all_to_all
from tilewire.ops._broadcast import broadcast
from tilewire.ops._config import Config
from tilewire.ops._gemm import gemm_operand
from tilewire.ops._matmul_all_gather import matmul_all_gather
from tilewire.ops._matmul_all_reduce import matmul_all_reduce
from tilewire.ops._matmul_reduce_scatter import matmul_reduce_scatter
from tilewire.ops._reduce_scatter import reduce_scatter
from tilewire.ops._work import Work

__all__ = [
    "Config",
    "Work",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "broadcast",
    "gemm_operand",
    "matmul_all_gather",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "reduce_scatter",
]
