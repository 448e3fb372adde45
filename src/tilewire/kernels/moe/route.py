"""Routing: ranks share their ids, and each places the slots of its own experts by prefix sums."""

import triton
import triton.language as tl

from tilewire.kernels.chunks import padded, slot_of
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    finish,
    handshake,
    kernel,
    producer_ids,
    signal_peers,
    signal_progress,
    wait_peers,
    wait_progress,
)
from tilewire.language import layout, remote
from tilewire.language.faults import fail


@triton.jit
def _checked_ids(call, ids, at, mask, experts):
    own = tl.load(ids + at, mask=mask, other=-1)
    wrong = (own < -1) | (own >= experts)
    if tl.max(wrong.to(tl.int32)) != 0:
        fail(
            call.peers, layout.NO_SUCH_EXPERT, 0, experts, tl.max(tl.where(wrong, own.to(tl.int64), -(2**63)))
        )
    return tl.where(wrong, -1, own).to(tl.int32)


@triton.jit
def _one_hot(expert, EXPERTS: tl.constexpr):
    return (expert[:, :, None] == tl.arange(0, EXPERTS)[None, None, :]).to(tl.int32)


@triton.jit
def _first_rows(call, tallies, tally, align):
    """Where this program's slots of each [source, expert] start; and each expert's count, and its end."""
    cells = tl.arange(0, tally.shape[0])[:, None] * tally.shape[1] + tl.arange(0, tally.shape[1])[None, :]
    tl.store(tallies + call.program * tally.numel + cells, tally)
    signal_progress(call, 1)
    ok = wait_progress(call, 1, producer_ids() < call.programs)
    total, before = tl.zeros_like(tally), tl.zeros_like(tally)
    for program in range(call.programs):
        theirs = tl.load(tallies + program * tally.numel + cells, cache_modifier=".cg")
        total, before = total + theirs, before + tl.where(program < call.program, theirs, 0)
    counts = tl.sum(total, 0)
    aligned = tl.cdiv(counts, align) * align
    ends = tl.cumsum(aligned, 0)
    return (ends - aligned)[None, :] + tl.cumsum(total, 0) - total + before, counts, ends, ok


@kernel
def tilewire_moe_route(
    ids,
    used,
    places,
    offsets,
    counts,
    tallies,
    workspace,
    tokens: tl.int32,
    capacity: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    align: tl.int32,
    peers,
    launch_token: tl.int64,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program takes one run of every rank's slots. All must be resident, as they share their tallies.

    Step i + 1 says that round i's ids can be read, and that round i - 1's have been.
    """
    call, slots, own_experts = begin(peers, launch_token), capacity * top_k, experts // RANKS
    sources, within = tl.arange(0, padded(RANKS))[:, None], tl.arange(0, BLOCK)
    if tokens > capacity:
        fail(peers, layout.TOO_MANY_TOKENS, 0, capacity, tokens)
    ok, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    rounds = tl.where(ok, tl.cdiv(slots, call.programs * BLOCK), 0)

    tally = tl.zeros((padded(RANKS), EXPERTS), tl.int32)
    for round in range(rounds):
        at, slot = (call.program * rounds + round) * BLOCK + within, slot_of(call, workspace, round, BLOCK)
        own = _checked_ids(call, ids, at, at < tokens * top_k, experts)
        tl.store(slot + within, own)
        tl.store(used + at, own >= 0, mask=at < tokens * top_k)
        signal_peers(call, round + 1)
        ok &= wait_peers(call, round + 1)
        mask = (sources < RANKS) & (at < slots)[None, :]
        theirs = remote(slot, tl.minimum(sources, RANKS - 1), peers) + within[None, :]
        expert = tl.load(theirs, mask=mask, other=-1) - call.me * own_experts
        expert = tl.where((expert >= 0) & (expert < own_experts), expert, -1)
        tl.store(places + sources * slots + at[None, :], expert, mask=mask)  # until its row is known
        tally += tl.sum(_one_hot(expert, EXPERTS), 1)

    next_rows, own_counts, ends, tallied = _first_rows(call, tallies, tally, align)
    for round in range(rounds):
        at = (call.program * rounds + round) * BLOCK + within
        mask, cells = (sources < RANKS) & (at < slots)[None, :], places + sources * slots + at[None, :]
        hot = _one_hot(tl.load(cells, mask=mask, other=-1), EXPERTS)
        tl.store(cells, tl.sum(hot * (next_rows[:, None, :] + tl.cumsum(hot, 1)), 2) - 1, mask=mask)
        next_rows += tl.sum(hot, 1)
    each = tl.arange(0, EXPERTS)
    mask = (each < own_experts) & (call.program == 0)
    tl.store(offsets + each, tl.where(ok & tallied, ends, 0), mask=mask)  # after a fault no expert has rows
    tl.store(counts + each, tl.where(ok & tallied, own_counts, 0), mask=mask)
    finish(call, places, RANKS * slots)
