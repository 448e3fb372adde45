"""A GEMM's operands as its algorithms see them: tensors, or fp8 tensors with their scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.core import Plan, Shaped, require_dtype
from tilewire.ops.fp8 import GROUP
from tilewire.ops.op import cdiv


@dataclass(frozen=True)
class Scaled:
    """For `a`, `scale` is (..., M, groups along K). For `b` it is (groups, columns or blocks of them)."""

    values: Tensor
    scale: Tensor
    by_block: bool
    fast_accum: bool

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Scaled":
        return replace(self, values=self.values[rows], scale=self.scale[rows])


Operand = Tensor | Scaled


def values_of(x: Operand) -> Tensor:
    return x.values if isinstance(x, Scaled) else x


def with_values(x: Operand, values: Tensor) -> Operand:
    return replace(x, values=values) if isinstance(x, Scaled) else values


def map_rows(function: Callable[[Tensor], Tensor], a: Operand) -> Operand:
    """`function` may rearrange any dimension but the last."""
    if isinstance(a, Scaled):
        return replace(a, values=function(a.values), scale=function(a.scale))
    return function(a)


def reshape_rows(plan: Plan, a: Operand, *rows: int) -> Operand:
    return map_rows(lambda x: plan.reshape(x, *rows, x.shape[-1]), a)


def as_matrix(plan: Plan, a: Operand) -> Operand:
    return reshape_rows(plan, a, math.prod(a.shape[:-1]))


def flatten_rows(a: Operand) -> Operand:
    """`as_matrix`, for real tensors."""
    return map_rows(lambda x: x.flatten(0, -2), a)


def _scale_shapes(a: Sequence[int], b: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Those of `a` and `b` by row and column, and then by block."""
    groups = cdiv(a[-1], GROUP)
    return (*a[:-1], 1), (1, b[-1]), (*a[:-1], groups), (groups, cdiv(b[-1], GROUP))


def allowed_scales(a: Sequence[int], b: Sequence[int]) -> str:
    rows, columns, groups, blocks = _scale_shapes(a, b)
    return (
        f"for a {tuple(a)} and b {tuple(b)} in fp8, give a_scale and b_scale in fp32: one element each, "
        f"{rows} and {columns} by row, or {groups} and {blocks} by block"
    )


def are_by_block(
    operation: str, a: Sequence[int], b: Sequence[int], a_scale: Shaped, b_scale: Shaped
) -> bool:
    """It checks the scales. One scale for a tensor counts as the same for each of its rows or columns."""
    require_dtype(operation, "a_scale", a_scale, (torch.float32,))
    require_dtype(operation, "b_scale", b_scale, (torch.float32,))
    (rows, columns, *by_block), given = _scale_shapes(a, b), [tuple(a_scale.shape), tuple(b_scale.shape)]
    if (given[0] == rows or math.prod(given[0]) == 1) and (given[1] == columns or math.prod(given[1]) == 1):
        return False
    if given != by_block:
        raise ValueError(f"{operation}: the scales are {given[0]} and {given[1]}; {allowed_scales(a, b)}")
    return True
