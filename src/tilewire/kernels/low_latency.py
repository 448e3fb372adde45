"""All-reduce by the low-latency (LL) protocol, whose data carries its own flag.

A packet is one 64-bit store: four bytes of data, and the call's number as a tag. Rank r alone writes row r
of each rank's buffer. The two buffers are used in turn, for the reason that the handshake's are, so the
call needs no fence and no closing barrier. The tag's top bit is set, so a word never written matches no
call.
"""

import triton
import triton.language as tl

from tilewire.kernels.chunks import padded
from tilewire.kernels.protocol import LOW_HALF, begin, kernel, poison, relaxed_handshake, retire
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
def _reduce_rows(bits, out, SHIFT: tl.constexpr, OP: tl.constexpr, RANKS: tl.constexpr):
    """Each thread holds whole columns, so picking a row costs nothing."""
    for peer in tl.static_range(RANKS):
        row = tl.sum(tl.where(tl.arange(0, bits.shape[0])[:, None] == peer, bits, 0), axis=0)
        if out.dtype.element_ty.primitive_bitwidth == 16:
            row = (row >> SHIFT).to(tl.uint16)
        x = widen(row.to(out.dtype.element_ty, bitcast=True), OP, RANKS)
        total = x if peer == 0 else combine(total, x, OP)  # noqa: F821 (0 + -0.0 would lose the sign)
    return conclude(total, OP, RANKS)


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
    PER_PACKET: tl.constexpr = 32 // x.dtype.element_ty.primitive_bitwidth
    rows = tl.arange(0, padded(RANKS))[:, None]
    theirs = remote(buffers, tl.minimum(rows, RANKS - 1), peers)  # first, so that its load hides in `begin`
    call = begin(peers, launch_token)
    packets, others = tl.cdiv(count, PER_PACKET), (rows < RANKS) & (rows != call.me)
    tag, turn = (call.number | 2**31) << 32, call.number % 2 * (RANKS * CAPACITY)

    timed = span_begin(peers)
    inboxes = theirs + turn + call.me * CAPACITY
    for first in range(call.program * BLOCK, packets, call.programs * BLOCK):
        packet = first + tl.arange(0, BLOCK)[None, :]
        words = tl.broadcast_to(tag | _pack(x, packet, count).to(tl.int64), (padded(RANKS), BLOCK))
        atomic_store(inboxes + packet, words, others & (packet < packets), "relaxed", "sys")
    span_end(timed, peers, "comm", "send")

    ok = relaxed_handshake(call)
    timed = span_begin(peers)
    for first in range(call.program * BLOCK, packets, call.programs * BLOCK):
        packet = first + tl.arange(0, BLOCK)
        own = _pack(x, packet[None, :], count)
        inbox = buffers + turn + rows * CAPACITY + packet[None, :]
        expected = others & (packet[None, :] < packets) & ok
        arrived, words = spin(
            inbox, tl.broadcast_to(tag, inbox.shape), expected, peers, "relaxed", "sys", True
        )
        ok &= arrived
        bits = tl.where(others, (words & LOW_HALF).to(tl.uint32), own)
        for part in tl.static_range(PER_PACKET):
            at = PER_PACKET * packet + part
            tl.store(out + at, _reduce_rows(bits, out, 16 * part, OP, RANKS), mask=at < count)
    span_end(timed, peers, "comm", "reduce")
    if not ok:
        poison(out, count)
    retire(call)
