"""Merging the ranks' partial attention. A row is one query's output for one head, and has one LSE."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import SLOTS, padded
from tilewire.kernels.low_latency import receive, row_of, send
from tilewire.kernels.protocol import (
    LAST_STEP,
    NOT_SYMMETRIC,
    begin,
    end_relaxed_handshake,
    handshake,
    kernel,
    poison,
    retire,
    signal_peers,
    start_relaxed_handshake,
    wait_last_step,
    wait_peers,
)
from tilewire.kernels.reduction import contributions
from tilewire.kernels.softmax import INF, blend, weigh
from tilewire.language import remote, span_begin, span_end
from tilewire.language.blocks import known_multiple


class Rows(NamedTuple):
    """Each rank merges a `share` of the input's `count` rows, which are [outer, owners, inner]."""

    count: tl.int32
    share: tl.int32
    inner: tl.int32
    width: tl.int32  # elements in a row


class Sinks(NamedTuple):
    """Row r of the result has the sink at `first + r // period % count * stride`."""

    first: tl.int32
    period: tl.int32
    count: tl.int32
    stride: tl.int32


@triton.jit
def _input_row(rows, row, owner, OWNERS: tl.constexpr):
    """Where `row` of `owner`'s share lies in the input."""
    if OWNERS > 1:
        row += (row // rows.inner * (OWNERS - 1) + owner) * rows.inner
    return row


@triton.jit
def _sink_of(sink, sinks, row):
    """No sink is one whose logit is -inf."""
    if sink is None:
        logit = tl.full(row.shape, -INF, tl.float32)
    else:
        logit = tl.load(sink + sinks.first + row // sinks.period % sinks.count * sinks.stride)
    return logit.to(tl.float32)


@triton.jit
def _elements(row, present, width, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    return row.to(tl.int64)[:, None] * width + columns, present[:, None] & (columns < width)


@triton.jit
def _load_rows(o, lse, row, present, width, COLUMNS: tl.constexpr):
    at, mask = _elements(row, present, width, COLUMNS)
    values = tl.load(o + at, mask=mask, other=0.0)
    return values, 0.0 if lse is None else tl.load(lse + row, mask=present, other=0.0)


@triton.jit
def _store_rows(o, lse, row, present, width, loaded):
    COLUMNS: tl.constexpr = loaded[0].shape[1]
    at, mask = _elements(row, present, width, COLUMNS)
    tl.store(o + at, loaded[0], mask=mask)
    if lse is not None:
        tl.store(lse + row, loaded[1], mask=present)


@triton.jit
def _poison_lse(ok, out_lse, count):
    if out_lse is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if not ok:
            poison(out_lse, count)


@kernel
def tilewire_merge_attention(
    o,
    lse,
    sink,
    out,
    out_lse,
    slots,
    lse_slots,
    rows,
    sinks,
    chunk: tl.int32,
    log2_base: tl.float32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    OWNERS: tl.constexpr,
    SHOTS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A slot holds `chunk` rows of each share. With one owner, every rank's share is the whole.

    Step 2i + 1 says that round i's input can be read, and that round i - 1's slot has been. In two shots each
    rank then puts its merged rows in its own part of the slot, and step 2i + 2 says that all may fetch them.
    """
    call, width = begin(peers, launch_token), known_multiple(rows.width, VECTOR)
    all_o, all_lse = contributions(call, o, slots, RANKS), contributions(call, lse, lse_slots, RANKS)
    me, down = call.me % OWNERS, tl.arange(0, ROWS)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, tl.cdiv(rows.share, chunk * call.programs), 0)):
        start = (round * call.programs + call.program) * chunk
        slot = (round % SLOTS * call.programs + call.program) * chunk * OWNERS
        length = tl.minimum(rows.share - start, chunk)

        timed = span_begin(peers)
        for first in range(0, length, ROWS):
            at, loaded, masks = first + down, (), ()
            for i in tl.static_range(min(OWNERS - 1, 1), OWNERS):
                row = _input_row(rows, start + at, (me + i) % OWNERS, OWNERS)
                masks += ((at < length) & (row < rows.count),)
                loaded += (_load_rows(o, lse, row, masks[-1], width, COLUMNS),)
            for i in tl.static_range(len(loaded)):
                part = slot + (me + i + 1) % OWNERS * chunk
                _store_rows(slots, lse_slots, part + at, masks[i], width, loaded[i])
        span_end(timed, peers, "comm", "send", round)
        signal_peers(call, 2 * round + 1)
        wait_peers(call, 2 * round + 1)

        timed = span_begin(peers)
        for first in range(0, length, ROWS):
            at, outputs, lses = first + down, (), ()
            row, staged = _input_row(rows, start + at, me, OWNERS), slot + me * chunk + at
            present = (at < length) & (row < rows.count)
            for peer in tl.static_range(RANKS):
                theirs = tl.where(call.me == peer, row, staged)
                partial = _load_rows(all_o[peer], all_lse[peer], theirs, present, width, COLUMNS)
                outputs, lses = outputs + (partial[0],), lses + (partial[1],)  # noqa: RUF005
            out_row = row if SHOTS == 2 else start + at
            weights, total = weigh(lses, _sink_of(sink, sinks, out_row), log2_base)
            merged = blend(outputs, lses, weights).to(out.dtype.element_ty), total
            _store_rows(out, out_lse, out_row, present, width, merged)
            if SHOTS == 2:
                _store_rows(slots, None if out_lse is None else lse_slots, staged, present, width, merged)
        span_end(timed, peers, "comm", "reduce", round)

        if SHOTS == 2:
            signal_peers(call, 2 * round + 2)
            wait_peers(call, 2 * round + 2)
            timed = span_begin(peers)
            for first in range(0, length, ROWS):
                at, loaded, masks, places = first + down, (), (), ()
                for i in tl.static_range(1, RANKS):
                    owner = (me + i) % RANKS
                    places += (_input_row(rows, start + at, owner, OWNERS),)
                    masks += ((at < length) & (places[-1] < rows.count),)
                    their_o = remote(slots, owner, peers)
                    their_lse = None if out_lse is None else remote(lse_slots, owner, peers)
                    loaded += (
                        _load_rows(their_o, their_lse, slot + owner * chunk + at, masks[-1], width, COLUMNS),
                    )
                for i in tl.static_range(RANKS - 1):
                    _store_rows(out, out_lse, places[i], masks[i], width, loaded[i])
            span_end(timed, peers, "comm", "receive", round)

    count = rows.count if SHOTS == 2 else rows.share
    signal_peers(call, LAST_STEP)
    _poison_lse(wait_last_step(call, out, tl.cast(count, tl.int64) * width), out_lse, count)


@triton.jit
def _pack(o, lse, rows, packet, owner, OWNERS: tl.constexpr):
    """The bits of `packet` of `owner`'s share, and those of its row's LSE."""
    per_row = rows.width // (32 // o.dtype.element_ty.primitive_bitwidth)
    row, present = _input_row(rows, packet // per_row, owner, OWNERS), packet < rows.share * per_row
    data = tl.load(o.to(tl.pointer_type(tl.uint32)) + row * per_row + packet % per_row, mask=present, other=0)
    return data, tl.load(lse.to(tl.pointer_type(tl.uint32)) + row, mask=present, other=0)


@triton.jit
def _line(block, INDEX: tl.constexpr):
    """Each thread holds whole columns, so picking a line costs nothing."""
    return tl.sum(tl.where(tl.arange(0, block.shape[0])[:, None] == INDEX, block, 0), axis=0)


@kernel
def tilewire_merge_attention_low_latency(
    o,
    lse,
    sink,
    out,
    out_lse,
    buffers,
    rows,
    sinks,
    log2_base: tl.float32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    OWNERS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A message is the packets of a share's rows, and then one for each row's LSE.

    A block has two lines for each rank, its packets and their rows' LSEs, so that one wait brings both.
    """
    PER_PACKET: tl.constexpr = 32 // o.dtype.element_ty.primitive_bitwidth
    lines = tl.arange(0, 2 * padded(RANKS))[:, None]
    peer, is_lse = tl.minimum(lines // 2, RANKS - 1), lines % 2 == 1
    theirs = remote(buffers, peer, peers)  # first, so that its load hides in `begin`
    call, per_row = begin(peers, launch_token), rows.width // PER_PACKET
    packets, others = rows.share * per_row, (lines < 2 * RANKS) & (peer != call.me)

    timed = span_begin(peers)
    for first in range(call.program * BLOCK, packets, call.programs * BLOCK):
        packet, bits = first + tl.arange(0, BLOCK), tl.zeros((lines.shape[0], BLOCK), tl.uint32)
        for owner in tl.static_range(OWNERS):
            data, its_lse = _pack(o, lse, rows, packet, owner, OWNERS)
            bits = tl.where(peer % OWNERS == owner, tl.where(is_lse, its_lse[None, :], data[None, :]), bits)
        packet = packet[None, :]
        place = tl.where(is_lse, packets + packet // per_row, packet)
        mask = others & (packet < packets) & ((lines % 2 == 0) | (packet % per_row == 0))
        send(call, row_of(call, theirs, call.me, CAPACITY) + place, bits, mask)
    span_end(timed, peers, "comm", "send")

    start_relaxed_handshake(call)
    ok = end_relaxed_handshake(call)
    timed = span_begin(peers)
    for first in range(call.program * BLOCK, packets, call.programs * BLOCK):
        packet = first + tl.arange(0, BLOCK)
        row, present = packet // per_row, packet < packets
        own, own_lse = _pack(o, lse, rows, packet, call.me, OWNERS)
        place = tl.where(is_lse, packets + row[None, :], packet[None, :])
        inbox = row_of(call, buffers, peer, CAPACITY) + place
        arrived, bits = receive(call, inbox, others & present[None, :] & ok)
        ok, words, lses = ok & arrived, (), ()
        for sender in tl.static_range(RANKS):
            words += (tl.where(call.me == sender, own, _line(bits, 2 * sender)),)
            its_lse = tl.where(call.me == sender, own_lse, _line(bits, 2 * sender + 1))
            lses += (its_lse.to(tl.float32, bitcast=True),)
        weights, total = weigh(lses, _sink_of(sink, sinks, row), log2_base)
        for part in tl.static_range(PER_PACKET):
            outputs = ()
            for sender in tl.static_range(RANKS):
                data = words[sender]
                if PER_PACKET == 2:
                    data = (data >> 16 * part).to(tl.uint16)
                outputs += (data.to(out.dtype.element_ty, bitcast=True),)
            tl.store(out + PER_PACKET * packet + part, blend(outputs, lses, weights), mask=present)
        if out_lse is not None:
            tl.store(out_lse + row, total, mask=present & (packet % per_row == 0))
    span_end(timed, peers, "comm", "reduce")
    if not ok:
        poison(out, packets * PER_PACKET)
    _poison_lse(ok, out_lse, rows.share)
    retire(call)
