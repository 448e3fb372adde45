# mypy: allow-untyped-defs, allow-incomplete-defs
"""Bare remote accesses and signals. They are no calls of the protocol, so nothing else is in their time."""

import triton.language as tl

from tilewire.kernels.protocol import kernel
from tilewire.language import get, put, rank, remote, signal, size, span_begin, span_end, wait

VECTOR = tl.constexpr(4)  # int32 words in a 128-bit access


@kernel
def tilewire_access(
    shared,
    own,
    replaced,
    count: tl.int64,
    first_peer: tl.int32,
    reach: tl.int32,
    peers,
    launch_token: tl.int64,
    ACCESS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Access `count` words of `shared` on each of `reach` ranks, from `first_peer` on.

    A load fills the peer's row of `own`. A store or an exchange writes `own` to our row of `shared`, and an
    exchange keeps what was there in the peer's row of `replaced`. All ranks add `own` to the same words.
    """
    count = count // VECTOR * VECTOR
    our_row = shared + rank(peers) * count
    for distance in range(reach):
        span, peer = span_begin(peers), (first_peer + distance) % size(peers)
        for block in range(tl.program_id(0), tl.cdiv(count, BLOCK).to(tl.int32), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            inside = at < count
            if ACCESS == "load":
                get(own + peer * count + at, shared + at, peer, peers, inside)
            elif ACCESS == "store":
                put(our_row + at, own + at, peer, peers, inside)
            elif ACCESS == "add":
                words = tl.load(own + at, mask=inside)
                tl.atomic_add(remote(shared + at, peer, peers), words, inside, "relaxed", "sys")
            else:
                words = tl.load(own + at, mask=inside)
                old = tl.atomic_xchg(remote(our_row + at, peer, peers), words, inside, "relaxed", "sys")
                tl.store(replaced + peer * count + at, old, mask=inside)
        span_end(span, peers, "comm", ACCESS, peer)


@kernel
def tilewire_round_trips(
    flags, sent, caller: tl.int32, callee: tl.int32, trips: tl.int32, peers, launch_token: tl.int64
):
    """`caller` signals `callee`, which answers, `trips` times over. The other ranks do nothing.

    Only rank r writes `flags[r]`: the number of signals that it has sent here. Its `sent` remembers that.
    """
    me = rank(peers)
    if (me == caller) | (me == callee):
        span, peer = span_begin(peers), caller + callee - me
        before = tl.load(sent + peer)
        for trip in range(1, trips + 1):
            if me == caller:
                signal(flags + me, before + trip, peer, peers)
            wait(flags + peer, before + trip, peers)
            if me == callee:
                signal(flags + me, before + trip, peer, peers)
        tl.store(sent + peer, before + trips)
        span_end(span, peers, "comm", "round trips", peer)
