"""The small kernels that synchronise copy engines, and the sum between two copies.

A stream could wait on a flag by itself, but only for a value fixed when a graph is captured, and with no
timeout. These kernels follow the ordinary protocol, with a `lane` in place of the program's id.
"""

import triton.language as tl

from tilewire.kernels.chunks import chunk_of, count_rounds, offsets_in, vectorised, with_gaps
from tilewire.kernels.gemm.schedule import wait_tiles
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    begin_as,
    finish,
    handshake,
    kernel,
    retire,
    signal_peers,
    signal_progress,
    wait_peers,
)
from tilewire.kernels.reduction import reduce_ranks
from tilewire.language import span_begin, span_end
from tilewire.language.blocks import known_multiple
from tilewire.language.faults import healthy


@kernel
def tilewire_handshake(peers, launch_token: tl.int64, WHOLE_CALL: tl.constexpr):
    call = begin(peers, launch_token)
    handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    if WHOLE_CALL:
        retire(call)


@kernel
def tilewire_finish(out, count: tl.int64, peers, launch_token: tl.int64):
    finish(begin(peers, launch_token), out, count)


@kernel
def tilewire_wait_tiles(producer, stop: tl.int64, segment: tl.int64, peers, launch_token: tl.int64):
    wait_tiles(begin(peers, launch_token), producer, tl.cast(stop, tl.int64), segment, 1)


@kernel
def tilewire_signal_peers(lane: tl.int32, step: tl.int32, peers, launch_token: tl.int64):
    signal_peers(begin_as(peers, launch_token, lane, 1), step)


@kernel
def tilewire_wait_peers(lane: tl.int32, step: tl.int32, peers, launch_token: tl.int64):
    wait_peers(begin_as(peers, launch_token, lane, 1), step)


@kernel
def tilewire_signal_progress(step: tl.int32, peers, launch_token: tl.int64):
    signal_progress(begin(peers, launch_token), step, healthy(peers))


@kernel
def tilewire_sum_shares(
    own,
    shares,
    out,
    message,
    own_gap: tl.int64,
    share_stride: tl.int64,
    out_gap: tl.int64,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add `own` and `shares`, which has one for each other rank. `own` and `out` have gaps between rows."""
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    own_gap, out_gap = known_multiple(own_gap, VECTOR), known_multiple(out_gap, VECTOR)
    timed = span_begin(peers)
    sources = ()
    for peer in tl.static_range(RANKS):
        share = tl.where(call.me < peer, peer - 1, peer) * known_multiple(share_stride, VECTOR)
        sources += (own if call.me == peer else shares + share,)
    for round in range(count_rounds(call, message)):
        start, length = chunk_of(call, message, round)
        in_own, in_out = with_gaps(message, start, own_gap), with_gaps(message, start, out_gap)
        for first in range(0, length, BLOCK):
            at = first + tl.arange(0, BLOCK)
            own_at = offsets_in(in_own, at, VECTOR)
            total = reduce_ranks(call, sources, own_at, start + at, at < length, "sum", RANKS)
            tl.store(out + offsets_in(in_out, at, VECTOR), total, mask=at < length)
    span_end(timed, peers, "comm", "reduce")
