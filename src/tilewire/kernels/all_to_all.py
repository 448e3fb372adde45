"""All-to-all: each rank reads its own slice of every peer's input."""

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    Message,
    among_shards,
    chunk_of,
    copy,
    copy_rows,
    count_rounds,
    other_ranks,
    slot_of,
    vectorised,
    with_gaps,
)
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    announced,
    begin,
    finish,
    handshake,
    kernel,
    signal_peers,
    wait_peers,
)
from tilewire.language import layout, remote, span_begin, span_end
from tilewire.language.blocks import known_multiple
from tilewire.language.faults import fail

CHUNK_UNIT = tl.constexpr(512)  # bytes; ranks that move words of different widths agree on chunks in these
CHECKSUM_MASK = tl.constexpr(2**31 - 1)


@triton.jit
def _copy_strided(dst, src, length, VECTOR, BLOCK, dst_strided=None, src_strided=None):
    copy_rows(dst, src, tl.full((1, 1), length, tl.int32), length, VECTOR, BLOCK, dst_strided, src_strided)


@kernel
def tilewire_all_to_all(
    x,
    out,
    workspace,
    message,
    out_inner_size: tl.int64,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    FLAT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`x` and `out` are [rows, RANKS, inner size], each with its own, and with one row if `FLAT`.

    A slot holds one chunk for each rank. Step i + 1 says that round i's input can be read, and that round
    i - 1's has been.
    """
    call, sent = begin(peers, launch_token), vectorised(message, VECTOR)
    received = Message(sent.count, known_multiple(out_inner_size, VECTOR), sent.chunk)
    others, present = other_ranks(call, RANKS)
    agreed, symmetric_input, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, sent), 0)):
        start, length = chunk_of(call, sent, round)
        slot, lengths = slot_of(call, workspace, round, RANKS * sent.chunk), tl.where(present, length, 0)
        source, target = x + start if FLAT else x, out + start if FLAT else out
        in_x = None if FLAT else among_shards(sent, start, RANKS)
        in_out = None if FLAT else among_shards(received, start, RANKS)
        own, places = source + call.me * sent.inner_size, target + others * received.inner_size
        if not symmetric_input:
            timed = span_begin(peers)
            slices = source + others * sent.inner_size
            copy_rows(slot + others * sent.chunk, slices, lengths, length, VECTOR, BLOCK, None, in_x)
            span_end(timed, peers, "comm", "send", round)
            signal_peers(call, round + 1)
            wait_peers(call, round + 1)
        timed = span_begin(peers)
        if symmetric_input:
            copy_rows(places, remote(own, others, peers), lengths, length, VECTOR, BLOCK, in_out, in_x)
        else:
            staged = remote(slot + call.me * sent.chunk, others, peers)
            copy_rows(places, staged, lengths, length, VECTOR, BLOCK, in_out)
        if FLAT:
            copy(target + call.me * received.inner_size, own, length, BLOCK)
        else:
            _copy_strided(target + call.me * received.inner_size, own, length, VECTOR, BLOCK, in_out, in_x)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, sent.count * RANKS)


@triton.jit
def _chunk_for(call, cuts, peer, chunk, round, RANKS: tl.constexpr, VECTOR: tl.constexpr):
    """Where this program's chunk of `peer`'s slice lies, and its length."""
    left, right = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for rank in tl.static_range(RANKS):
        left = tl.where(peer == rank + 1, cuts[rank + 1], left)
        right = tl.where(peer == rank, cuts[rank + 1], right)
    piece = vectorised(Message(cuts[0] * (right - left), tl.maximum(right - left, VECTOR), chunk), VECTOR)
    start, length = chunk_of(call, piece, round)
    strided = with_gaps(piece, start, known_multiple(cuts[RANKS] - (right - left), VECTOR))
    return known_multiple(left, VECTOR), strided, length


@kernel
def tilewire_all_to_all_pairwise(
    x,
    out,
    workspace,
    x_cuts,
    out_cuts,
    longest: tl.int32,
    checksum: tl.int32,
    most_units: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For slices of any size. A tensor's cuts are its number of rows, and where in a row each slice ends.

    A rank knows only its own slices, so the handshake carries what all must agree on: the `longest` slice in
    `CHUNK_UNIT`s, which sets the chunks and rounds, and checksums that add up to 0 if each rank expects what
    the others send. The slots and steps are those of `tilewire_all_to_all`.
    """
    call = begin(peers, launch_token)
    agreed, _, _ = handshake(call, longest, checksum)
    all_longest, checksums = announced(call, agreed)
    if tl.sum(checksums) & CHECKSUM_MASK != 0:
        fail(peers, layout.SIZES_DIFFER, 0, 0, 0)
        agreed = False
    share = tl.cdiv(tl.max(all_longest).to(tl.int32), call.programs)
    units = tl.maximum(tl.minimum(share, most_units), 1)
    chunk = units * (CHUNK_UNIT * 8 // x.dtype.element_ty.primitive_bitwidth)
    for round in range(tl.where(agreed, tl.cdiv(share, units), 0)):
        slot = slot_of(call, workspace, round, RANKS * chunk)
        timed = span_begin(peers)
        for distance in range(1, RANKS):
            peer = (call.me + distance) % RANKS
            left, in_x, length = _chunk_for(call, x_cuts, peer, chunk, round, RANKS, VECTOR)
            _copy_strided(slot + peer * chunk, x + left, length, VECTOR, BLOCK, None, in_x)
        span_end(timed, peers, "comm", "send", round)
        signal_peers(call, round + 1)
        timed = span_begin(peers)
        own_left, own, own_length = _chunk_for(call, x_cuts, call.me, chunk, round, RANKS, VECTOR)
        kept_left, kept, own_length = _chunk_for(call, out_cuts, call.me, chunk, round, RANKS, VECTOR)
        _copy_strided(out + kept_left, x + own_left, own_length, VECTOR, BLOCK, kept, own)
        span_end(timed, peers, "comm", "keep", round)
        wait_peers(call, round + 1)
        timed = span_begin(peers)
        for distance in range(1, RANKS):
            peer = (call.me + distance) % RANKS
            left, in_out, length = _chunk_for(call, out_cuts, peer, chunk, round, RANKS, VECTOR)
            staged = remote(slot + call.me * chunk, peer, peers)
            _copy_strided(out + left, staged, length, VECTOR, BLOCK, in_out)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, tl.cast(out_cuts[0], tl.int64) * out_cuts[RANKS])
