"""All-reduce in one shot, in two, and round a ring.

`producer` is the schedule of a GEMM that is still writing `x`, or None.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    chunk_of,
    copy,
    copy_rows,
    count_rounds,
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
    signal_peer,
    signal_peers,
    wait_peer,
    wait_peers,
)
from tilewire.kernels.reduction import combine, conclude, contributions, reduce_ranks, widen
from tilewire.language import remote, span_begin, span_end
from tilewire.language.target import wait_for_primary


class Buffers(NamedTuple):
    x: Any
    out: Any
    workspace: Any
    symmetric_input: Any
    symmetric_output: Any


@triton.jit
def _share_of(owner, length, message, RANKS: tl.constexpr, VECTOR: tl.constexpr):
    """Where in a chunk the part that `owner` reduces starts, and its length."""
    share = tl.cdiv(message.chunk, RANKS * VECTOR) * VECTOR
    return owner * share, tl.maximum(tl.minimum(length - owner * share, share), 0)


@triton.jit
def one_shot(call, buffers, message, producer, OP, RANKS, VECTOR, BLOCK):
    """Every rank reads all of every input.

    Step i + 1 says that round i's input can be read, and that round i - 1's has been.
    """
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    x, out, workspace, symmetric_input, _ = buffers
    for round in range(count_rounds(call, message)):
        start, length = chunk_of(call, message, round)
        source = x + start if symmetric_input else slot_of(call, workspace, round, message.chunk)
        wait_tiles(call, producer, tl.minimum(start + length, message.count), message.count, 1)
        if not symmetric_input:
            timed = span_begin(call.peers)
            copy(source, x + start, length, BLOCK)
            span_end(timed, call.peers, "comm", "send", round)
        if (not symmetric_input) | (producer is not None):
            signal_peers(call, round + 1)
            wait_peers(call, round + 1)
        timed = span_begin(call.peers)
        sources = contributions(call, x + start, source, RANKS)
        for first in range(0, length, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            total = reduce_ranks(call, sources, at, at, at < length, OP, RANKS)
            tl.store(out + start + at, total, mask=at < length)
        span_end(timed, call.peers, "comm", "reduce", round)


@triton.jit
def _copy_others_shares(call, dst, src, length, message, RANKS, VECTOR, BLOCK):
    others, present = other_ranks(call, RANKS)
    theirs, lengths = _share_of(others, length, message, RANKS, VECTOR)
    _, longest = _share_of(0, length, message, RANKS, VECTOR)
    copy_rows(dst + theirs, src + theirs, tl.where(present, lengths, 0), longest, VECTOR, BLOCK)


@triton.jit
def two_shot(call, buffers, message, producer, OP, RANKS, VECTOR, BLOCK):
    """Each rank reduces its share of every chunk, and hands the result to all.

    Step i + 1 says that round i's input can be read, and round i - 1's result. Results go straight into a
    symmetric output; otherwise they wait in the owner's slot, in the place that staging leaves empty.
    """
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    x, out, workspace, symmetric_input, symmetric_output = buffers
    for round in range(count_rounds(call, message) + (not symmetric_output).to(tl.int32)):
        start, length = chunk_of(call, message, round)
        slot = slot_of(call, workspace, round, message.chunk)
        ok = wait_tiles(call, producer, tl.minimum(start + length, message.count), message.count, 1)
        if not symmetric_input:
            timed = span_begin(call.peers)
            _copy_others_shares(call, slot, x + start, length, message, RANKS, VECTOR, BLOCK)
            span_end(timed, call.peers, "comm", "send", round)
        if (not symmetric_input) | (not symmetric_output) | (producer is not None):
            signal_peers(call, round + 1)
            ok &= wait_peers(call, round + 1)

        timed = span_begin(call.peers)
        mine, my_length = _share_of(call.me, length, message, RANKS, VECTOR)
        sources = contributions(call, x + start, x + start if symmetric_input else slot, RANKS)
        outs = contributions(call, out + start, out + start, RANKS)
        for first in range(mine, mine + tl.where(ok, my_length, 0), COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            mask = at < mine + my_length
            total = reduce_ranks(call, sources, at, at, mask, OP, RANKS)
            if symmetric_output:
                for peer in tl.static_range(RANKS):
                    tl.store(outs[peer] + at, total, mask=mask)
            else:
                tl.store(out + start + at, total, mask=mask)
                tl.store(slot + at, total, mask=mask)
        span_end(timed, call.peers, "comm", "reduce", round)

        if (round > 0) & (not symmetric_output):
            timed = span_begin(call.peers)
            start, length = chunk_of(call, message, round - 1)
            others, _ = other_ranks(call, RANKS)
            results = remote(slot_of(call, workspace, round - 1, message.chunk), others, call.peers)
            _copy_others_shares(call, out + start, results, length, message, RANKS, VECTOR, BLOCK)
            span_end(timed, call.peers, "comm", "receive", round - 1)


@kernel
def tilewire_all_reduce(
    x,
    out,
    workspace,
    message,
    producer,
    x_offset: tl.int32,
    out_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    SHOTS: tl.constexpr,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    agreed, symmetric_input, symmetric_output = handshake(call, x_offset, out_offset)
    buffers = Buffers(x, out, workspace, symmetric_input, symmetric_output)
    if agreed:
        if SHOTS == 1:
            one_shot(call, buffers, message, producer, OP, RANKS, VECTOR, BLOCK)
        else:
            two_shot(call, buffers, message, producer, OP, RANKS, VECTOR, BLOCK)
    wait_for_primary()
    finish(call, out, message.count)


@kernel
def tilewire_all_reduce_ring(
    x,
    out,
    workspace,
    message,
    peers,
    launch_token: tl.int64,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each share goes twice round the ring: gathering every rank's part, and then as the result.

    A rank reads only its left neighbour's slot, and signals each hop to its right neighbour. When it writes a
    share's result over its partial sum, that sum has been read, since the result was made from it.
    """
    HOPS: tl.constexpr = 2 * RANKS - 1
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    left, right = (call.me + RANKS - 1) % RANKS, (call.me + 1) % RANKS
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for step in range(tl.where(agreed, count_rounds(call, message) * HOPS, 0)):
        round, hop = step // HOPS, step % HOPS
        start, length = chunk_of(call, message, round)
        slot = slot_of(call, workspace, round, message.chunk)
        share, share_length = _share_of((call.me + 2 * RANKS - hop) % RANKS, length, message, RANKS, VECTOR)
        wait_peer(call, step, left, hop > 0)
        timed = span_begin(peers)
        for first in range(share, share + share_length, BLOCK // 2):
            at = first + tl.arange(0, BLOCK // 2)
            mask = at < share + share_length
            value = tl.load((x + start if hop == 0 else remote(slot, left, peers)) + at, mask=mask)
            if (hop > 0) & (hop < RANKS):
                own = tl.load(x + start + at, mask=mask)
                total = combine(widen(value, OP, RANKS), widen(own, OP, RANKS), OP)
                value = (conclude(total, OP, RANKS) if hop == RANKS - 1 else total).to(value.dtype)
            tl.store(out + start + at, value, mask=mask & (hop >= RANKS - 1))
            tl.store(slot + at, value, mask=mask & (hop < HOPS - 1))
        span_end(timed, peers, "comm", "hop", round)
        signal_peer(call, step + 1, right, hop < HOPS - 1)
    finish(call, out, message.count)
