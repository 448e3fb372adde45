"""Broadcast: each rank reads the root's input."""

import triton.language as tl

from tilewire.kernels.chunks import chunk_of, copy, count_rounds, slot_of, vectorised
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
