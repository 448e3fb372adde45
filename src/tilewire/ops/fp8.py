"""fp8 types, and quantizing to them."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewire.kernels.quantize import tilewire_quantize
from tilewire.language.tiles import SCALE_GROUP
from tilewire.ops.op import cdiv

GROUP: int = SCALE_GROUP.value
BLOCK = (GROUP, GROUP)

OCP_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
GFX942_TYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP8 = (*OCP_TYPES, *GFX942_TYPES)

Group = int | tuple[int, int] | str | None


def fp8_types(arch: str) -> tuple[torch.dtype, ...]:
    """Those that kernels can convert to and multiply there."""
    if arch == "cpu":
        return FP8
    if arch.startswith("sm_"):
        return OCP_TYPES if int(arch[3:]) >= 89 else ()
    return GFX942_TYPES if arch == "gfx942" else OCP_TYPES if arch == "gfx950" else ()


def require_fp8_type(operation: str, name: str, dtype: Any, arch: str = "cpu") -> None:
    if dtype not in fp8_types(arch):
        where = "" if arch == "cpu" else f", which {arch} lacks"
        raise TypeError(
            f"{operation}: {name} is {dtype}{where}; use {' or '.join(map(str, fp8_types(arch))) or 'bf16'}"
        )


def quantize(
    x: Tensor, *, group: Group = None, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor]:
    """`(q, s)`: `x` in fp8, and fp32 scales such that `x` is about `q * s`. It is local, and has no gradient.

    For `x` of (..., R, C), `group` says which values share a scale: None for a row, with `s` of (..., R, 1);
    128 for each 128 of a row, (..., R, C/128); (128, 128) for a block, (..., R/128, C/128); or "tensor", ().
    Counts of groups are rounded up. An infinity or a NaN becomes NaN, and does not affect the scale.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype in FP8:
        raise TypeError(
            f"quantize: x must be a tensor of fp16, bf16 or fp32; got {getattr(x, 'dtype', type(x))}"
        )
    require_fp8_type("quantize", "dtype", dtype)
    group = tuple(group) if isinstance(group, list) else group
    if group not in (None, GROUP, BLOCK, "tensor"):
        raise ValueError(f"quantize: group must be None, {GROUP}, {BLOCK} or 'tensor'; got {group!r}")
    if x.ndim < (least := 2 if group == BLOCK else int(group != "tensor")):
        raise ValueError(f"quantize: group={group} needs {least} or more dimensions; x is {tuple(x.shape)}")
    if group in (BLOCK, "tensor") and x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous():
        q, scale = quantize(x.mT, group=group, dtype=dtype)  # `weight.T` keeps the layout that a GEMM wants
        return q.mT, scale.mT if scale.ndim else scale
    x = x.detach().contiguous()
    # A compiler does better with torch's operations, which it can fuse with whatever makes `x`.
    is_eager = not torch.compiler.is_compiling() and type(x) is Tensor
    return (by_kernel if is_eager and x.numel() and dtype in _types_on(x.device) else by_torch)(
        x, group, dtype
    )


def _types_on(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type != "cuda":
        return ()
    card = torch.cuda.get_device_properties(device)
    return fp8_types(card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}")


def dequantize(q: Tensor, scale: Tensor, group: Group) -> Tensor:
    """In fp32."""
    return q.float() * _spread(scale, q.shape, group)


def _spread(scale: Tensor, shape: torch.Size, group: Group) -> Tensor:
    if group == BLOCK:
        scale = scale.repeat_interleave(GROUP, -2)[..., : shape[-2], :]
    return scale.repeat_interleave(GROUP, -1)[..., : shape[-1]] if group in (GROUP, BLOCK) else scale


def _largest_in_groups(sizes: Tensor) -> Tensor:
    padded = functional.pad(sizes, (0, -sizes.shape[-1] % GROUP))
    return torch.unflatten(padded, -1, (padded.shape[-1] // GROUP, GROUP)).amax(-1)


def by_torch(x: Tensor, group: Group, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same bits as the kernel gives."""
    x = x.float()
    sizes = torch.where(x.isfinite(), x.abs(), 0)
    if group in (GROUP, BLOCK):
        largest = _largest_in_groups(sizes)
        largest = _largest_in_groups(largest.mT).mT.contiguous() if group == BLOCK else largest
    else:  # a zero more, as there may be no elements
        padded = functional.pad(sizes.flatten() if group else sizes, (0, 1))
        largest = padded.amax(-1, keepdim=group is None)
    # By a tensor, as a GPU would multiply by a number's reciprocal.
    scale = (largest / torch.full_like(largest, torch.finfo(dtype).max)).clamp_min(torch.finfo(x.dtype).tiny)
    scaled = x * _spread(scale.reciprocal(), x.shape, group)
    return torch.where(x.isfinite(), scaled, torch.nan).to(dtype), scale


def by_kernel(x: Tensor, group: Group, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x` is contiguous, and not empty."""
    *leading, columns = x.shape or (1,)
    width = GROUP if group in (GROUP, BLOCK) else columns
    block_columns = min(max(1 << (width - 1).bit_length(), GROUP), 4096)
    rows, block_rows = (leading[-1], GROUP) if group == BLOCK else (math.prod(leading), 4096 // block_columns)
    bands, groups = cdiv(rows, block_rows), cdiv(columns, width)
    shape = (*leading[:-1], bands, groups) if group == BLOCK else (*leading, groups)
    q, scale = torch.empty_like(x, dtype=dtype), x.new_empty(shape, dtype=torch.float32)
    launch = partial(
        tilewire_quantize[(math.prod(leading) // rows * bands * groups,)],
        ROWS=block_rows,
        COLUMNS=block_columns,
        SHARED=group == BLOCK,
        num_warps=8,
    )
    with torch.cuda.device_of(x):
        if group == "tensor":
            launch(x, q, scale, rows, columns, width, STEP="measure")
            scale = scale.amax()
        launch(x, q, scale, rows, columns, width, STEP="convert" if group == "tensor" else "both")
    return q, scale
