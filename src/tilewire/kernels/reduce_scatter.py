"""Reduce-scatter: each rank reads its own shard of every rank's input."""

import triton.language as tl

from tilewire.kernels.chunks import (
    among_shards,
    chunk_of,
    copy_rows,
    count_rounds,
    offsets_in,
    other_ranks,
    padded,
    slot_of,
    vectorised,
)
from tilewire.kernels.gemm.schedule import wait_tiles
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    finish,
    handshake,
    kernel,
    signal_peers,
    wait_peers,
)
from tilewire.kernels.reduction import contributions, reduce_ranks
from tilewire.language import span_begin, span_end
from tilewire.language.target import wait_for_primary


@kernel
def tilewire_reduce_scatter(
    x,
    out,
    workspace,
    message,
    producer,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`x` is [rows, RANKS, inner], and `out` is [rows, inner]. A slot holds one chunk for each rank.

    Step i + 1 says that round i's input can be read, and that round i - 1's has been.
    """
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    others, present = other_ranks(call, RANKS)
    mine = x + call.me * message.inner_size
    agreed, symmetric_input, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        start, length = chunk_of(call, message, round)
        slot = slot_of(call, workspace, round, RANKS * message.chunk)
        strided = among_shards(message, start, RANKS)
        wait_tiles(call, producer, tl.minimum(start + length, message.count), message.inner_size, RANKS)
        if not symmetric_input:
            timed = span_begin(peers)
            theirs, lengths = x + others * message.inner_size, tl.where(present, length, 0)
            copy_rows(slot + others * message.chunk, theirs, lengths, length, VECTOR, BLOCK, None, strided)
            span_end(timed, peers, "comm", "send", round)
        if (not symmetric_input) | (producer is not None):
            signal_peers(call, round + 1)
            wait_peers(call, round + 1)
        timed = span_begin(peers)
        sources = contributions(
            call, mine, mine if symmetric_input else slot + call.me * message.chunk, RANKS
        )
        for first in range(0, length, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            own_at = offsets_in(strided, at, VECTOR)
            their_at = tl.where(symmetric_input, own_at, at)
            total = reduce_ranks(call, sources, own_at, their_at, at < length, OP, RANKS)
            tl.store(out + start + at, total, mask=at < length)
        span_end(timed, peers, "comm", "reduce", round)
    wait_for_primary()
    finish(call, out, message.count)
