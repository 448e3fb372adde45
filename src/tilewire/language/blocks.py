"""Loading and storing a block of a matrix: through a tensor descriptor, or by pointers where there is no TMA.

Triton would turn a descriptor into pointers by itself, but forgets their alignment, and then moves two bytes
at a time with no pipeline.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.language.target import python_builtin

# Triton makes a tuple's numbers run-time values whenever it is assigned, but its length stays a constant.
PowerOfTwo = tuple[tl.constexpr, ...]


class StridedMatrix(NamedTuple):
    """What a descriptor says of [batches, rows, columns]. `vector` divides its columns and strides."""

    base: Any
    rows: tl.int32
    columns: tl.int32
    batch_stride: tl.int64
    row_stride: tl.int64
    block_rows: PowerOfTwo
    block_columns: PowerOfTwo
    vector: PowerOfTwo


def power_of_two(value: int) -> PowerOfTwo:
    """Its binary digits. The first has its own type, as Triton 3.6 names functions by flattened arguments."""
    return tl.constexpr(True), *[tl.constexpr(0)] * (value.bit_length() - 1)


@python_builtin
def _value(power: PowerOfTwo, _semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(1 << len(power) - 1)


@python_builtin
def is_strided(matrix: Any, _semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(isinstance(matrix, tuple | tl.tuple))


@triton.jit
def known_multiple(x, VECTOR: tl.constexpr):
    return x // VECTOR * VECTOR


@python_builtin
def block_extent(matrix: Any, dim: Any, transposed: Any = False, _semantic: Any = None) -> tl.constexpr:
    """The rows (0) or columns (1) of a block of `matrix`, or of its transpose."""
    of_columns = bool(dim) != bool(transposed)
    if is_strided(matrix):
        return _value(matrix.block_columns if of_columns else matrix.block_rows)
    return tl.constexpr(matrix.block_shape[len(matrix.block_shape) - 2 + of_columns])


@triton.jit
def _block_at(matrix, batch, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers and their mask. As for TMA, a block starts on a whole vector."""
    VECTOR: tl.constexpr = _value(matrix.vector)
    batch_stride = known_multiple(tl.cast(matrix.batch_stride, tl.int64), VECTOR)
    row_stride = known_multiple(tl.cast(matrix.row_stride, tl.int64), VECTOR)
    rows, columns = (
        row + tl.arange(0, ROWS)[:, None],
        known_multiple(column, VECTOR) + tl.arange(0, COLUMNS)[None, :],
    )
    mask = (rows < matrix.rows) & (columns < known_multiple(matrix.columns, VECTOR))
    return matrix.base + batch * batch_stride + rows * row_stride + columns, mask


@triton.jit
def load_block(matrix, batch, row, column):
    """Elements past an edge are zero."""
    if is_strided(matrix):
        pointers, mask = _block_at(
            matrix, batch, row, column, block_extent(matrix, 0), block_extent(matrix, 1)
        )
        block = tl.load(pointers, mask, 0.0)
    elif len(matrix.block_shape) == 3:
        block = matrix.load([batch, row, column]).reshape(matrix.block_shape[1], matrix.block_shape[2])
    else:
        block = matrix.load([row, column])
    return block


@triton.jit
def store_block(matrix, batch, row, column, block):
    if is_strided(matrix):
        pointers, mask = _block_at(matrix, batch, row, column, block.shape[0], block.shape[1])
        tl.store(pointers, block, mask)
    else:
        matrix.store([batch, row, column], block.to(matrix.dtype).reshape(1, block.shape[0], block.shape[1]))


@triton.jit
def _halves(block, DIM: tl.constexpr):
    ROWS: tl.constexpr = block.shape[0]
    COLUMNS: tl.constexpr = block.shape[1]
    if DIM == 0:
        pairs = tl.permute(tl.reshape(block, (2, ROWS // 2, COLUMNS)), (1, 2, 0))
    else:
        pairs = tl.permute(tl.reshape(block, (ROWS, 2, COLUMNS // 2)), (0, 2, 1))
    return tl.split(pairs)


@triton.jit
def cut_block(block, DIM: tl.constexpr, LENGTH: tl.constexpr):
    """The parts of `block` along `DIM`, each at most `LENGTH` long. There may be up to 16."""
    parts = (block,)
    for _ in tl.static_range(4):
        if parts[0].shape[DIM] > LENGTH:
            halves = ()
            for i in tl.static_range(len(parts)):
                first, second = _halves(parts[i], DIM)
                halves += (first, second)
            parts = halves
    return parts
