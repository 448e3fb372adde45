"""Broadcast: each rank reads the root's input, or the others pass it on in shares."""

import triton.language as tl

from tilewire.kernels.chunks import chunk_of, copy, copy_rows, count_rounds, padded, slot_of, vectorised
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


@kernel
def tilewire_broadcast(
    x,
    out,
    workspace,
    message,
    x_offset: tl.int32,
    root: tl.int32,
    peers,
    launch_token: tl.int64,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Step i + 1 says that round i's input can be read, and that round i - 1's has been."""
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    agreed, symmetric_input, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        start, length = chunk_of(call, message, round)
        source = x + start if symmetric_input else slot_of(call, workspace, round, message.chunk)
        if not symmetric_input:
            timed = span_begin(peers)
            copy(source, x + start, tl.where(call.me == root, length, 0), BLOCK)
            span_end(timed, peers, "comm", "send", round)
            signal_peers(call, round + 1)
            wait_peers(call, round + 1)
        timed = span_begin(peers)
        if call.me != root:
            copy(out + start, remote(source, root, peers), length, BLOCK)
        elif out.to(tl.int64) != x.to(tl.int64):  # peers may be reading x
            copy(out + start, x + start, length, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, message.count)


@kernel
def tilewire_broadcast_two_shot(
    x,
    out,
    workspace,
    message,
    root: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The root writes a share of each chunk to each other rank, and those read all shares from each other.

    Step i + 1 says that round i's shares can be read, and that round i - 1's have been.
    """
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    index = tl.arange(0, padded(RANKS - 1))[:, None]
    share = tl.cdiv(message.chunk // VECTOR, RANKS - 1) * VECTOR
    holders, offsets = (root + 1 + index) % RANKS, index * share
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        start, length = chunk_of(call, message, round)
        shares = remote(slot_of(call, workspace, round, share), holders, peers)
        lengths, longest = tl.minimum(tl.maximum(length - offsets, 0), share), tl.minimum(length, share)
        if call.me == root:
            timed = span_begin(peers)
            copy_rows(shares, x + start + offsets, lengths, longest, VECTOR, BLOCK)
            span_end(timed, peers, "comm", "send", round)
        signal_peers(call, round + 1)
        wait_peers(call, round + 1)
        timed = span_begin(peers)
        if call.me != root:
            copy_rows(out + start + offsets, shares, lengths, longest, VECTOR, BLOCK)
        elif out.to(tl.int64) != x.to(tl.int64):
            copy(out + start, x + start, length, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, message.count)
