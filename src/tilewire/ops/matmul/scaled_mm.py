"""The vendor's fp8 GEMM, `torch._scaled_mm`. Where it would refuse a call, ours serves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.fp8 import GROUP
from tilewire.ops.matmul.descriptors import descriptor_strides
from tilewire.ops.matmul.operands import Scaled

_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def _has_block_scales(arch: str) -> bool:
    return arch == "sm_90" and [*map(int, (torch.version.cuda or "0").split("."))] >= [12, 9]


def takes(arch: str, a: Scaled, b: Scaled, bias: Tensor | None, out: Tensor) -> bool:
    (m, k), n = a.shape, b.shape[1]
    if arch == "cpu" or k % 16 or n % 16 or out.dtype is not torch.bfloat16:
        return False
    if any(x.dtype not in _E4M3 or descriptor_strides(x) != [*x.stride()] for x in (a.values, b.values.T)):
        return False
    if any(x.data_ptr() % 16 for x in (a.scale, b.scale, out, bias) if x is not None):
        return False
    return not b.by_block or (
        _has_block_scales(arch) and bias is None and not (m % 4 or k % (4 * GROUP) or n % GROUP)
    )


def _is_one_scale(scale: Tensor) -> bool:
    return all(stride == 0 or length == 1 for length, stride in zip(scale.shape, scale.stride(), strict=True))


def _scaled_gemm(
    by_block: bool,
    fast_accum: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a_scale: Tensor,
    b_scale: Tensor,
    out: Tensor,
) -> None:
    if by_block:
        a_scale, b_scale, fast_accum = a_scale.T.contiguous().T, b_scale.T.contiguous().T, False
    elif _is_one_scale(a_scale) and _is_one_scale(b_scale):
        a_scale, b_scale = a_scale[0, 0], b_scale[0, 0]
    else:
        a_scale, b_scale = a_scale.contiguous(), b_scale.contiguous()
    bias = None if bias is None else bias.contiguous()
    torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=out.dtype, use_fast_accum=fast_accum, out=out)


def call(a: Scaled, b: Scaled, bias: Tensor | None, out: Tensor) -> tuple[Any, ...]:
    """A function and its tensors, for matrices that it `takes`."""
    return partial(_scaled_gemm, b.by_block, b.fast_accum), a.values, b.values, bias, a.scale, b.scale, out
