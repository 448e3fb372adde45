"""GEMMs that communicate from inside their own kernel.

A program and its twins take the same tiles. They write into each other's output where it is symmetric, and
otherwise into its likeness in the workspace, from which each then copies its own tiles out.
"""

import triton
import triton.language as tl

from tilewire.kernels.all_gather import all_gather
from tilewire.kernels.chunks import Gate, known_multiple
from tilewire.kernels.gemm.mainloop import PRODUCER, Feed, Tiling, multiply, with_bias
from tilewire.kernels.protocol import begin, begin_as, finish, handshake, heard, kernel, post
from tilewire.language import gemm_tile, remote, span_begin, span_end, tile_coords


@triton.jit
def _corner(tile, m, n, group_m, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    tile_m, tile_n = tile_coords(tile, tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), group_m)
    return tile_m * BLOCK_M, tile_n * BLOCK_N


@triton.jit
def _window(row, column, m, n, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return rows.to(tl.int64) * stride + columns, (rows < m) & (columns < n)


@triton.jit
def _fill_own_tiles(call, dst, src, m, n, stride, group_m, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Copy this program's tiles of `src`, or zero them if it is None."""
    for tile in range(call.program, tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N), call.programs):
        row, column = _corner(tile, m, n, group_m, BLOCK_M, BLOCK_N)
        at, mask = _window(row, column, m, n, stride, BLOCK_M, BLOCK_N)
        tl.store(dst + at, 0 if src is None else tl.load(src + at, mask=mask), mask=mask)


@kernel
def tilewire_fused_gemm_atomic(
    a,
    b,
    out,
    likeness,
    bias,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    group_m: tl.int32,
    out_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Add each tile into every rank's sum. Step 1: my tiles are zero. Step 2: I have added all of mine."""
    call, n = begin(peers, launch_token), known_multiple(n, VECTOR)
    agreed, _, shared_output = handshake(call, -1, out_offset)
    sums = out if shared_output else likeness
    if agreed:
        _fill_own_tiles(call, sums, None, m, n, n, group_m, BLOCK_M, BLOCK_N)
        post(call, 1)
        agreed = heard(call, 1)
    for tile in range(
        call.program, tl.where(agreed, tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N), 0), call.programs
    ):
        row, column = _corner(tile, m, n, group_m, BLOCK_M, BLOCK_N)
        timed = span_begin(peers)
        total = with_bias(gemm_tile(a, b, row, column, k, A_T, B_T, PRECISION), bias, column, n)
        span_end(timed, peers, "compute", "multiply", tile)
        timed = span_begin(peers)
        partial = total.to(out.dtype.element_ty)
        at, mask = _window(row, column, m, n, n, BLOCK_M, BLOCK_N)
        for distance in range(call.ranks):
            theirs = remote(sums, (call.me + distance) % call.ranks, peers)
            tl.atomic_add(theirs + at, partial, mask=mask, sem="relaxed", scope="sys")
        span_end(timed, peers, "comm", "send", tile)
    if agreed & (not shared_output):
        post(call, 2)
        heard(call, 2)
        _fill_own_tiles(call, out, likeness, m, n, n, group_m, BLOCK_M, BLOCK_N)
    finish(call, out, tl.cast(m, tl.int64) * n)


@kernel
def tilewire_fused_gemm_scatter(
    a,
    b,
    out,
    likeness,
    bias,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    group_m: tl.int32,
    out_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Store each tile into every rank's [m, ranks, n] output. Step 1: I have stored all of mine."""
    call, n = begin(peers, launch_token), known_multiple(n, VECTOR)
    stride = n * call.ranks
    agreed, _, shared_output = handshake(call, -1, out_offset)
    target = out if shared_output else likeness
    for tile in range(
        call.program, tl.where(agreed, tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N), 0), call.programs
    ):
        row, column = _corner(tile, m, n, group_m, BLOCK_M, BLOCK_N)
        timed = span_begin(peers)
        total = with_bias(gemm_tile(a, b, row, column, k, A_T, B_T, PRECISION), bias, column, n)
        span_end(timed, peers, "compute", "multiply", tile)
        timed = span_begin(peers)
        values = total.to(out.dtype.element_ty)
        at, mask = _window(row, column, m, n, stride, BLOCK_M, BLOCK_N)
        for distance in range(call.ranks):
            theirs = out if distance == 0 else remote(target, (call.me + distance) % call.ranks, peers)
            tl.store(theirs + call.me * n + at, values, mask=mask)
        span_end(timed, peers, "comm", "send", tile)
    if agreed & (not shared_output):
        post(call, 1)
        heard(call, 1)
        for distance in range(1, call.ranks):
            shard = (call.me + distance) % call.ranks * n
            _fill_own_tiles(call, out + shard, likeness + shard, m, n, stride, group_m, BLOCK_M, BLOCK_N)
    finish(call, out, tl.cast(m, tl.int64) * stride)


@kernel
def tilewire_fused_gemm_specialized(
    a,
    b,
    half_b,
    c,
    bias,
    product,
    out,
    workspace,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    group_m: tl.int32,
    whole_tiles: tl.int32,
    producers: tl.int32,
    span: tl.int32,
    product_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The first `producers` programs multiply into `product`, which `c` describes, and the rest gather it.

    Those that multiply never wait and are scheduled first, so no grid is too large.
    """
    program = tl.program_id(0)
    if program < producers:
        call = begin_as(peers, launch_token, program, producers)
        no = tl.cast(0, tl.int32)
        tiling = Tiling(m, n, k, 1, 1, 1, group_m, whole_tiles, no, no)
        stride = None if DESCRIBED else 0
        multiply(
            call,
            a,
            b,
            half_b,
            c,
            bias,
            stride,
            tiling,
            Feed(0, 0, 0),
            A_T,
            B_T,
            PRECISION,
            BLOCK_M,
            BLOCK_N,
            PRODUCER,
        )
    else:
        call = begin_as(peers, launch_token, program - producers, tl.num_programs(0) - producers)
        run = tl.cast(n, tl.int64)
        gate = Gate(producers, run * BLOCK_M, group_m, tl.cdiv(n, BLOCK_N), whole_tiles)
        all_gather(
            call, product, out, workspace, run * m, run, span, product_offset, gate, RANKS, VECTOR, BLOCK
        )
