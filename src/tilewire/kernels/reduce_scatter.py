"""Reduce-scatter: each rank reads its own shard of every rank's input."""

import triton.language as tl

from tilewire.kernels.chunks import (
    Gate,
    contributions,
    copy_rows,
    count_rounds,
    in_whole,
    known_multiple,
    multiplied,
    other_ranks,
    padded,
    reduce_ranks,
    slot_of,
    span_in_whole,
    span_of,
)
from tilewire.kernels.protocol import begin, finish, handshake, heard, kernel, post
from tilewire.language import span_begin, span_end
from tilewire.language.target import wait_for_primary


@kernel
def tilewire_reduce_scatter(
    x,
    out,
    workspace,
    count: tl.int64,
    run: tl.int64,
    span: tl.int32,
    x_offset: tl.int32,
    producers: tl.int32,
    band: tl.int64,
    group_m: tl.int32,
    tiles_n: tl.int32,
    whole_tiles: tl.int32,
    peers,
    launch_token: tl.int64,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`x` is [rows, RANKS, run], and `out` is [rows, run], of `count` elements.

    Step i + 1 says that round i's input can be read, and that round i - 1's has been. A slot holds one
    span for each rank.
    """
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    call, gate = begin(peers, launch_token), Gate(producers, band, group_m, tiles_n, whole_tiles)
    count, run, span = (
        known_multiple(count, VECTOR),
        known_multiple(run, VECTOR),
        known_multiple(span, VECTOR),
    )
    others, present = other_ranks(call, RANKS)
    mine = x + call.me * run
    agreed, shared_input, _ = handshake(call, x_offset, -1)
    for round in range(tl.where(agreed, count_rounds(call, count, span), 0)):
        start, length = span_of(call, round, count, span)
        slot = slot_of(call, workspace, round, RANKS * span)
        whole = span_in_whole(start, run, span, RANKS)
        multiplied(call, gate, tl.minimum(start + length, count), run, RANKS)
        if not shared_input:
            timed = span_begin(peers)
            lengths = tl.where(present, length, 0)
            copy_rows(slot + others * span, x + others * run, lengths, length, VECTOR, BLOCK, src_whole=whole)
            span_end(timed, peers, "comm", "send", round)
        if (producers != 0) | (not shared_input):
            post(call, round + 1)
            heard(call, round + 1)
        timed = span_begin(peers)
        source = mine if shared_input else slot + call.me * span
        sources = contributions(call, mine, source, RANKS)
        for first in range(0, length, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            own_at = in_whole(whole, at, VECTOR)
            source_at = tl.where(shared_input, own_at, at)
            total = reduce_ranks(call, sources, own_at, source_at, at < length, OP, RANKS)
            tl.store(out + start + at, total, mask=at < length)
        span_end(timed, peers, "comm", "reduce", round)
    wait_for_primary()
    finish(call, out, count)
