"""Iris's views of a matrix and of its tiles, which kernels make and pass to the tile collectives."""

from typing import Any

import triton
import triton.language as tl

from tilewire.iris._aggregates import aggregate, as_field
from tilewire.language.target import python_builtin


class _Position:
    pid_m: Any
    pid_n: Any
    block_m: Any
    block_n: Any

    @triton.jit
    def indices(self):
        """The tile's (block_m,) rows and (block_n,) columns, which may reach past the matrix."""
        rows = self.pid_m * self.block_m + tl.arange(0, self.block_m)
        return rows, self.pid_n * self.block_n + tl.arange(0, self.block_n)

    @triton.jit
    def layout(self, M, N):
        """The rows, the columns, and the (block_m, block_n) mask of what lies in an (M, N) matrix."""
        rows, columns = self.indices()
        return rows, columns, (rows[:, None] < M) & (columns[None, :] < N)


@aggregate
class TileView(_Position):
    """Tile (`pid_m`, `pid_n`) of a matrix that is cut into blocks of (`block_m`, `block_n`)."""

    pid_m: tl.constexpr | tl.tensor
    pid_n: tl.constexpr | tl.tensor
    block_m: tl.constexpr
    block_n: tl.constexpr

    @python_builtin
    def __init__(self, pid_m, pid_n, block_m, block_n):
        self.pid_m, self.pid_n = as_field(pid_m), as_field(pid_n)
        self.block_m, self.block_n = as_field(block_m), as_field(block_n)


@aggregate
class Tile(_Position):
    """The fields of a `TileView`, and the tile's (`block_m`, `block_n`) values as `data`."""

    pid_m: tl.constexpr | tl.tensor
    pid_n: tl.constexpr | tl.tensor
    block_m: tl.constexpr
    block_n: tl.constexpr
    data: tl.tensor

    @python_builtin
    def __init__(self, pid_m, pid_n, block_m, block_n, data):
        self.pid_m, self.pid_n = as_field(pid_m), as_field(pid_n)
        self.block_m, self.block_n, self.data = as_field(block_m), as_field(block_n), data


@aggregate
class TensorView:
    """An (`M`, `N`) matrix at `ptr`, whose strides count elements."""

    ptr: tl.tensor
    M: tl.constexpr | tl.tensor
    N: tl.constexpr | tl.tensor
    stride_m: tl.constexpr | tl.tensor
    stride_n: tl.constexpr | tl.tensor

    @python_builtin
    def __init__(self, ptr, M, N, stride_m, stride_n):
        self.ptr, self.M, self.N = ptr, as_field(M), as_field(N)
        self.stride_m, self.stride_n = as_field(stride_m), as_field(stride_n)

    @triton.jit
    def tile_ptr(self, tile):
        """The pointers to a tile's elements, and the mask of those that lie in the matrix."""
        return self.offset_tile_ptr(tile)

    @triton.jit
    def tile_ptr_from_indices(self, rm, rn, block_m: tl.constexpr, block_n: tl.constexpr):
        """As `tile_ptr`, for the (block_m,) rows `rm` and the (block_n,) columns `rn`."""
        rows, columns = rm[:, None], rn[None, :]
        offsets = rows.to(tl.int64) * self.stride_m + columns.to(tl.int64) * self.stride_n
        return self.ptr + offsets, (rows < self.M) & (columns < self.N)

    @triton.jit
    def offset_tile_ptr(self, tile, offset_m=0, offset_n=0, src_mask=None):
        """As `tile_ptr`, for a tile moved by so many rows and columns. The mask keeps within `src_mask`."""
        rows, columns = tile.indices()
        pointers, mask = self.tile_ptr_from_indices(
            rows + offset_m, columns + offset_n, tile.block_m, tile.block_n
        )
        if src_mask is not None:
            mask = mask & src_mask
        return pointers, mask

    @triton.jit
    def offset(self, offset_m=0, offset_n=0):
        """A view of the same shape that starts so many rows and columns further on."""
        distance = tl.cast(offset_m, tl.int64) * self.stride_m + tl.cast(offset_n, tl.int64) * self.stride_n
        return TensorView(self.ptr + distance, self.M, self.N, self.stride_m, self.stride_n)

    @triton.jit
    def number_of_tiles(self, block_m, block_n):
        """How many tiles of (`block_m`, `block_n`) cover the matrix."""
        return tl.cdiv(self.M, block_m) * tl.cdiv(self.N, block_n)


@triton.jit
def make_tensor_view(ptr, M, N, stride_m, stride_n):
    """The `TensorView` of an (M, N) matrix."""
    return TensorView(ptr, M, N, stride_m, stride_n)


@aggregate
class AllReduceConfig:
    """Carries a constant `variant_code` and the pointer `locks_ptr`, for a kernel's own use."""

    variant_code: tl.constexpr
    locks_ptr: tl.tensor

    @python_builtin
    def __init__(self, variant_code, locks_ptr):
        self.variant_code, self.locks_ptr = as_field(variant_code), locks_ptr
