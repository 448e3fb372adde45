"""All-reduce in one shot, in two, and round a ring."""

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    Gate,
    combine,
    conclude,
    contributions,
    copy,
    copy_rows,
    count_rounds,
    known_multiple,
    multiplied,
    other_ranks,
    padded,
    reduce_ranks,
    slot_of,
    span_of,
    widen,
)
from tilewire.kernels.protocol import begin, finish, handshake, heard, heard_from, kernel, post, post_to
from tilewire.language import remote, span_begin, span_end
from tilewire.language.target import wait_for_primary


@triton.jit
def _share_of(owner, length, span, RANKS: tl.constexpr, VECTOR: tl.constexpr):
    """Where in a span the part that `owner` reduces starts, and its length."""
    share = tl.cdiv(span, RANKS * VECTOR) * VECTOR
    return owner * share, tl.maximum(tl.minimum(length - owner * share, share), 0)


@triton.jit
def one_shot(call, x, out, workspace, count, span, gate, shared_input, OP, RANKS, BLOCK):
    """Every rank reads all of every input.

    Step i + 1 says that round i's input can be read, and that round i - 1's has been.
    """
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    for round in range(count_rounds(call, count, span)):
        start, length = span_of(call, round, count, span)
        source = x + start if shared_input else slot_of(call, workspace, round, span)
        multiplied(call, gate, tl.minimum(start + length, count), count, 1)
        if not shared_input:
            timed = span_begin(call.peers)
            copy(source, x + start, length, BLOCK)
            span_end(timed, call.peers, "comm", "send", round)
        if (gate.producers != 0) | (not shared_input):
            post(call, round + 1)
            heard(call, round + 1)
        timed = span_begin(call.peers)
        sources = contributions(call, x + start, source, RANKS)
        for first in range(0, length, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            total = reduce_ranks(call, sources, at, at, at < length, OP, RANKS)
            tl.store(out + start + at, total, mask=at < length)
        span_end(timed, call.peers, "comm", "reduce", round)


@triton.jit
def two_shot(
    call, x, out, workspace, count, span, gate, shared_input, shared_output, OP, RANKS, VECTOR, BLOCK
):
    """Each rank reduces its share of every span, and hands the result to all.

    Step i + 1 says that round i's input can be read, and round i - 1's result. Results go straight into a
    symmetric output; otherwise they wait in the owner's slot, in the place that staging leaves empty.
    """
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    others, present = other_ranks(call, RANKS)
    rounds = count_rounds(call, count, span)
    for round in range(rounds + (not shared_output).to(tl.int32)):
        start, length = span_of(call, round, count, span)
        slot = slot_of(call, workspace, round, span)
        source = x + start if shared_input else slot
        mine, my_length = _share_of(call.me, length, span, RANKS, VECTOR)
        _, longest = _share_of(0, span, span, RANKS, VECTOR)

        ready = multiplied(call, gate, tl.minimum(start + length, count), count, 1)
        if not shared_input:
            timed = span_begin(call.peers)
            theirs, lengths = _share_of(others, length, span, RANKS, VECTOR)
            copy_rows(
                slot + theirs,
                x + start + theirs,
                tl.where(present, lengths, 0),
                tl.minimum(longest, length),
                VECTOR,
                BLOCK,
            )
            span_end(timed, call.peers, "comm", "send", round)
        if (gate.producers != 0) | (not shared_input) | (not shared_output):
            post(call, round + 1)
            ready &= heard(call, round + 1)

        timed = span_begin(call.peers)
        sources = contributions(call, x + start, source, RANKS)
        outs = contributions(call, out + start, out + start, RANKS)
        for first in range(mine, mine + tl.where(ready, my_length, 0), COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            mask = at < mine + my_length
            total = reduce_ranks(call, sources, at, at, mask, OP, RANKS)
            if shared_output:
                for peer in tl.static_range(RANKS):
                    tl.store(outs[peer] + at, total, mask=mask)
            else:
                tl.store(out + start + at, total, mask=mask)
                tl.store(slot + at, total, mask=mask)
        span_end(timed, call.peers, "comm", "reduce", round)

        if (round > 0) & (not shared_output):
            timed = span_begin(call.peers)
            start, length = span_of(call, round - 1, count, span)
            theirs, lengths = _share_of(others, length, span, RANKS, VECTOR)
            results = remote(slot_of(call, workspace, round - 1, span) + theirs, others, call.peers)
            copy_rows(
                out + start + theirs,
                results,
                tl.where(present, lengths, 0),
                tl.minimum(longest, length),
                VECTOR,
                BLOCK,
            )
            span_end(timed, call.peers, "comm", "receive", round - 1)


@kernel
def tilewire_all_reduce(
    x,
    out,
    workspace,
    count: tl.int64,
    span: tl.int32,
    x_offset: tl.int32,
    out_offset: tl.int32,
    producers: tl.int32,
    band: tl.int64,
    group_m: tl.int32,
    tiles_n: tl.int32,
    whole_tiles: tl.int32,
    peers,
    launch_token: tl.int64,
    SHOTS: tl.constexpr,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    call, gate = begin(peers, launch_token), Gate(producers, band, group_m, tiles_n, whole_tiles)
    count, span = known_multiple(count, VECTOR), known_multiple(span, VECTOR)
    agreed, shared_input, shared_output = handshake(call, x_offset, out_offset)
    if agreed:
        if SHOTS == 1:
            one_shot(call, x, out, workspace, count, span, gate, shared_input, OP, RANKS, BLOCK)
        else:
            two_shot(
                call,
                x,
                out,
                workspace,
                count,
                span,
                gate,
                shared_input,
                shared_output,
                OP,
                RANKS,
                VECTOR,
                BLOCK,
            )
    wait_for_primary()
    finish(call, out, count)


@kernel
def tilewire_all_reduce_ring(
    x,
    out,
    workspace,
    count: tl.int64,
    span: tl.int32,
    peers,
    launch_token: tl.int64,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each share goes twice round the ring: gathering every rank's part, and then as the result.

    A rank reads only its left neighbour's slot, and posts each hop to its right neighbour. When it writes a
    share's result over its partial sum, that sum has been read, since the result was made from it.
    """
    HOPS: tl.constexpr = 2 * RANKS - 1
    call = begin(peers, launch_token)
    count, span = known_multiple(count, VECTOR), known_multiple(span, VECTOR)
    left, right = (call.me + RANKS - 1) % RANKS, (call.me + 1) % RANKS
    agreed, _, _ = handshake(call, -1, -1)
    for step in range(tl.where(agreed, count_rounds(call, count, span) * HOPS, 0)):
        round, hop = step // HOPS, step % HOPS
        start, length = span_of(call, round, count, span)
        slot = slot_of(call, workspace, round, span)
        share, share_length = _share_of((call.me + 2 * RANKS - hop) % RANKS, length, span, RANKS, VECTOR)
        heard_from(call, step, left, hop > 0)
        timed = span_begin(peers)
        for first in range(share, share + share_length, BLOCK // 2):
            at = first + tl.arange(0, BLOCK // 2)
            mask = at < share + share_length
            value = tl.load((x + start if hop == 0 else remote(slot, left, peers)) + at, mask=mask)
            if (hop > 0) & (hop < RANKS):
                total = combine(widen(value), widen(tl.load(x + start + at, mask=mask)), OP)
                value = (conclude(total, OP, RANKS) if hop == RANKS - 1 else total).to(value.dtype)
            tl.store(out + start + at, value, mask=mask & (hop >= RANKS - 1))
            tl.store(slot + at, value, mask=mask & (hop < HOPS - 1))
        span_end(timed, peers, "comm", "hop", round)
        post_to(call, step + 1, right, hop < HOPS - 1)
    finish(call, out, count)
