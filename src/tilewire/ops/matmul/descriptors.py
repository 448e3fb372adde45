"""Tensor descriptors of a GEMM's operands, for matrices of any strides."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.ops.op import cdiv
from tilewire.runtime import PlanBuilder, describe


def aligned_length(length: int, like: Tensor) -> int:
    """`length` elements of `like`'s type, rounded up to a multiple of 16 bytes."""
    unit = 16 // like.element_size()
    return cdiv(length, unit) * unit


def descriptor_strides(matrix: Tensor) -> list[int] | None:
    """The strides of a descriptor on `matrix`, or None if its rows are not contiguous and 16-byte aligned."""
    shape, strides, unit = matrix.shape, list(matrix.stride()), 16 // matrix.element_size()
    if (strides[-1] != 1 and shape[-1] > 1) or matrix.data_ptr() % 16 or matrix.is_neg():
        return None
    strides[-1] = 1
    for dim in range(len(shape) - 1):
        if shape[dim] == 1:  # then torch's stride means nothing
            strides[dim] = aligned_length(shape[-1], matrix)
        elif strides[dim] % unit or not strides[dim]:
            return None
    return strides


def _in_place(matrix: Tensor, block_shape: Sequence[int]) -> tuple[TensorDescriptor, bool] | None:
    batch, (rows, columns) = [1] * (matrix.ndim - 2), block_shape
    if strides := descriptor_strides(matrix):
        return describe(matrix, list(matrix.shape), strides, [*batch, rows, columns]), False
    if strides := descriptor_strides(matrix.mT):
        return describe(matrix, list(matrix.mT.shape), strides, [*batch, columns, rows]), True
    return None


def _aligned_shape(matrix: Tensor) -> tuple[int, ...]:
    return *matrix.shape[:-1], aligned_length(matrix.shape[-1], matrix)


def gemm_operand(matrix: Tensor, block_shape: Sequence[int]) -> tuple[TensorDescriptor, bool]:
    """A descriptor for `tw.gemm_tile`, and whether it describes the transpose.

    `matrix` is (R, C) or (batch, R, C), with any strides; `block_shape` is a tile's (rows, columns). A
    matrix whose rows or columns are not contiguous and 16-byte aligned is copied.
    """
    if matrix.ndim not in (2, 3) or len(block_shape) != 2 or matrix.numel() == 0:
        raise ValueError(
            "gemm_operand: give a matrix or a batch of them, not empty, and a block's (rows, columns); "
            f"got {tuple(matrix.shape)} and {block_shape!r}"
        )
    if any(length < 1 or length & (length - 1) for length in block_shape):
        raise ValueError(f"gemm_operand: a block's sides must be powers of two; got {block_shape!r}")
    if described := _in_place(matrix, block_shape):
        return described
    copy = torch.empty(_aligned_shape(matrix), dtype=matrix.dtype, device=matrix.device)[
        ..., : matrix.shape[-1]
    ]
    return gemm_operand(copy.copy_(matrix.detach()), block_shape)


def with_aligned_rows(plan: PlanBuilder, matrix: Tensor) -> Tensor:
    """A dense copy, with room after each row up to a multiple of 16 bytes."""
    copy = plan.empty(_aligned_shape(matrix), matrix.dtype)
    plan.copy(copy[..., : matrix.shape[-1]], matrix)
    return copy


def operand(plan: PlanBuilder, matrix: Tensor, block_shape: Sequence[int]) -> tuple[TensorDescriptor, bool]:
    """`gemm_operand`, for a placeholder."""
    return _in_place(matrix, block_shape) or operand(
        plan, with_aligned_rows(plan, matrix)[..., : matrix.shape[-1]], block_shape
    )
