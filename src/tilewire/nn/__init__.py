"""Tensor-parallel layers, and sharding a model that was written for one device."""

from tilewire.nn._context_parallel import context_parallel
from tilewire.nn._fuse import fuse
from tilewire.nn._parallelize import parallelize
from tilewire.nn.interop.clipping import clip_grad_norm_
from tilewire.nn.interop.safetensors import load_safetensors
from tilewire.nn.interop.state import full_state_dict
from tilewire.nn.layers.linear import ColumnParallelLinear, RowParallelLinear
from tilewire.nn.layers.loss import cross_entropy
from tilewire.nn.plan.styles import Packed

__all__ = [
    "ColumnParallelLinear",
    "Packed",
    "RowParallelLinear",
    "clip_grad_norm_",
    "context_parallel",
    "cross_entropy",
    "full_state_dict",
    "fuse",
    "load_safetensors",
    "parallelize",
]
