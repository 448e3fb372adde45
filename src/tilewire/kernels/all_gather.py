"""All-gather: each rank reads every peer's shard. `x` is [rows, inner], and `out` is [rows, RANKS, inner]."""

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    among_shards,
    chunk_of,
    copy_rows,
    count_rounds,
    offsets_in,
    other_ranks,
    slot_of,
    vectorised,
)
from tilewire.kernels.gemm.schedule import wait_tiles
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    finish,
    handshake,
    kernel,
    signal_peers,
    signal_progress,
    wait_peer,
    wait_peers,
)
from tilewire.language import remote, span_begin, span_end
from tilewire.language.faults import healthy
from tilewire.language.target import launch_dependents, wait_for_primary


@triton.jit
def _place(out, strided, source, length, staging, stage, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    """Copy a chunk of one shard to its place in the output, and if asked to `staging` as well."""
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        values = tl.load(source + at, mask=at < length)
        tl.store(out + offsets_in(strided, at, VECTOR), values, mask=at < length)
        if stage:
            tl.store(staging + at, values, mask=at < length)


@triton.jit
def all_gather(call, x, out, workspace, message, producer, x_offset, RANKS, VECTOR, BLOCK):
    """Step i + 1 says that round i's input can be read, and that round i - 1's has been."""
    message = vectorised(message, VECTOR)
    others, present = other_ranks(call, RANKS)
    agreed, symmetric_input, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    for round in range(tl.where(agreed, count_rounds(call, message), 0)):
        start, length = chunk_of(call, message, round)
        source = x + start if symmetric_input else slot_of(call, workspace, round, message.chunk)
        wait_tiles(call, producer, tl.minimum(start + length, message.count), message.count, 1)
        timed = span_begin(call.peers)
        strided, mine = among_shards(message, start, RANKS), out + call.me * message.inner_size
        _place(mine, strided, x + start, length, source, not symmetric_input, VECTOR, BLOCK // 2)
        span_end(timed, call.peers, "comm", "send", round)
        if (not symmetric_input) | (producer is not None):
            signal_peers(call, round + 1)
            wait_peers(call, round + 1)
        timed = span_begin(call.peers)
        sources, lengths = remote(source, others, call.peers), tl.where(present, length, 0)
        copy_rows(out + others * message.inner_size, sources, lengths, length, VECTOR, BLOCK, strided)
        span_end(timed, call.peers, "comm", "receive", round)
    wait_for_primary()
    finish(call, out, message.count * RANKS)


@kernel
def tilewire_all_gather(
    x,
    out,
    workspace,
    message,
    producer,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    all_gather(
        begin(peers, launch_token), x, out, workspace, message, producer, x_offset, RANKS, VECTOR, BLOCK
    )


@kernel
def tilewire_all_gather_in_turn(
    x,
    out,
    staging,
    message,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """An all-gather that feeds a GEMM: our own shard first, then the next rank's, and so on.

    `staging` holds a whole shard. Step 1 says that this program's chunks of it can be read.
    """
    launch_dependents()
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    rounds = count_rounds(call, message)
    agreed, symmetric_input, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    offered = x if symmetric_input else staging
    for turn in range(tl.where(agreed, RANKS, 0)):
        shard = (call.me + turn) % RANKS
        source, target = x if turn == 0 else remote(offered, shard, peers), out + shard * message.inner_size
        wait_peer(call, 1, shard, (turn > 0) & (not symmetric_input))
        for round in range(rounds):
            timed = span_begin(peers)
            start, length = chunk_of(call, message, round)
            strided, stage = among_shards(message, start, RANKS), (turn == 0) & (not symmetric_input)
            _place(target, strided, source + start, length, staging + start, stage, VECTOR, BLOCK)
            span_end(timed, peers, "comm", "receive", turn * rounds + round)
            signal_progress(call, turn * rounds + round + 1, healthy(peers))
        if turn == 0:
            signal_peers(call, 1)
    finish(call, out, message.count * RANKS)
