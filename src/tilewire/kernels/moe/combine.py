"""Combine. Each row goes to its slot on its token's rank, which adds the slots up in fp32 and in order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, padded, slot_of
from tilewire.kernels.gemm.schedule import wait_tiles
from tilewire.kernels.low_latency import receive, row_of, send
from tilewire.kernels.moe.experts import for_routed_rows
from tilewire.kernels.moe.strips import along_rows, count_strips, locate, places_of
from tilewire.kernels.protocol import (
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
    start_relaxed_handshake,
    wait_peers,
)
from tilewire.language import remote, span_begin, span_end
from tilewire.language.blocks import known_multiple
from tilewire.language.target import backend, wait_for_primary

_CELLS = tl.constexpr(1024)  # Triton 3.6 cannot compile a cumsum over fewer elements than there are threads


class Chunk(NamedTuple):
    """The same strip of several tokens."""

    token: Any
    tokens: Any
    column: Any
    width: Any


class Operands(NamedTuple):
    rows: Any
    weights: Any  # or None
    owners: Any
    places: Any
    out: Any


@triton.jit
def _count_chunks(strips, height):
    return tl.cdiv(strips.capacity, height) * tl.cdiv(strips.hidden, strips.width)


@triton.jit
def _chunk(strips, height, index, VECTOR: tl.constexpr):
    """Chunks run through all tokens before they move right, as the GEMM does. Past the end they are empty."""
    groups, width = tl.cdiv(strips.capacity, height), known_multiple(strips.width, VECTOR)
    token, column = index % groups * height, index // groups * width
    tokens = tl.where(index < _count_chunks(strips, height), tl.minimum(height, strips.capacity - token), 0)
    return Chunk(token, tokens, column, tl.minimum(width, known_multiple(strips.hidden, VECTOR) - column))


@triton.jit
def _list_rows(call, places, listed, strips, chunk, RANKS: tl.constexpr, TOP_K: tl.constexpr):
    """Few of the other ranks' slots are ours. Listing those first keeps the loads full."""
    count = 0
    for first in range(0, chunk.tokens * TOP_K * RANKS, _CELLS):
        cell = first + tl.arange(0, _CELLS)
        slot, source = cell // RANKS, cell % RANKS
        mask = (slot < chunk.tokens * TOP_K) & (source != call.me)
        place = places_of(places, strips, source, chunk.token, slot, mask, TOP_K)
        is_ours = (place >= 0).to(tl.int32)
        entry = cell.to(tl.int64) << 32 | place.to(tl.int64)
        tl.store(listed + count + tl.cumsum(is_ours, 0) - 1, entry, mask=place >= 0)
        count += tl.sum(is_ours)
    tl.debug_barrier()
    return count


@triton.jit
def _send_home(call, rows, listed, count, inbox, strips, chunk, RANKS, VECTOR, ROWS, COLUMNS):
    """Each load takes one vector for each thread, from `ROWS` rows."""
    hidden, pitch = known_multiple(strips.hidden, VECTOR), known_multiple(strips.width, VECTOR)
    DEPTH: tl.constexpr = 1 if backend() == "cpu" else LOADS_IN_FLIGHT
    columns = tl.arange(0, COLUMNS)[None, :]
    for first in range(0, count, DEPTH * ROWS):
        entries, values = (), ()
        for i in tl.static_range(DEPTH):
            turn = first + i * ROWS + tl.arange(0, ROWS)
            entries += (tl.load(listed + turn, mask=turn < count, other=-1),)
        for i in tl.static_range(DEPTH):
            row = rows + entries[i].to(tl.int32).to(tl.int64) * hidden + chunk.column
            values += (
                tl.load(row[:, None] + columns, mask=(entries[i] >= 0)[:, None] & (columns < chunk.width)),
            )
        for i in tl.static_range(DEPTH):
            cell = (entries[i] >> 32).to(tl.int32)
            home = remote(inbox, tl.maximum(cell, 0) % RANKS, call.peers) + cell // RANKS * pitch
            tl.store(home[:, None] + columns, values[i], mask=(cell >= 0)[:, None] & (columns < chunk.width))


@triton.jit
def _add_slots(operands, inbox, me, strips, chunk, TOP_K, VECTOR, ROWS, COLUMNS):
    """The rows of this rank's own experts are read where they lie. With no `inbox` there are no others."""
    rows, weights, owners, places, out = operands
    hidden, pitch = known_multiple(strips.hidden, VECTOR), known_multiple(strips.width, VECTOR)
    columns, tokens = tl.arange(0, COLUMNS)[None, :], tl.minimum(chunk.tokens, strips.tokens - chunk.token)
    for first in range(0, tokens, ROWS):
        within = first + tl.arange(0, ROWS)
        token, total = chunk.token + within, tl.zeros((ROWS, COLUMNS), tl.float32)
        for slot in tl.static_range(TOP_K):
            place = places_of(places, strips, me, token, slot, within < tokens, TOP_K)
            src, is_used = rows + place.to(tl.int64) * hidden + chunk.column, place >= 0
            if inbox is not None:
                src = tl.where(is_used, src, inbox + (within * TOP_K + slot) * pitch)
                is_used = tl.load(owners + token * TOP_K + slot, mask=within < tokens, other=-1) >= 0
            term = tl.load(
                along_rows(src, columns, VECTOR), is_used[:, None] & (columns < chunk.width), 0
            ).to(tl.float32)
            if weights is not None:  # that of a skipped slot may be anything
                term *= tl.load(weights + token * TOP_K + slot, is_used, 0).to(tl.float32)[:, None]
            total += term
        at = token.to(tl.int64)[:, None] * hidden + chunk.column + columns
        tl.store(out + at, total, mask=(within < tokens)[:, None] & (columns < chunk.width))


@kernel
def tilewire_moe_combine(
    rows,
    weights,
    owners,
    places,
    out,
    strips,
    height: tl.int32,
    lists,
    workspace,
    producer,
    end,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes a chunk of `height` tokens a round, and adds it a round later, when it has arrived.

    Step i + 1 says that round i's rows have been sent, and that round i - 1's have been added. `producer` is
    the schedule of a GEMM beside it, which makes the rows up to `*end`, or None.
    """
    call, operands = begin(peers, launch_token), Operands(rows, weights, owners, places, out)
    slot_size = height * TOP_K * known_multiple(strips.width, VECTOR)
    listed = lists + call.program * height * TOP_K * RANKS
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    rounds = tl.cdiv(_count_chunks(strips, height), call.programs)
    for round in range(tl.where(agreed, rounds + 1, 0)):
        chunk = _chunk(strips, height, round * call.programs + call.program, VECTOR)
        if chunk.tokens > 0:
            count = _list_rows(call, places, listed, strips, chunk, RANKS, TOP_K)
            if producer is not None:
                schedule = for_routed_rows(producer, end)
                panel = tl.cast(schedule.m, tl.int64) * schedule.n
                if panel > 0:
                    wait_tiles(
                        call, schedule, tl.cdiv(chunk.column + chunk.width, schedule.n) * panel, panel, 1
                    )
            timed, inbox = span_begin(peers), slot_of(call, workspace, round, slot_size)
            _send_home(call, rows, listed, count, inbox, strips, chunk, RANKS, VECTOR, ROWS, COLUMNS)
            span_end(timed, peers, "comm", "send", round)
        if round > 0:
            wait_peers(call, round)
            timed, inbox = span_begin(peers), slot_of(call, workspace, round - 1, slot_size)
            sent = _chunk(strips, height, (round - 1) * call.programs + call.program, VECTOR)
            _add_slots(operands, inbox, call.me, strips, sent, TOP_K, VECTOR, ROWS, COLUMNS)
            span_end(timed, peers, "comm", "reduce", round - 1)
        if round < rounds:
            signal_peers(call, round + 1)
    finish(call, out, tl.cast(strips.tokens, tl.int64) * strips.hidden)
    if producer is not None:
        wait_for_primary()


@kernel
def tilewire_local_combine(
    rows,
    weights,
    owners,
    places,
    out,
    strips,
    peers,
    launch_token: tl.int64,
    TOP_K: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    call, operands = on_its_own(peers), Operands(rows, weights, owners, places, out)
    for index in range(call.program, _count_chunks(strips, ROWS), call.programs):
        _add_slots(
            operands, None, 0, strips, _chunk(strips, ROWS, index, VECTOR), TOP_K, VECTOR, ROWS, COLUMNS
        )


@triton.jit
def _add_packets(bits, weights, out, SHIFT: tl.constexpr, TOP_K: tl.constexpr):
    """`bits` is [slots, packets]. Adding zeros to a term, to pick it, changes no sum."""
    if out.dtype.element_ty.primitive_bitwidth == 16:
        bits = (bits >> SHIFT).to(tl.uint16)
    terms = bits.to(out.dtype.element_ty, bitcast=True).to(tl.float32) * weights
    total = tl.zeros((bits.shape[1],), tl.float32)
    for slot in tl.static_range(TOP_K):
        total += tl.sum(tl.where(tl.arange(0, bits.shape[0])[:, None] == slot, terms, 0), 0)
    return total


@kernel
def tilewire_moe_combine_low_latency(
    words,
    weights,
    owners,
    places,
    out,
    strips,
    buffers,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPACITY: tl.constexpr,
):
    """Each of the rows' `words` travels as a packet, to this rank too.

    A slot has one sender, so the senders' rows of the buffer serve as one inbox of [tokens, slots, words].
    """
    PER_PACKET: tl.constexpr = 32 // out.dtype.element_ty.primitive_bitwidth
    ranks, slots = tl.arange(0, padded(RANKS))[:, None], tl.arange(0, padded(TOP_K))[:, None]
    columns, theirs = tl.arange(0, BLOCK), remote(buffers, tl.minimum(ranks, RANKS - 1), peers)
    call = begin(peers, launch_token)
    start_relaxed_handshake(call)
    timed = span_begin(peers)
    for strip in range(call.program, count_strips(strips), call.programs):
        token, column, width, hidden = locate(strips, strip, 1)
        at, masks, values = column + columns[None, :], (), ()
        for slot in tl.static_range(TOP_K):
            place = places_of(places, strips, ranks, token, slot, ranks < RANKS, TOP_K)
            masks += ((place >= 0) & (columns[None, :] < width),)
            values += (tl.load(words + place * hidden + at, mask=masks[slot]).to(tl.uint32, bitcast=True),)
        for slot in tl.static_range(TOP_K):
            homes = row_of(call, theirs, 0, CAPACITY) + (token * TOP_K + slot) * hidden
            send(call, homes + at, values[slot], masks[slot])
    span_end(timed, peers, "comm", "send")
    ok = end_relaxed_handshake(call)
    timed = span_begin(peers)
    for strip in range(call.program, count_strips(strips), call.programs):
        token, column, width, hidden = locate(strips, strip, 1)
        cells = token * TOP_K + slots
        is_used = tl.load(owners + cells, mask=(slots < TOP_K) & (token < strips.tokens), other=-1) >= 0
        factors = 1.0 if weights is None else tl.load(weights + cells, mask=is_used, other=0).to(tl.float32)
        inbox = row_of(call, buffers, 0, CAPACITY) + cells * hidden + column + columns[None, :]
        arrived, bits = receive(call, inbox, is_used & (columns[None, :] < width) & ok)
        ok &= arrived
        for part in tl.static_range(PER_PACKET):
            total = _add_packets(tl.where(is_used, bits, 0), factors, out, 16 * part, TOP_K)
            packet = token * hidden + column + columns
            tl.store(
                out + packet * PER_PACKET + part, total, mask=(token < strips.tokens) & (columns < width)
            )
    span_end(timed, peers, "comm", "reduce")
    if not ok:
        poison(out, tl.cast(strips.tokens, tl.int64) * strips.hidden * PER_PACKET)
    retire(call)
