"""The tile order and the GEMM loop that every fused kernel shares."""

from collections.abc import Sequence

import triton
import triton.language as tl

_IEEE = tl.constexpr("ieee")  # Triton 3.6 cannot take a bare string as a default


@triton.jit
def tile_coords(tile, tiles_m, tiles_n, group_m):
    """The (row, column) of the `tile`-th of `tiles_m` x `tiles_n` tiles, counted in tiles.

    Tiles run down `group_m` rows before they move right, so that neighbours share operands in the L2
    cache, and each group of rows is finished before the next begins.
    """
    group, within = tile // (group_m * tiles_n), tile % (group_m * tiles_n)
    height = tl.minimum(tiles_m - group * group_m, group_m)
    return group * group_m + within % height, within // height


@triton.jit
def _load_block(matrix, batch, row, column, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        row, column = column, row
    if len(matrix.block_shape) == 3:
        block = matrix.load([batch, row, column]).reshape(matrix.block_shape[1], matrix.block_shape[2])
    else:
        block = matrix.load([row, column])
    if TRANSPOSED:
        block = block.T
    return block


@triton.constexpr_function
def _extent(block_shape: Sequence[int], dim: int, transposed: bool) -> int:
    """Of a block's rows (0) or columns (1)."""
    return block_shape[len(block_shape) - 2 + (dim != transposed)]


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, SWAP: tl.constexpr):
    return tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)


@triton.jit
def _dot(left, right, total, PRECISION: tl.constexpr, SWAP: tl.constexpr):
    return tl.dot(right.T, left.T, total, PRECISION) if SWAP else tl.dot(left, right, total, PRECISION)


@triton.jit
def gemm_tiles(
    a, bs, row, columns, k, A_T: tl.constexpr, B_T: tl.constexpr, PRECISION: tl.constexpr, batch, k_start
):
    """`gemm_tile` for one or two descriptors of `b`, each at its own column, which share the loads of `a`.

    Triton's blocks are powers of two, so this is how a tile gets a width such as 160.
    """
    BLOCK_M: tl.constexpr = _extent(a.block_shape, 0, A_T)
    BLOCK_K: tl.constexpr = _extent(a.block_shape, 1, A_T)
    # Hopper's tensor cores take 64 rows or more but as few as 8 columns, so a flat tile is made transposed.
    SWAP: tl.constexpr = BLOCK_M < 64 and _extent(bs[len(bs) - 1].block_shape, 1, B_T) >= 64
    totals = ()
    for i in tl.static_range(len(bs)):
        totals += (_zeros(BLOCK_M, _extent(bs[i].block_shape, 1, B_T), SWAP),)
    steps = tl.cdiv(k, BLOCK_K)
    tl.assume(steps > 0)  # a path round the loop would make ptxas serialise the tensor cores' instructions
    for step in range(steps):
        at = k_start + step * BLOCK_K
        left, right = _load_block(a, batch, row, at, A_T), _load_block(bs[0], batch, at, columns[0], B_T)
        rest = ()
        if len(bs) == 2:  # the wider product comes last, to keep the tensor cores busy while loads are issued
            rest = (_dot(left, _load_block(bs[1], batch, at, columns[1], B_T), totals[1], PRECISION, SWAP),)
        totals = (_dot(left, right, totals[0], PRECISION, SWAP),) + rest  # noqa: RUF005 (Triton has no such unpacking)
    results = ()
    for i in tl.static_range(len(bs)):
        results += (totals[i].T if SWAP else totals[i],)
    return results


@triton.jit
def gemm_tile(
    a,
    b,
    row,
    column,
    k,
    a_transposed: tl.constexpr = False,
    b_transposed: tl.constexpr = False,
    precision: tl.constexpr = _IEEE,
    batch=0,
    k_start=0,
):
    """The fp32 (BLOCK_M, BLOCK_N) tile of `a @ b` whose first element is at (`row`, `column`).

    `a` (M, K) and `b` (K, N) are tensor descriptors with blocks (BLOCK_M, BLOCK_K) and (BLOCK_K, BLOCK_N),
    or descriptors of their transposes; `tw.gemm_operand` makes either from any tensor. A descriptor with a
    leading dimension is read at `batch`. `k` is K, at least 1, and elements past an edge are zero.
    `precision` is `tl.dot`'s, for fp32. For split-K, the sum runs over the `k` elements from `k_start`, in
    whole blocks.
    """
    return gemm_tiles(a, (b,), row, (column,), k, a_transposed, b_transposed, precision, batch, k_start)[0]
