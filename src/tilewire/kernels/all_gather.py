"""The collectives that only move data. In each, a rank reads what it needs from its peers' heaps.

Step i + 1 says that round i's input can be read, and that round i - 1's has been.
"""

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    Gate,
    copy,
    copy_rows,
    count_rounds,
    in_whole,
    known_multiple,
    multiplied,
    other_ranks,
    slot_of,
    span_in_whole,
    span_of,
)
from tilewire.kernels.protocol import begin, finish, handshake, heard, heard_from, kernel, post, report
from tilewire.language import remote, span_begin, span_end
from tilewire.language.faults import healthy
from tilewire.language.target import launch_dependents, wait_for_primary


@triton.jit
def _place(out, whole, source, length, spare, keep_spare, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    """Copy a span of one shard to its place in the whole, and if asked to `spare` as well."""
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        values = tl.load(source + at, mask=at < length)
        tl.store(out + in_whole(whole, at, VECTOR), values, mask=at < length)
        if keep_spare:
            tl.store(spare + at, values, mask=at < length)


@triton.jit
def all_gather(call, x, out, workspace, count, run, span, x_offset, gate, RANKS, VECTOR, BLOCK):
    """`x` is [rows, run], of `count` elements, and `out` is [rows, RANKS, run]."""
    count, run, span = (
        known_multiple(count, VECTOR),
        known_multiple(run, VECTOR),
        known_multiple(span, VECTOR),
    )
    others, present = other_ranks(call, RANKS)
    agreed, shared_input, _ = handshake(call, x_offset, -1)
    for round in range(tl.where(agreed, count_rounds(call, count, span), 0)):
        start, length = span_of(call, round, count, span)
        source = x + start if shared_input else slot_of(call, workspace, round, span)
        multiplied(call, gate, tl.minimum(start + length, count), count, 1)
        timed = span_begin(call.peers)
        whole = span_in_whole(start, run, span, RANKS)
        _place(out + call.me * run, whole, x + start, length, source, not shared_input, VECTOR, BLOCK // 2)
        span_end(timed, call.peers, "comm", "send", round)
        if (gate.producers != 0) | (not shared_input):
            post(call, round + 1)
            heard(call, round + 1)
        timed = span_begin(call.peers)
        sources, lengths = remote(source, others, call.peers), tl.where(present, length, 0)
        copy_rows(out + others * run, sources, lengths, length, VECTOR, BLOCK, dst_whole=whole)
        span_end(timed, call.peers, "comm", "receive", round)
    wait_for_primary()
    finish(call, out, count * RANKS)


@kernel
def tilewire_all_gather(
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
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    gate = Gate(producers, band, group_m, tiles_n, whole_tiles)
    all_gather(
        begin(peers, launch_token), x, out, workspace, count, run, span, x_offset, gate, RANKS, VECTOR, BLOCK
    )


@kernel
def tilewire_all_gather_in_turn(
    x,
    out,
    staging,
    count: tl.int64,
    run: tl.int64,
    span: tl.int32,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """An all-gather that feeds a GEMM: our own shard first, then the next rank's, and so on.

    `staging` holds a whole shard. Step 1 says that this program's spans of it can be read.
    """
    launch_dependents()
    call = begin(peers, launch_token)
    count, run, span = (
        known_multiple(count, VECTOR),
        known_multiple(run, VECTOR),
        known_multiple(span, VECTOR),
    )
    rounds = count_rounds(call, count, span)
    agreed, shared_input, _ = handshake(call, x_offset, -1)
    shared = x if shared_input else staging
    for turn in range(tl.where(agreed, RANKS, 0)):
        shard = (call.me + turn) % RANKS
        source = x if turn == 0 else remote(shared, shard, peers)
        heard_from(call, 1, shard, (turn > 0) & (not shared_input))
        for round in range(rounds):
            timed = span_begin(peers)
            start, length = span_of(call, round, count, span)
            stage = (turn == 0) & (not shared_input)
            whole = span_in_whole(start, run, span, RANKS)
            _place(out + shard * run, whole, source + start, length, staging + start, stage, VECTOR, BLOCK)
            span_end(timed, peers, "comm", "receive", turn * rounds + round)
            report(call, turn * rounds + round + 1, healthy(peers))
        if turn == 0:
            post(call, 1)
    finish(call, out, count * RANKS)


@kernel
def tilewire_all_to_all(
    x,
    out,
    workspace,
    count: tl.int64,
    span: tl.int32,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`x` and `out` are [RANKS, count]. A slot holds one span for each rank."""
    call = begin(peers, launch_token)
    count, span = known_multiple(count, VECTOR), known_multiple(span, VECTOR)
    others, present = other_ranks(call, RANKS)
    agreed, shared_input, _ = handshake(call, x_offset, -1)
    for round in range(tl.where(agreed, count_rounds(call, count, span), 0)):
        start, length = span_of(call, round, count, span)
        slot, lengths = slot_of(call, workspace, round, RANKS * span), tl.where(present, length, 0)
        mine = call.me * count + start
        if not shared_input:
            timed = span_begin(peers)
            copy_rows(slot + others * span, x + others * count + start, lengths, length, VECTOR, BLOCK)
            span_end(timed, peers, "comm", "send", round)
            post(call, round + 1)
            heard(call, round + 1)
        timed = span_begin(peers)
        source = x + mine if shared_input else slot + call.me * span
        copy_rows(out + others * count + start, remote(source, others, peers), lengths, length, VECTOR, BLOCK)
        copy(out + mine, x + mine, length, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, count * RANKS)


@kernel
def tilewire_broadcast(
    x,
    out,
    workspace,
    count: tl.int64,
    span: tl.int32,
    x_offset: tl.int32,
    root: tl.int32,
    peers,
    launch_token: tl.int64,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    call = begin(peers, launch_token)
    count, span = known_multiple(count, VECTOR), known_multiple(span, VECTOR)
    agreed, shared_input, _ = handshake(call, x_offset, -1)
    for round in range(tl.where(agreed, count_rounds(call, count, span), 0)):
        start, length = span_of(call, round, count, span)
        source = x + start if shared_input else slot_of(call, workspace, round, span)
        if not shared_input:
            timed = span_begin(peers)
            copy(source, x + start, tl.where(call.me == root, length, 0), BLOCK)
            span_end(timed, peers, "comm", "send", round)
            post(call, round + 1)
            heard(call, round + 1)
        timed = span_begin(peers)
        if call.me != root:
            copy(out + start, remote(source, root, peers), length, BLOCK)
        elif out.to(tl.int64) != x.to(tl.int64):  # peers may be reading x
            copy(out + start, x + start, length, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, count)
