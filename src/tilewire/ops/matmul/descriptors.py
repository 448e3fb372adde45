"""How a GEMM's kernel is told of its matrices, which may have any strides."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.language.blocks import StridedMatrix, power_of_two
from tilewire.ops.op import cdiv
from tilewire.runtime import Hardware, PlanBuilder, describe

Described: TypeAlias = TensorDescriptor | StridedMatrix


def has_tma(hardware: Hardware) -> bool:
    return hardware.supports_pdl or hardware.arch == "cpu"


def aligned_length(length: int, like: Tensor) -> int:
    """`length` elements of `like`'s type, rounded up to a multiple of 16 bytes."""
    unit = 16 // like.element_size()
    return cdiv(length, unit) * unit


def _vector_along(length: int, like: Tensor) -> int:
    """Elements in one access to an aligned row of this `length`. A mask cannot end within an access."""
    return 16 // like.element_size() if length == aligned_length(length, like) else 1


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


def _strided(matrix: Tensor, strides: Sequence[int], block: Sequence[int], vector: int) -> StridedMatrix:
    sizes = (*matrix.shape[-2:], strides[0] if matrix.ndim == 3 else 0, strides[-2])
    return StridedMatrix._make((matrix, *sizes, *map(power_of_two, (*block[-2:], vector))))


def _by_rows(matrix: Tensor, rows: int, columns: int, tma: bool) -> Described | None:
    strides, block = descriptor_strides(matrix), [1] * (matrix.ndim - 2) + [rows, columns]
    if strides is None:
        return None
    if tma:
        return describe(matrix, list(matrix.shape), strides, block)
    return _strided(matrix, strides, block, _vector_along(matrix.shape[-1], matrix))


def _in_place(matrix: Tensor, block_shape: Sequence[int], tma: bool) -> tuple[Described, bool] | None:
    rows, columns = block_shape
    if described := _by_rows(matrix, rows, columns, tma):
        return described, False
    return (described, True) if (described := _by_rows(matrix.mT, columns, rows, tma)) else None


def _aligned_shape(matrix: Tensor) -> tuple[int, ...]:
    return *matrix.shape[:-1], aligned_length(matrix.shape[-1], matrix)


def gemm_operand(matrix: Tensor, block_shape: Sequence[int]) -> tuple[Described, bool]:
    """A descriptor for `tw.gemm_tile`, and whether it describes the transpose.

    `matrix` is (R, C) or (batch, R, C), with any strides; `block_shape` is a tile's (rows, columns). A
    matrix whose rows or columns are not contiguous and 16-byte aligned is copied. On a GPU with no TMA, the
    descriptor is a pointer with its strides, which only `tw.gemm_tile` can read.
    """
    if matrix.ndim not in (2, 3) or len(block_shape) != 2 or matrix.numel() == 0:
        raise ValueError(
            "gemm_operand: give a matrix or a batch of them, not empty, and a block's (rows, columns); "
            f"got {tuple(matrix.shape)} and {block_shape!r}"
        )
    if any(length < 1 or length & (length - 1) for length in block_shape):
        raise ValueError(f"gemm_operand: a block's sides must be powers of two; got {block_shape!r}")
    tma = not matrix.is_cuda or (
        not torch.version.hip and torch.cuda.get_device_capability(matrix.device)[0] >= 9
    )
    if described := _in_place(matrix, block_shape, tma):
        return described
    copy = torch.empty(_aligned_shape(matrix), dtype=matrix.dtype, device=matrix.device)
    return gemm_operand(copy[..., : matrix.shape[-1]].copy_(matrix.detach()), block_shape)


def with_aligned_rows(plan: PlanBuilder, matrix: Tensor) -> Tensor:
    """A dense copy, with room after each row up to a multiple of 16 bytes."""
    copy = plan.empty(_aligned_shape(matrix), matrix.dtype)
    plan.copy(copy[..., : matrix.shape[-1]], matrix)
    return copy


def row_major(plan: PlanBuilder, matrix: Tensor, rows: int, columns: int) -> Described:
    """For a placeholder, which is copied unless its rows are contiguous and aligned."""
    return _by_rows(matrix, rows, columns, has_tma(plan.hardware)) or row_major(
        plan, with_aligned_rows(plan, matrix)[..., : matrix.shape[-1]], rows, columns
    )


def by_pointers(matrix: Tensor, rows: int, columns: int) -> Described:
    """For a `matrix` whose rows are contiguous and aligned."""
    described = _by_rows(matrix, rows, columns, tma=False)
    assert described is not None
    return described


def operand(plan: PlanBuilder, matrix: Tensor, block_shape: Sequence[int]) -> tuple[Described, bool]:
    """`gemm_operand`, for a placeholder."""
    return _in_place(matrix, block_shape, has_tma(plan.hardware)) or (
        row_major(plan, matrix, *block_shape),
        False,
    )


def with_block(matrix: Described, block: list[int]) -> Described:
    if isinstance(matrix, StridedMatrix):
        return matrix._replace(block_rows=power_of_two(block[0]), block_columns=power_of_two(block[1]))
    return describe(matrix.base, matrix.shape, matrix.strides, block)


def destination(plan: PlanBuilder, c: Tensor, rows: int, columns: int) -> Described:
    """For a product of [segments, m, n] whose rows are contiguous. TMA would write to the next 16 bytes."""
    is_aligned = c.shape[2] == aligned_length(c.shape[2], c)
    described = _by_rows(c, rows, columns, has_tma(plan.hardware)) if is_aligned else None
    return described or _strided(c, c.stride(), [rows, columns], 1)
