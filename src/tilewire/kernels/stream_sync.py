"""The small kernels that pace copy engines, and the sum between two copies.

A stream could wait on a flag by itself, but only for a value fixed when a graph is captured, and with no
timeout. These kernels follow the ordinary protocol, with a `lane` in place of the program's id.
"""

import triton.language as tl

from tilewire.kernels.chunks import Gate, known_multiple, multiplied, widen
from tilewire.kernels.protocol import begin, begin_as, finish, handshake, heard, kernel, post, report
from tilewire.language import span_begin, span_end
from tilewire.language.faults import healthy


@kernel
def tilewire_begin(peers, launch_token: tl.int64):
    handshake(begin(peers, launch_token), -1, -1)


@kernel
def tilewire_finish(out, count: tl.int64, peers, launch_token: tl.int64):
    finish(begin(peers, launch_token), out, count)


@kernel
def tilewire_await_tiles(
    stop: tl.int64,
    segment: tl.int64,
    producers: tl.int32,
    band: tl.int64,
    group_m: tl.int32,
    tiles_n: tl.int32,
    whole_tiles: tl.int32,
    peers,
    launch_token: tl.int64,
):
    multiplied(
        begin(peers, launch_token), Gate(producers, band, group_m, tiles_n, whole_tiles), stop, segment, 1
    )


@kernel
def tilewire_post(lane: tl.int32, step: tl.int32, peers, launch_token: tl.int64):
    post(begin_as(peers, launch_token, lane, 1), step)


@kernel
def tilewire_await_peers(lane: tl.int32, step: tl.int32, peers, launch_token: tl.int64):
    heard(begin_as(peers, launch_token, lane, 1), step)


@kernel
def tilewire_report(step: tl.int32, peers, launch_token: tl.int64):
    report(begin(peers, launch_token), step, healthy(peers))


@kernel
def tilewire_sum_shares(
    own,
    shares,
    out,
    count: tl.int64,
    stride: tl.int64,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add `own` and `shares`, which has a row for each other rank, in fp32, in rank order."""
    call = begin(peers, launch_token)
    count, stride = known_multiple(count, VECTOR), known_multiple(stride, VECTOR)
    timed = span_begin(peers)
    for first in range(tl.cast(call.program, tl.int64) * BLOCK, count, call.programs * BLOCK):
        at = first + tl.arange(0, BLOCK)
        for peer in tl.static_range(RANKS):
            share = own if call.me == peer else shares + tl.where(call.me < peer, peer - 1, peer) * stride
            x = widen(tl.load(share + at, mask=at < count))
            total = x if peer == 0 else total + x  # noqa: F821 (0 + -0.0 would lose the sign)
        tl.store(out + at, total, mask=at < count)
    span_end(timed, peers, "comm", "reduce")
