"""The tile order and the GEMM loop that every fused kernel shares."""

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
    A_LAST: tl.constexpr = len(a.block_shape) - 1
    B_LAST: tl.constexpr = len(b.block_shape) - 1
    BLOCK_M: tl.constexpr = a.block_shape[A_LAST if a_transposed else A_LAST - 1]
    BLOCK_K: tl.constexpr = a.block_shape[A_LAST - 1 if a_transposed else A_LAST]
    BLOCK_N: tl.constexpr = b.block_shape[B_LAST - 1 if b_transposed else B_LAST]
    # Hopper's tensor cores take 64 rows or more but as few as 8 columns, so a flat tile is made transposed.
    SWAP: tl.constexpr = BLOCK_M < 64 and BLOCK_N >= 64
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    steps = tl.cdiv(k, BLOCK_K)
    tl.assume(steps > 0)  # a path round the loop would make ptxas serialise the tensor cores' instructions
    for step in range(steps):
        left = _load_block(a, batch, row, k_start + step * BLOCK_K, a_transposed)
        right = _load_block(b, batch, k_start + step * BLOCK_K, column, b_transposed)
        if SWAP:
            total = tl.dot(right.T, left.T, total, input_precision=precision)
        else:
            total = tl.dot(left, right, total, input_precision=precision)
    if SWAP:
        total = total.T
    return total
