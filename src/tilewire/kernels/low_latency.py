"""All-reduce by the low-latency (LL) protocol, whose data carries its own flag.

A packet is one 64-bit store: four bytes of data, and the call's number as a tag. Rank r alone writes row r
of each rank's buffer. The two buffers are used in turn, for the reason that the handshake's are, so the
call needs no fence and no closing barrier. The tag's top bit is set, so a word never written matches no
call.
"""

import triton
import triton.language as tl

from tilewire.kernels.chunks import padded
from tilewire.kernels.protocol import (
    LOW_HALF,
    begin,
    end_relaxed_handshake,
    kernel,
    poison,
    retire,
    start_relaxed_handshake,
)
from tilewire.kernels.reduction import combine, conclude, widen
from tilewire.language import remote, span_begin, span_end
from tilewire.language.signals import spin
from tilewire.language.target import atomic_store


@triton.jit
def _pack(x, packet, count):
    if x.dtype.element_ty.primitive_bitwidth == 32:
        bits = tl.load(x + packet, mask=packet < count, other=0).to(tl.uint32, bitcast=True)
    else:
        low = tl.load(x + 2 * packet, mask=2 * packet < count, other=0).to(tl.uint16, bitcast=True)
        high = tl.load(x + 2 * packet + 1, mask=2 * packet + 1 < count, other=0).to(tl.uint16, bitcast=True)
        bits = high.to(tl.uint32) << 16 | low.to(tl.uint32)
    return bits


@triton.jit
def pack_rows(block):
    """The data of the packets that hold each row of `block`."""
    if block.dtype.primitive_bitwidth == 32:
        bits = block.to(tl.uint32, bitcast=True)
    else:
        low, high = tl.split(
            block.to(tl.uint16, bitcast=True).reshape(block.shape[0], block.shape[1] // 2, 2)
        )
        bits = high.to(tl.uint32) << 16 | low.to(tl.uint32)
    return bits


@triton.jit
def _tag(call):
    return (call.number | 2**31) << 32


@triton.jit
def row_of(call, buffers, sender, capacity):
    return buffers + (call.number % 2 * call.ranks + sender) * capacity


@triton.jit
def send(call, places, bits, mask):
    atomic_store(
        places, tl.broadcast_to(_tag(call) | bits.to(tl.int64), places.shape), mask, "relaxed", "sys"
    )


@triton.jit
def receive(call, places, mask):
    """Whether this call's packets arrived, and their data."""
    tags = tl.broadcast_to(_tag(call), places.shape)
    arrived, words = spin(places, tags, mask, call.peers, "relaxed", "sys", True)
    return arrived, (words & LOW_HALF).to(tl.uint32)


@triton.jit
def _reduce_rows(bits, out, SHIFT: tl.constexpr, OP: tl.constexpr, RANKS: tl.constexpr):
    """Each thread holds whole columns, so picking a row costs nothing."""
    for peer in tl.static_range(RANKS):
        row = tl.sum(tl.where(tl.arange(0, bits.shape[0])[:, None] == peer, bits, 0), axis=0)
        if out.dtype.element_ty.primitive_bitwidth == 16:
            row = (row >> SHIFT).to(tl.uint16)
        x = widen(row.to(out.dtype.element_ty, bitcast=True), OP, RANKS)
        total = x if peer == 0 else combine(total, x, OP)  # noqa: F821 (0 + -0.0 would lose the sign)
    return conclude(total, OP, RANKS)


@triton.jit
def reduce_packets(call, x, out, buffers, count, OP, RANKS, CAPACITY, BLOCK):
    """End the call. Our own part is `x`, or if that is None it comes in packets like the others."""
    PER_PACKET: tl.constexpr = 32 // out.dtype.element_ty.primitive_bitwidth
    rows, packets = tl.arange(0, padded(RANKS))[:, None], tl.cdiv(count, PER_PACKET)
    senders = rows < RANKS if x is None else (rows < RANKS) & (rows != call.me)
    ok = end_relaxed_handshake(call)
    timed = span_begin(call.peers)
    for first in range(call.program * BLOCK, packets, call.programs * BLOCK):
        packet = first + tl.arange(0, BLOCK)
        own = 0 if x is None else _pack(x, packet[None, :], count)
        inbox = row_of(call, buffers, rows, CAPACITY) + packet[None, :]
        arrived, theirs = receive(call, inbox, senders & (packet[None, :] < packets) & ok)
        ok &= arrived
        bits = tl.where(senders, theirs, own)
        for part in tl.static_range(PER_PACKET):
            at = PER_PACKET * packet + part
            tl.store(out + at, _reduce_rows(bits, out, 16 * part, OP, RANKS), mask=at < count)
    span_end(timed, call.peers, "comm", "reduce")
    if not ok:
        poison(out, count)
    retire(call)


@kernel
def tilewire_all_reduce_low_latency(
    x,
    out,
    buffers,
    count: tl.int32,
    peers,
    launch_token: tl.int64,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows = tl.arange(0, padded(RANKS))[:, None]
    theirs = remote(buffers, tl.minimum(rows, RANKS - 1), peers)  # first, so that its load hides in `begin`
    call = begin(peers, launch_token)
    packets = tl.cdiv(count, 32 // x.dtype.element_ty.primitive_bitwidth)
    timed, inboxes = span_begin(peers), row_of(call, theirs, call.me, CAPACITY)
    for first in range(call.program * BLOCK, packets, call.programs * BLOCK):
        packet = first + tl.arange(0, BLOCK)[None, :]
        send(
            call,
            inboxes + packet,
            _pack(x, packet, count),
            (rows < RANKS) & (rows != call.me) & (packet < packets),
        )
    span_end(timed, peers, "comm", "send")
    start_relaxed_handshake(call)
    reduce_packets(call, x, out, buffers, count, OP, RANKS, CAPACITY, BLOCK)
