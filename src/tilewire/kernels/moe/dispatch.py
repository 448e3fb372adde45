"""Dispatch. A token crosses the link once for each rank that needs it, which writes a row for each slot."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, chunk_of, copy, count_rounds, padded, slot_of, vectorised
from tilewire.kernels.low_latency import receive, row_of, send
from tilewire.kernels.moe.strips import along_rows, count_strips, locate, places_of
from tilewire.kernels.protocol import (
    LAST_STEP,
    NOT_SYMMETRIC,
    begin,
    end_relaxed_handshake,
    finish,
    handshake,
    kernel,
    on_its_own,
    poison,
    retire,
    signal_peers,
    signal_progress,
    start_relaxed_handshake,
    wait_peers,
)
from tilewire.language import remote, span_begin, span_end
from tilewire.language.blocks import known_multiple
from tilewire.language.target import backend, launch_dependents

_NO_ROW = tl.constexpr(2**31 - 1)


class Zeros(NamedTuple):
    """The rows to zero: the padding of the first `padded` experts, and from the last one's end to `until`."""

    experts: tl.int32
    padded: tl.int32
    until: tl.int32


@triton.jit
def _zero_rows(call, rows, first, stop, strips, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    hidden = tl.cast(known_multiple(strips.hidden, VECTOR), tl.int64)
    end = tl.minimum(stop, strips.rows) * hidden
    for start in range(first * hidden + call.program * BLOCK, end, call.programs * BLOCK):
        at = tl.multiple_of(start, VECTOR) + tl.arange(0, BLOCK)
        tl.store(rows + at, 0, mask=at < end)


@triton.jit
def _zero(call, rows, offsets, counts, zeros, strips, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    for expert in range(zeros.padded):
        start = tl.load(offsets + expert - 1, mask=expert > 0, other=0) + tl.load(counts + expert)
        _zero_rows(call, rows, start, tl.load(offsets + expert), strips, VECTOR, BLOCK)
    _zero_rows(call, rows, tl.load(offsets + zeros.experts - 1), zeros.until, strips, VECTOR, BLOCK)
    tl.debug_barrier()  # a release covers other warps' stores only after a barrier


@triton.jit
def _targets(places, strips, sources, token, mask, TOP_K: tl.constexpr):
    """The row of each slot of that token of each source, and whether any has one."""
    columns, wanted = (), sources < 0
    for slot in tl.static_range(TOP_K):
        place = places_of(places, strips, sources, token, slot, mask, TOP_K)
        columns += (place[:, None],)
        wanted |= place >= 0
    return columns, wanted[:, None]


@triton.jit
def _spread(rows, src, targets, wanted, hidden, width, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    """`src` points to several rows. Each load takes one vector for each thread, so a warp serves one row."""
    DEPTH: tl.constexpr = 1 if backend() == "cpu" else LOADS_IN_FLIGHT
    columns, values = tl.arange(0, BLOCK // DEPTH)[None, :], ()
    for i in tl.static_range(DEPTH):
        at = i * (BLOCK // DEPTH) + columns
        values += (tl.load(along_rows(src, at, VECTOR), mask=wanted & (at < width)),)
    for slot in tl.static_range(len(targets)):
        for i in tl.static_range(DEPTH):
            at = i * (BLOCK // DEPTH) + columns
            tl.store(rows + targets[slot] * hidden + at, values[i], mask=(targets[slot] >= 0) & (at < width))


@kernel
def tilewire_moe_dispatch(
    x,
    rows,
    places,
    offsets,
    counts,
    zeros,
    strips,
    workspace,
    message,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Step i + 1 says that round i's tokens can be read, and that round i - 1's have been."""
    call, message = begin(peers, launch_token), vectorised(message, 1)
    sources, pitch = tl.arange(0, padded(RANKS)), known_multiple(strips.width, VECTOR)
    _zero(call, rows, offsets, counts, zeros, strips, VECTOR, BLOCK)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        first, count = chunk_of(call, message, round)
        staged = slot_of(call, workspace, round, message.chunk * pitch)
        timed = span_begin(peers)
        for i in range(count):
            token, column, width, hidden = locate(strips, first + i, VECTOR)
            copy(
                staged + i * pitch,
                x + token * hidden + column,
                tl.where(token < strips.tokens, width, 0),
                BLOCK,
            )
        span_end(timed, peers, "comm", "send", round)
        signal_peers(call, round + 1)
        wait_peers(call, round + 1)
        timed, theirs = span_begin(peers), remote(staged, tl.minimum(sources, RANKS - 1), peers)
        for i in range(count):
            token, column, width, hidden = locate(strips, first + i, VECTOR)
            present = (sources < RANKS) & ((sources != call.me) | (token < strips.tokens))
            targets, wanted = _targets(places, strips, sources, token, present, TOP_K)
            src = tl.where(sources == call.me, x + token * hidden + column, theirs + i * pitch)
            _spread(rows + column, src, targets, wanted, hidden, width, VECTOR, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, rows, tl.cast(strips.rows, tl.int64) * strips.hidden)


@triton.jit
def _spread_token(rows, places, strips, src, source, token, TOP_K, VECTOR, BLOCK):
    hidden, only = tl.cast(known_multiple(strips.hidden, VECTOR), tl.int64), tl.zeros((1,), tl.int32)
    targets, wanted = _targets(places, strips, source + only, token, only == 0, TOP_K)
    for column in range(0, known_multiple(strips.hidden, VECTOR), BLOCK):
        _spread(rows + column, src + column + only, targets, wanted, hidden, hidden - column, VECTOR, BLOCK)


@kernel
def tilewire_local_dispatch(
    x,
    rows,
    places,
    offsets,
    counts,
    zeros,
    strips,
    peers,
    launch_token: tl.int64,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    call, hidden = on_its_own(peers), tl.cast(known_multiple(strips.hidden, VECTOR), tl.int64)
    for token in range(call.program, strips.tokens, call.programs):
        _spread_token(rows, places, strips, x + token * hidden, 0, token, TOP_K, VECTOR, BLOCK)
    _zero(call, rows, offsets, counts, zeros, strips, VECTOR, BLOCK)


@triton.jit
def _first_rows(call, places, strips, RANKS: tl.constexpr, TOP_K: tl.constexpr, TOKENS: tl.constexpr):
    """The first row that needs each of this program's tokens of each rank."""
    index = tl.arange(0, TOKENS)
    source, token = index % RANKS, index // RANKS * call.programs + call.program
    present = token < tl.where(source == call.me, tl.minimum(strips.tokens, strips.capacity), strips.capacity)
    first = tl.full((TOKENS,), _NO_ROW, tl.int32)
    for slot in range(TOP_K):
        place = places_of(places, strips, source, token, slot, present, TOP_K)
        first = tl.where(place >= 0, tl.minimum(first, place), first)
    return first


@kernel
def tilewire_moe_dispatch_in_order(
    x,
    rows,
    places,
    offsets,
    counts,
    zeros,
    strips,
    workspace,
    tile_rows: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """For the GEMM beside it: tokens are fetched in the order of the first rows that need them.

    Programs take tokens in turn, up to `TOKENS` of all ranks' each, and the workspace holds a rank's whole
    batch. Step 1 says that a program's tokens can be read. Its progress counts the tiles it is done with.
    """
    launch_dependents()
    call, hidden = begin(peers, launch_token), tl.cast(known_multiple(strips.hidden, VECTOR), tl.int64)
    _zero(call, rows, offsets, counts, zeros, strips, VECTOR, BLOCK)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    if agreed:
        timed = span_begin(peers)
        for token in range(call.program, tl.minimum(strips.tokens, strips.capacity), call.programs):
            copy(workspace + token * hidden, x + token * hidden, known_multiple(strips.hidden, VECTOR), BLOCK)
        span_end(timed, peers, "comm", "send")
        signal_peers(call, 1)
        needed, tiles = _first_rows(call, places, strips, RANKS, TOP_K, TOKENS), 0
        wait_peers(call, 1)
        timed = span_begin(peers)
        for _token in range(tl.sum((needed != _NO_ROW).to(tl.int32))):
            row, index = tl.min(needed, 0, return_indices=True)
            if row // tile_rows > tiles:
                tiles = row // tile_rows
                signal_progress(call, tiles)
            source, token = index % RANKS, index // RANKS * call.programs + call.program
            src = tl.where(source == call.me, x, remote(workspace, source, peers)) + token * hidden
            _spread_token(rows, places, strips, src, source, token, TOP_K, VECTOR, BLOCK)
            needed = tl.where(needed == row, _NO_ROW, needed)
        span_end(timed, peers, "comm", "receive")
        signal_progress(call, LAST_STEP)
    finish(call, rows, tl.cast(strips.rows, tl.int64) * strips.hidden)


@kernel
def tilewire_moe_dispatch_low_latency(
    x,
    rows,
    places,
    offsets,
    counts,
    zeros,
    strips,
    owners,
    buffers,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPACITY: tl.constexpr,
):
    """Each word of `x` travels as a packet to the ranks that need it, this one too."""
    sources, columns = tl.arange(0, padded(RANKS)), tl.arange(0, BLOCK)[None, :]
    ranks = sources[:, None]
    theirs = remote(buffers, tl.minimum(ranks, RANKS - 1), peers)
    call = begin(peers, launch_token)
    start_relaxed_handshake(call)
    timed = span_begin(peers)
    for strip in range(call.program, count_strips(strips), call.programs):
        token, column, width, hidden = locate(strips, strip, 1)
        at, present = token * hidden + column + columns, (token < strips.tokens) & (columns < width)
        bits, needs = tl.load(x + at, mask=present).to(tl.uint32, bitcast=True), ranks < 0
        for slot in tl.static_range(TOP_K):
            needs |= ranks == tl.load(owners + token * TOP_K + slot, mask=token < strips.tokens, other=-1)
        send(call, row_of(call, theirs, call.me, CAPACITY) + at, bits, needs & present & (ranks < RANKS))
    span_end(timed, peers, "comm", "send")
    _zero(call, rows, offsets, counts, zeros, strips, 1, 1024)
    ok = end_relaxed_handshake(call)
    timed = span_begin(peers)
    for strip in range(call.program, count_strips(strips), call.programs):
        token, column, width, hidden = locate(strips, strip, 1)
        targets, wanted = _targets(places, strips, sources, token, sources < RANKS, TOP_K)
        inbox = row_of(call, buffers, ranks, CAPACITY) + token * hidden + column + columns
        arrived, bits = receive(call, inbox, wanted & (columns < width) & ok)
        ok &= arrived
        for slot in tl.static_range(TOP_K):
            mask = (targets[slot] >= 0) & (columns < width)
            tl.store(rows + targets[slot] * hidden + column + columns, bits.to(tl.int32, bitcast=True), mask)
    span_end(timed, peers, "comm", "receive")
    if not ok:
        poison(rows, tl.cast(strips.rows, tl.int64) * strips.hidden)
    retire(call)
