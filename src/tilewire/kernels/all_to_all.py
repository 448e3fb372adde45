"""All-to-all: each rank reads its own slice of every peer's input."""

import triton.language as tl

from tilewire.kernels.chunks import chunk_of, copy, copy_rows, count_rounds, other_ranks, slot_of, vectorised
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
def tilewire_all_to_all(
    x,
    out,
    workspace,
    message,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`x` and `out` are [RANKS, count]. A slot holds one chunk for each rank.

    Step i + 1 says that round i's input can be read, and that round i - 1's has been.
    """
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    others, present = other_ranks(call, RANKS)
    agreed, symmetric_input, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        start, length = chunk_of(call, message, round)
        slot, lengths = slot_of(call, workspace, round, RANKS * message.chunk), tl.where(present, length, 0)
        mine, theirs = call.me * message.count + start, others * message.count + start
        if not symmetric_input:
            timed = span_begin(peers)
            copy_rows(slot + others * message.chunk, x + theirs, lengths, length, VECTOR, BLOCK)
            span_end(timed, peers, "comm", "send", round)
            signal_peers(call, round + 1)
            wait_peers(call, round + 1)
        timed = span_begin(peers)
        source = x + mine if symmetric_input else slot + call.me * message.chunk
        copy_rows(out + theirs, remote(source, others, peers), lengths, length, VECTOR, BLOCK)
        copy(out + mine, x + mine, length, BLOCK)
        span_end(timed, peers, "comm", "receive", round)
    finish(call, out, message.count * RANKS)
