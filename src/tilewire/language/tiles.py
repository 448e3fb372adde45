"""The tile order and the GEMM loop that every fused kernel shares."""

import triton
import triton.language as tl

from tilewire.language.blocks import block_extent, load_block
from tilewire.language.target import fma_before_next_dot

SCALE_GROUP = tl.constexpr(128)  # elements along K that share a block's scale; and columns of `b`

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
def _load(matrix, batch, row, column, TRANSPOSED: tl.constexpr):
    return load_block(matrix, batch, column, row).T if TRANSPOSED else load_block(matrix, batch, row, column)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, SWAP: tl.constexpr):
    return tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)


@triton.jit
def _scales_at(block_scales, at):
    """For each block of `b`, the factor of each row's product over the group that holds `at`."""
    of_a, a_stride, of_bs, b_stride = block_scales
    by_row, factors = tl.load(of_a + at // SCALE_GROUP * a_stride), ()
    for i in tl.static_range(len(of_bs)):
        factors += (by_row * tl.load(of_bs[i] + at // SCALE_GROUP * b_stride),)
    return factors


@triton.jit
def _dot(left, right, total, factors, BLOCK: tl.constexpr, PRECISION: tl.constexpr, SWAP: tl.constexpr):
    """Hopper's tensor cores sum fp8 products in few bits, so "promoted" moves each 128 to an fp32 sum."""
    if SWAP:
        left, right = right.T, left.T
    if len(factors) > 0:
        product, factor = tl.dot(left, right), tl.expand_dims(factors[BLOCK], 0 if SWAP else 1)
        total = fma_before_next_dot(product, factor, total) if BLOCK == 1 else total + product * factor
    elif PRECISION == "promoted":
        total = tl.dot(left, right, total, max_num_imprecise_acc=min(left.shape[1], SCALE_GROUP))
    else:
        total = tl.dot(left, right, total, PRECISION)
    return total


@triton.jit
def gemm_tiles(a, bs, row, columns, k, A_T, B_T, PRECISION, batch, k_start, block_scales):
    """`gemm_tile` for one or two descriptors of `b`, each at its own column, which share the loads of `a`.

    Triton's blocks are powers of two, so this is how a tile gets a width such as 160. `block_scales` is
    empty, or pointers to each row's first scale, their stride along K, and the same for each block of `b`.
    """
    BLOCK_M: tl.constexpr = block_extent(a, 0, A_T)
    BLOCK_K: tl.constexpr = block_extent(a, 1, A_T)
    # Hopper's tensor cores take 64 rows or more but as few as 8 columns, so a flat tile is made transposed.
    SWAP: tl.constexpr = BLOCK_M < 64 and block_extent(bs[len(bs) - 1], 1, B_T) >= 64
    totals = ()
    for i in tl.static_range(len(bs)):
        totals += (_zeros(BLOCK_M, block_extent(bs[i], 1, B_T), SWAP),)
    steps = tl.cdiv(k, BLOCK_K)
    tl.assume(steps > 0)  # a path round the loop would make ptxas serialise the tensor cores' instructions
    for step in range(steps):
        at = k_start + step * BLOCK_K
        factors = _scales_at(block_scales, at) if len(block_scales) > 0 else ()
        left, right = _load(a, batch, row, at, A_T), _load(bs[0], batch, at, columns[0], B_T)
        rest = ()
        if len(bs) == 2:  # the wider product comes last, to keep the tensor cores busy while loads are issued
            narrow = _load(bs[1], batch, at, columns[1], B_T)
            rest = (_dot(left, narrow, totals[1], factors, 1, PRECISION, SWAP),)
        totals = (_dot(left, right, totals[0], factors, 0, PRECISION, SWAP),) + rest  # noqa: RUF005 (no unpacking)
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
    bs, columns = (b,), (column,)
    return gemm_tiles(a, bs, row, columns, k, a_transposed, b_transposed, precision, batch, k_start, ())[0]
