"""The persistent GEMM, which can feed a collective tile by tile, or be fed by one.

`a` is [segments, m, k] and `c` is [segments, m, n]. The segments are [rows, shards]: a tile never straddles
two shards, so it depends on, or goes to, one rank.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.pacing import enter_wave
from tilewire.kernels.protocol import (
    LAST_STEP,
    Call,
    begin,
    kernel,
    producer_ids,
    report,
    reported,
    source_of,
)
from tilewire.language import gemm_tile, span_begin, span_end, tile_coords
from tilewire.language.spans import begin_reserved, reserve_spans
from tilewire.language.target import (
    fence_descriptor_loads,
    finish_descriptor_stores,
    launch_dependents,
    wait_for_primary,
)

ALONE = tl.constexpr(0)
PRODUCER = tl.constexpr(1)
CONSUMER = tl.constexpr(2)
PULLER = tl.constexpr(3)


class Tiling(NamedTuple):
    m: Any
    n: Any
    k: Any
    segments: Any
    shards: Any
    stint: Any  # rows of tiles to take from one shard before turning to the next
    group_m: Any
    whole_tiles: Any  # the rest would leave most of the last wave idle, so each is split in two
    paced: Any  # 1 to keep the programs in step
    prompt: Any  # 1 to wait for each tile's store and report it at once; 0 to report it a tile later


class Feed(NamedTuple):
    """The all-gather that a consumer follows: `producers` programs, which report after each round.

    A puller has only the `row_size`.
    """

    producers: Any
    row_size: Any
    round_size: Any


@triton.jit
def with_bias(total, bias, column, n):
    if bias is not None:
        at = column + tl.arange(0, total.shape[1])
        total += tl.load(bias + at, mask=at < n).to(tl.float32)[None, :]
    return total


@triton.jit
def _place(call, tile, tiling, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, ROLE: tl.constexpr):
    """A tile's segment, row and column.

    Shards take turns. Our own needs no link, so a producer ends with it and the others start with it.
    """
    bands_in_segment = tl.cdiv(tiling.m, BLOCK_M)
    bands = tiling.segments * bands_in_segment
    position, column = tile_coords(tile, bands, tl.cdiv(tiling.n, BLOCK_N), tiling.group_m)
    turn = position // tiling.stint
    band = turn // tiling.shards * tiling.stint + position % tiling.stint
    shard = (call.me + turn + (1 if ROLE == PRODUCER else 0)) % tiling.shards
    return (
        band // bands_in_segment * tiling.shards + shard,
        band % bands_in_segment * BLOCK_M,
        column * BLOCK_N,
    )


@triton.jit
def _gathered(call, feed, tiling, tile, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Wait for the rows of `a` that this tile's whole wave needs; false after a fault.

    Programs that start a wave together read the same operands at the same moment, and share them in L2.
    """
    batches, bands_in_segment = tiling.segments // tiling.shards, tl.cdiv(tiling.m, BLOCK_M)
    wave_end = (tile // call.programs + 1) * call.programs
    groups = tl.cdiv(wave_end, tiling.group_m * tl.cdiv(tiling.n, BLOCK_N))
    last = tl.minimum(groups * tiling.group_m, tiling.segments * bands_in_segment) - 1
    turn, band = last // (batches * bands_in_segment), last % (batches * bands_in_segment)
    rows = band // bands_in_segment * tiling.m + tl.minimum((band % bands_in_segment + 1) * BLOCK_M, tiling.m)
    row_size = tl.cast(feed.row_size, tl.int64)
    rounds = tl.cdiv(row_size * batches * tiling.m, feed.round_size)
    step = turn * rounds + tl.cdiv(row_size * rows, feed.round_size)
    arrived = reported(call, step, producer_ids() < feed.producers)
    fence_descriptor_loads()
    return arrived


@triton.jit
def _pulled(call, x, b, feed, tiling, segment, B_T: tl.constexpr, BLOCK_M: tl.constexpr):
    """A descriptor of one segment, on the rank that holds it. `x` is our own shard."""
    BLOCK_K: tl.constexpr = b.block_shape[1 if B_T else 0]
    owner, row_size = segment % tiling.shards, tl.cast(feed.row_size, tl.int64)
    shard = x if owner == call.me else source_of(call, owner, x)
    rows = shard + segment // tiling.shards * tiling.m * row_size
    return tl.make_tensor_descriptor(rows, [tiling.m, tiling.k], [row_size, 1], [BLOCK_M, BLOCK_K])


@triton.jit
def _store(c, total, tiling, segment, row, column, segment_stride):
    if segment_stride is None:
        c.store([segment, row, column], total.to(c.dtype).reshape(1, total.shape[0], total.shape[1]))
    else:  # rows that are not 16-byte aligned have no descriptor
        rows = row + tl.arange(0, total.shape[0])[:, None]
        columns = column + tl.arange(0, total.shape[1])[None, :]
        at = segment * tl.cast(segment_stride, tl.int64) + rows.to(tl.int64) * tiling.n + columns
        tl.store(c + at, total, mask=(rows < tiling.m) & (columns < tiling.n))


@triton.jit
def _store_in_halves(c, total, tiling, segment, row, column, segment_stride):
    """That leaves shared memory for another stage."""
    HALF: tl.constexpr = total.shape[1] // 2
    left, right = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
    _store(c, left, tiling, segment, row, column, segment_stride)
    _store(c, right, tiling, segment, row, column + HALF, segment_stride)


@triton.jit
def multiply(
    call, a, b, half_b, c, bias, segment_stride, tiling, feed, A_T, B_T, PRECISION, BLOCK_M, BLOCK_N, ROLE
):
    """A producer reports how many of its tiles are in memory."""
    spans = reserve_spans(call.peers, tl.cdiv(tiling.whole_tiles - call.program, call.programs))
    enter_wave(call, 1, tiling.paced)
    # A flattened loop loads the next tile during this one's epilogue, and so before a consumer's wait.
    FLATTEN: tl.constexpr = ROLE != CONSUMER and ROLE != PULLER
    for tile in tl.range(call.program, tiling.whole_tiles, call.programs, flatten=FLATTEN):
        segment, row, column = _place(call, tile, tiling, BLOCK_M, BLOCK_N, ROLE)
        if ROLE == CONSUMER:
            intact = _gathered(call, feed, tiling, tile, BLOCK_M, BLOCK_N)
        timed = begin_reserved(call.peers, spans, tile // call.programs)
        rows = _pulled(call, a, b, feed, tiling, segment, B_T, BLOCK_M) if ROLE == PULLER else a
        total = gemm_tile(rows, b, row, column, tiling.k, A_T, B_T, PRECISION, segment)
        total = with_bias(total, bias, column, tiling.n)
        if ROLE == CONSUMER:
            total = tl.where(intact, total, float("nan"))
        if ROLE == PRODUCER:  # the tile before this one has long been stored, so this does not stall
            finish_descriptor_stores()
        _store_in_halves(c, total, tiling, segment, row, column, segment_stride)
        if ROLE == PRODUCER:
            if tiling.prompt != 0:
                finish_descriptor_stores()
            report(call, tile // call.programs + tiling.prompt)
        span_end(timed, call.peers, "compute", "multiply", tile)
        is_last = tile + call.programs >= tiling.whole_tiles
        enter_wave(call, tl.where(is_last, 0, tile // call.programs + 2), tiling.paced)

    tiles = tiling.segments * tl.cdiv(tiling.m, BLOCK_M) * tl.cdiv(tiling.n, BLOCK_N)
    tile = tiling.whole_tiles + call.program // 2
    if tile < tiles:
        if ROLE == PRODUCER:
            finish_descriptor_stores()
            report(call, tiling.whole_tiles // call.programs)
        segment, row, column = _place(call, tile, tiling, BLOCK_M, BLOCK_N, ROLE)
        column += call.program % 2 * (BLOCK_N // 2)
        if ROLE == CONSUMER:
            intact = _gathered(call, feed, tiling, tile, BLOCK_M, BLOCK_N)
        timed = span_begin(call.peers)
        rows = _pulled(call, a, b, feed, tiling, segment, B_T, BLOCK_M) if ROLE == PULLER else a
        half = gemm_tile(rows, half_b, row, column, tiling.k, A_T, B_T, PRECISION, segment)
        half = with_bias(half, bias, column, tiling.n)
        if ROLE == CONSUMER:
            half = tl.where(intact, half, float("nan"))
        _store(c, half, tiling, segment, row, column, segment_stride)
        span_end(timed, call.peers, "compute", "multiply", tile)
    if ROLE == PRODUCER:
        finish_descriptor_stores()
        report(call, LAST_STEP)


@kernel
def tilewire_gemm(
    a,
    b,
    half_b,
    c,
    bias,
    segment_stride: tl.int64,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    segments: tl.int32,
    shards: tl.int32,
    stint: tl.int32,
    group_m: tl.int32,
    whole_tiles: tl.int32,
    paced: tl.int32,
    prompt: tl.int32,
    producers: tl.int32,
    row_size: tl.int32,
    round_size: tl.int64,
    peers,
    launch_token: tl.int64,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DESCRIBED: tl.constexpr,
    ROLE: tl.constexpr,
):
    if ROLE == PRODUCER:
        launch_dependents()
    # Alone it is no call of the world: it draws no ticket, so it may run on any stream, on some ranks only.
    alone = Call(peers, 0, 0, 0, 1, tl.program_id(0), tl.num_programs(0), True)
    call = alone if ROLE == ALONE else begin(peers, launch_token)
    tiling = Tiling(m, n, k, segments, shards, stint, group_m, whole_tiles, paced, prompt)
    feed = Feed(producers, row_size, round_size)
    stride = None if DESCRIBED else segment_stride
    multiply(call, a, b, half_b, c, bias, stride, tiling, feed, A_T, B_T, PRECISION, BLOCK_M, BLOCK_N, ROLE)
    if ROLE == CONSUMER:
        wait_for_primary()
