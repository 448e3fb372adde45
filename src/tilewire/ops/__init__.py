"""Collectives and fused GEMMs: one module for each, with its plain-torch `reference` beside it."""

from tilewire.ops._config import Config
from tilewire.ops._descriptors import gemm_operand
from tilewire.ops._public import (
    all_gather,
    all_gather_matmul,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    broadcast,
    matmul_all_gather,
    matmul_all_reduce,
    matmul_reduce_scatter,
    reduce_scatter,
)
from tilewire.ops._tune import tune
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
    "tune",
]
