"""A reduce-scatter that pushes: each shard goes to its owner once it is ready, the next rank's first."""

import triton
import triton.language as tl

from tilewire.kernels.chunks import among_shards, chunk_of, count_rounds, offsets_in, padded, vectorised
from tilewire.kernels.gemm.schedule import wait_tiles
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    finish,
    handshake,
    kernel,
    signal_peer,
    wait_peer,
)
from tilewire.kernels.reduction import reduce_ranks
from tilewire.language import remote, span_begin, span_end
from tilewire.language.target import wait_for_primary


@triton.jit
def _row(inbox, message, sender, owner):
    return inbox + tl.where(sender > owner, sender - 1, sender) * message.count


@triton.jit
def _send_and_fetch(sent, shard, strided, sending, fetched, arrived, fetching, VECTOR, BLOCK):
    """Two copies in one loop, which keeps both directions of a link busy."""
    for first in range(0, tl.maximum(sending, fetching), BLOCK):
        at = first + tl.arange(0, BLOCK)
        incoming = tl.load(arrived + at, mask=at < fetching)
        tl.store(
            sent + at, tl.load(shard + offsets_in(strided, at, VECTOR), mask=at < sending), mask=at < sending
        )
        tl.store(fetched + at, incoming, mask=at < fetching)


@kernel
def tilewire_reduce_scatter_push(
    x,
    out,
    inbox,
    nearby,
    message,
    producer,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`x` is [rows, RANKS, inner], `out` is [rows, inner], and `inbox` has an `out` for each other rank.

    Step i + 1 says that round i of a shard is in its owner's inbox. Where that lies across PCIe, each round
    is fetched to `nearby` while the next is sent.
    """
    FETCHES: tl.constexpr = nearby is not None
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    rounds, shares = count_rounds(call, message), nearby if FETCHES else inbox
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    sends = (RANKS - 1) * rounds
    for step in range(tl.where(agreed, sends + 1, 0)):
        turn, round, before = step // rounds, step % rounds, tl.maximum(step - 1, 0)
        owner, sender = (call.me + 1 + turn) % RANKS, (call.me + RANKS - 1 - before // rounds) % RANKS
        start, sending = chunk_of(call, message, round)
        earlier, fetching = chunk_of(call, message, before % rounds)
        if step < sends:
            stop = turn * message.count + tl.minimum(start + sending, message.count)
            wait_tiles(call, producer, stop, message.inner_size, 1)
        wait_peer(call, before % rounds + 1, sender, step > 0)
        timed = span_begin(peers)
        _send_and_fetch(
            remote(_row(inbox, message, call.me, owner), owner, peers) + start,
            x + owner * message.inner_size,
            among_shards(message, start, RANKS),
            tl.where(step < sends, sending, 0),
            _row(shares, message, sender, call.me) + earlier,
            _row(inbox, message, sender, call.me) + earlier,
            tl.where(step > 0, fetching, 0) if FETCHES else 0,
            VECTOR,
            BLOCK // 2 if FETCHES else BLOCK,
        )
        span_end(timed, peers, "comm", "send", step)
        signal_peer(call, round + 1, owner, step < sends)
    tl.debug_barrier()
    sources = ()
    for peer in tl.static_range(RANKS):
        sources += (
            x + peer * message.inner_size if call.me == peer else _row(shares, message, peer, call.me),
        )
    COLUMNS: tl.constexpr = BLOCK // padded(RANKS)
    for round in range(tl.where(agreed, rounds, 0)):
        start, length = chunk_of(call, message, round)
        stop = (RANKS - 1) * message.count + tl.minimum(start + length, message.count)
        wait_tiles(call, producer, stop, message.inner_size, 1)
        timed, strided = span_begin(peers), among_shards(message, start, RANKS)
        for first in range(0, length, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            total = reduce_ranks(
                call, sources, offsets_in(strided, at, VECTOR), start + at, at < length, "sum", RANKS
            )
            tl.store(out + start + at, total, mask=at < length)
        span_end(timed, peers, "comm", "reduce", round)
    wait_for_primary()
    finish(call, out, message.count)
