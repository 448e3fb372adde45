# mypy: allow-untyped-defs, allow-incomplete-defs
"""Tile-wise transfers of a symmetric (m, n) matrix, to run beside an unrelated GEMM.

Each is one call of the operations' protocol: after the handshake, every input is ready and every output
is free, and `finish` holds each rank until its peers are done with it. No element has two writers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.protocol import NOT_SYMMETRIC, begin, finish, handshake, kernel
from tilewire.language import remote, span_begin, span_end, tile_coords


class Tile(NamedTuple):
    row: Any
    column: Any
    height: Any  # what lies inside the matrix
    width: Any


@triton.jit
def _partition(count, part, parts, IN_RUNS: tl.constexpr):
    """The first, the step and the number of `part`'s items, out of `count`: in runs, or round-robin."""
    if IN_RUNS:
        run = tl.cdiv(count, parts)
        first, step, own = part * run, 1, tl.maximum(tl.minimum(run, count - part * run), 0)
    else:
        first, step, own = part, parts, tl.cdiv(count - part, parts)
    return first, step, own


@triton.jit
def _tile(number, m, n, group_m, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    down, across = tile_coords(number, tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), group_m)
    row, column = down * BLOCK_M, across * BLOCK_N
    return Tile(row, column, tl.minimum(m - row, BLOCK_M), tl.minimum(n - column, BLOCK_N))


@triton.jit
def _strip(matrix, pitch, tile, top, ROWS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr):
    """Pointers to `ROWS` rows of a tile, and their mask. A whole tile would not fit in registers."""
    # Rounding what is already a multiple tells the compiler so, and keeps the accesses 128 bits wide.
    pitch, width = pitch // VECTOR * VECTOR, tile.width // VECTOR * VECTOR
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_N)[None, :]
    corner = matrix + (tl.cast(tile.row + top, tl.int64) * pitch + tile.column)
    return corner + (rows * pitch + columns), (rows < tile.height - top) & (columns < width)


@kernel
def tilewire_all_scatter_tiles(
    x,
    out,
    m: tl.int32,
    n: tl.int32,
    group_m: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    IN_RUNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Store `x` (m, n / RANKS) into our columns of every rank's `out`. Programs share the tiles."""
    call = begin(peers, launch_token)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    width = n // RANKS // VECTOR * VECTOR
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(width, BLOCK_N)
    first, step, count = _partition(tiles, call.program, call.programs, IN_RUNS)
    for turn in range(tl.where(agreed, count, 0)):
        span, number = span_begin(peers), first + turn * step
        tile = _tile(number, m, width, group_m, BLOCK_M, BLOCK_N)
        for top in range(0, tile.height, ROWS):
            source, inside = _strip(x, width, tile, top, ROWS, BLOCK_N, VECTOR)
            values = tl.load(source, mask=inside)
            for distance in range(RANKS):
                theirs = remote(out + call.me * width, (call.me + 1 + distance) % RANKS, peers)
                tl.store(_strip(theirs, n, tile, top, ROWS, BLOCK_N, VECTOR)[0], values, mask=inside)
        span_end(span, peers, "comm", "send", number)
    finish(call, out, tl.cast(m, tl.int64) * n)


@kernel
def tilewire_all_reduce_tiles(
    x,
    out,
    m: tl.int32,
    n: tl.int32,
    group_m: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    IN_RUNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Ranks share the tiles. A tile's owner adds up every rank's `x`, and stores to every rank's `out`."""
    call = begin(peers, launch_token)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    first, step, count = _partition(tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N), call.me, RANKS, IN_RUNS)
    for turn in range(call.program, tl.where(agreed, count, 0), call.programs):
        span, number = span_begin(peers), first + turn * step
        tile = _tile(number, m, n, group_m, BLOCK_M, BLOCK_N)
        for top in range(0, tile.height, ROWS):
            total = tl.zeros((ROWS, BLOCK_N), tl.float32)
            for peer in tl.static_range(RANKS):
                source, inside = _strip(remote(x, peer, peers), n, tile, top, ROWS, BLOCK_N, VECTOR)
                total += tl.load(source, mask=inside).to(tl.float32)
            for distance in range(RANKS):
                theirs = remote(out, (call.me + 1 + distance) % RANKS, peers)
                target, within = _strip(theirs, n, tile, top, ROWS, BLOCK_N, VECTOR)
                tl.store(target, total.to(out.dtype.element_ty), mask=within)
        span_end(span, peers, "comm", "reduce", number)
    finish(call, out, tl.cast(m, tl.int64) * n)
