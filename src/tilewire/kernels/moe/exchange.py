"""Dispatch and combine. Both walk through strips, which are some columns of one token, on all ranks at once.

So a round holds the same number of strips however skewed the routing is, and the workspace never grows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    LOADS_IN_FLIGHT,
    chunk_of,
    copy,
    count_rounds,
    known_multiple,
    padded,
    slot_of,
    vectorised,
)
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    finish,
    handshake,
    kernel,
    signal_peers,
    wait_peers,
)
from tilewire.language import remote, span_begin, span_end
from tilewire.language.target import backend

ROWS_IN_FLIGHT = tl.constexpr(8)  # that a program of `combine` sends at once


class Strips(NamedTuple):
    tokens: tl.int32  # this rank's own
    capacity: tl.int32  # the most that any rank has
    rows: tl.int32  # of this rank's experts
    hidden: tl.int32
    width: tl.int32


@triton.jit
def _locate(strips, strip, VECTOR: tl.constexpr):
    """A strip's token, its first column and its width; and the length of a whole row."""
    hidden, width = known_multiple(strips.hidden, VECTOR), known_multiple(strips.width, VECTOR)
    token, column = strip // tl.cdiv(hidden, width), (strip % tl.cdiv(hidden, width)).to(tl.int32) * width
    return token, column, tl.minimum(width, hidden - column), tl.cast(hidden, tl.int64)


@triton.jit
def _places_of(places, strips, source, token, slot, mask, TOP_K: tl.constexpr):
    """They are checked, so that not even those of a routing that failed lead to a stray access."""
    place = tl.load(places + (source * strips.capacity + token) * TOP_K + slot, mask=mask, other=-1)
    return tl.where(place < strips.rows, place, -1)


@triton.jit
def _zero_rows(call, rows, first, stop, strips, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    hidden = tl.cast(known_multiple(strips.hidden, VECTOR), tl.int64)
    end = tl.minimum(stop, strips.rows) * hidden
    for start in range(first * hidden + call.program * BLOCK, end, call.programs * BLOCK):
        at = tl.multiple_of(start, VECTOR) + tl.arange(0, BLOCK)
        tl.store(rows + at, 0, mask=at < end)


@triton.jit
def _fetch(rows, places, staged, strips, strip, RANKS, TOP_K, VECTOR, BLOCK):
    """A strip of every rank's. Each load takes one vector for each thread, so a warp serves one rank."""
    DEPTH: tl.constexpr = 1 if backend() == "cpu" else LOADS_IN_FLIGHT
    token, column, width, hidden = _locate(strips, strip, VECTOR)
    sources, columns = tl.arange(0, padded(RANKS))[:, None], tl.arange(0, BLOCK // DEPTH)[None, :]
    targets, wanted, values = (), sources < 0, ()
    for slot in tl.static_range(TOP_K):
        targets += (_places_of(places, strips, sources, token, slot, sources < RANKS, TOP_K),)
        wanted |= targets[slot] >= 0
    for i in tl.static_range(DEPTH):
        at = i * (BLOCK // DEPTH) + columns
        values += (tl.load(staged + at, mask=wanted & (at < width)),)
    for slot in tl.static_range(TOP_K):
        for i in tl.static_range(DEPTH):
            at = i * (BLOCK // DEPTH) + columns
            tl.store(
                rows + targets[slot] * hidden + column + at,
                values[i],
                mask=(targets[slot] >= 0) & (at < width),
            )


@kernel
def tilewire_moe_dispatch(
    x,
    rows,
    places,
    offsets,
    counts,
    workspace,
    message,
    strips,
    gaps: tl.int32,
    experts: tl.int32,
    zero_until: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each rank reads a token once if any of its experts needs it, and writes a row for each of them.

    It zeroes the padding after the first `gaps` experts, and from the last expert's end to `zero_until`.
    Step i + 1 says that round i's tokens can be read, and that round i - 1's have been.
    """
    call, message = begin(peers, launch_token), vectorised(message, 1)
    sources, pitch = tl.arange(0, padded(RANKS))[:, None], known_multiple(strips.width, VECTOR)
    for expert in range(gaps):
        start = tl.load(offsets + expert - 1, mask=expert > 0, other=0) + tl.load(counts + expert)
        _zero_rows(call, rows, start, tl.load(offsets + expert), strips, VECTOR, BLOCK)
    _zero_rows(call, rows, tl.load(offsets + experts - 1), zero_until, strips, VECTOR, BLOCK)
    tl.debug_barrier()  # a release covers other warps' stores only after a barrier
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        first, count = chunk_of(call, message, round)
        staged = slot_of(call, workspace, round, message.chunk * pitch)
        timed = span_begin(peers)
        for i in range(count):
            token, column, width, hidden = _locate(strips, first + i, VECTOR)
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
            _fetch(rows, places, theirs + i * pitch, strips, first + i, RANKS, TOP_K, VECTOR, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, rows, tl.cast(strips.rows, tl.int64) * strips.hidden)


@triton.jit
def _send_home(call, rows, places, inbox, strips, strip, RANKS, TOP_K, VECTOR, BLOCK):
    """Few of a strip's RANKS * TOP_K slots are ours. Packing those together keeps the loads full."""
    token, column, width, hidden = _locate(strips, strip, VECTOR)
    cells, columns = tl.arange(0, padded(RANKS * TOP_K))[None, :], tl.arange(0, BLOCK)[None, :]
    place = _places_of(places, strips, cells // TOP_K, token, cells % TOP_K, cells < RANKS * TOP_K, TOP_K)
    # Triton 3.6 cannot compile a cumsum over fewer elements than there are threads.
    order = tl.sum(((place >= 0) & (cells <= cells.T)).to(tl.int32), 1)
    order = tl.where(place >= 0, order[None, :], 0)
    count = tl.max(order)
    for first in range(0, count, ROWS_IN_FLIGHT):
        turn = first + 1 + tl.arange(0, ROWS_IN_FLIGHT)[:, None]
        cell = tl.sum(tl.where(order == turn, cells, 0), 1, keep_dims=True)
        row = tl.sum(tl.where(order == turn, place, 0), 1, keep_dims=True)
        mask = (turn <= count) & (columns < width)
        home = remote(inbox, cell // TOP_K, call.peers) + cell % TOP_K * known_multiple(strips.width, VECTOR)
        tl.store(home + columns, tl.load(rows + row * hidden + column + columns, mask=mask), mask=mask)


@triton.jit
def _add_slots(out, weights, used, inbox, strips, strip, TOP_K, VECTOR, BLOCK):
    token, column, width, hidden = _locate(strips, strip, VECTOR)
    if token < strips.tokens:
        columns, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for slot in tl.static_range(TOP_K):
            is_used = tl.load(used + token * TOP_K + slot) != 0
            at = slot * known_multiple(strips.width, VECTOR) + columns
            term = tl.load(inbox + at, mask=is_used & (columns < width), other=0).to(tl.float32)
            if weights is not None:  # that of a skipped slot may be anything
                term *= tl.load(weights + token * TOP_K + slot, mask=is_used, other=0).to(tl.float32)
            total += term
        tl.store(out + token * hidden + column + columns, total, mask=columns < width)


@kernel
def tilewire_moe_combine(
    rows,
    weights,
    used,
    out,
    places,
    workspace,
    message,
    strips,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each row goes to its slot on its token's rank, which adds the slots up in order.

    Step i + 1 says that round i's rows have been sent, and that round i - 1's have been added.
    """
    call, message = begin(peers, launch_token), vectorised(message, 1)
    pitch = TOP_K * known_multiple(strips.width, VECTOR)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        first, count = chunk_of(call, message, round)
        inbox = slot_of(call, workspace, round, message.chunk * pitch)
        timed = span_begin(peers)
        for i in range(count):
            _send_home(call, rows, places, inbox + i * pitch, strips, first + i, RANKS, TOP_K, VECTOR, BLOCK)
        span_end(timed, peers, "comm", "send", round)
        signal_peers(call, round + 1)
        wait_peers(call, round + 1)
        timed = span_begin(peers)
        for i in range(count):
            _add_slots(out, weights, used, inbox + i * pitch, strips, first + i, TOP_K, VECTOR, BLOCK)
        span_end(timed, peers, "comm", "reduce", round)
    finish(call, out, tl.cast(strips.tokens, tl.int64) * strips.hidden)
