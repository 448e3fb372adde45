"""Tensor-parallel layers, and sharding a model that was written for one device."""

from tilewire.nn import _checkpoint, _wrappers  # noqa: F401 (they hook into torch)
from tilewire.nn._clipping import clip_grad_norm_
from tilewire.nn._fuse import fuse
from tilewire.nn._linear import ColumnParallelLinear, RowParallelLinear
from tilewire.nn._loss import cross_entropy
from tilewire.nn._parallelize import parallelize
from tilewire.nn._safetensors import load_safetensors
from tilewire.nn._state import full_state_dict
from tilewire.nn._styles import Packed

__all__ = [
    "ColumnParallelLinear",
    "Packed",
    "RowParallelLinear",
    "clip_grad_norm_",
    "cross_entropy",
    "full_state_dict",
    "fuse",
    "load_safetensors",
    "parallelize",
]
