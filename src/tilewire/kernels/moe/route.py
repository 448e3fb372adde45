"""Routing: ranks share their ids, and each places the slots of its own experts by prefix sums.

Each program takes one run of every rank's slots. All must be resident, as they share their tallies.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import padded, slot_of
from tilewire.kernels.low_latency import receive, row_of, send
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    end_relaxed_handshake,
    finish,
    handshake,
    kernel,
    producer_ids,
    retire,
    signal_peers,
    signal_progress,
    start_relaxed_handshake,
    wait_peers,
    wait_progress,
)
from tilewire.language import layout, remote
from tilewire.language.faults import fail


class Routing(NamedTuple):
    tokens: tl.int32  # this rank's own
    capacity: tl.int32  # the most that any rank has
    top_k: tl.int32
    experts: tl.int32  # on all nodes
    own_experts: tl.int32
    first_rank: tl.int32  # of this node
    align: tl.int32
    run: tl.int32  # slots for each program


class Tables(NamedTuple):
    owners: Any
    places: Any
    offsets: Any
    counts: Any
    tallies: Any  # [program, source, expert]


@triton.jit
def _own_run(call, routing, first, BLOCK: tl.constexpr):
    """The slots from `first` on in this program's run, and which of them exist."""
    within = first + tl.arange(0, BLOCK)
    at = call.program * routing.run + within
    return at, (within < routing.run) & (at < routing.capacity * routing.top_k)


@triton.jit
def _read_ids(call, routing, ids, owners, at, mask):
    """Our slots' experts, counted from this node's first; -1 for those of other nodes."""
    mask &= at < routing.tokens * routing.top_k
    own = tl.load(ids + at, mask=mask, other=-1)
    wrong = (own < -1) | (own >= routing.experts)
    if tl.max(wrong.to(tl.int32)) != 0:
        seen = tl.max(tl.where(wrong, own.to(tl.int64), -(2**63)))
        fail(call.peers, layout.NO_SUCH_EXPERT, 0, routing.experts, seen)
    expert = own.to(tl.int32) - routing.first_rank * routing.own_experts
    is_here = (expert >= 0) & (expert < call.ranks * routing.own_experts) & ~wrong
    tl.store(owners + at, tl.where(is_here, expert // routing.own_experts, -1), mask=mask)
    return tl.where(is_here, expert, -1)


@triton.jit
def _cells(routing, places, at, mask, SOURCES: tl.constexpr):
    sources = tl.arange(0, padded(SOURCES))[:, None]
    return places + sources * routing.capacity * routing.top_k + at[None, :], (sources < SOURCES) & mask[
        None, :
    ]


@triton.jit
def _keep_ours(call, routing, cells, mask, expert):
    """Until a slot's row is known, `places` holds its expert."""
    expert -= call.me * routing.own_experts
    tl.store(cells, tl.where((expert >= 0) & (expert < routing.own_experts), expert, -1), mask=mask)


@triton.jit
def _one_hot(cells, mask, EXPERTS: tl.constexpr):
    return (tl.load(cells, mask=mask, other=-1)[:, :, None] == tl.arange(0, EXPERTS)[None, None, :]).to(
        tl.int32
    )


@triton.jit
def _share_tallies(call, tallies, tally):
    """The sum over all programs, and over those before this one."""
    total, before, ok = tally, tl.zeros_like(tally), tl.cast(True, tl.int1)
    if call.programs > 1:
        cells = tl.arange(0, tally.shape[0])[:, None] * tally.shape[1] + tl.arange(0, tally.shape[1])[None, :]
        tl.store(tallies + call.program * tally.numel + cells, tally)
        signal_progress(call, 1)
        ok = wait_progress(call, 1, producer_ids() < call.programs)
        total = tl.zeros_like(tally)
        for program in tl.range(call.programs, loop_unroll_factor=4):
            theirs = tl.load(tallies + program * tally.numel + cells, cache_modifier=".cg")
            total, before = total + theirs, before + tl.where(program < call.program, theirs, 0)
    return total, before, ok


@triton.jit
def _place(call, routing, tables, ok, SOURCES: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    tl.debug_barrier()
    run, tally = tl.where(ok, routing.run, 0), tl.zeros((padded(SOURCES), EXPERTS), tl.int32)
    for first in range(0, run, BLOCK):
        at, present = _own_run(call, routing, first, BLOCK)
        cells, mask = _cells(routing, tables.places, at, present, SOURCES)
        tally += tl.sum(_one_hot(cells, mask, EXPERTS), 1)
    total, before, tallied = _share_tallies(call, tables.tallies, tally)
    counts = tl.sum(total, 0)
    aligned = tl.cdiv(counts, routing.align) * routing.align
    ends = tl.cumsum(aligned, 0)
    next_rows = (ends - aligned)[None, :] + tl.cumsum(total, 0) - total + before
    for first in range(0, run, BLOCK):
        at, present = _own_run(call, routing, first, BLOCK)
        cells, mask = _cells(routing, tables.places, at, present, SOURCES)
        hot = _one_hot(cells, mask, EXPERTS)
        rows = tl.sum(hot * (next_rows[:, None, :] + tl.cumsum(hot, 1)), 2) - 1
        tl.debug_barrier()  # several warps may have read a cell
        tl.store(cells, rows, mask=mask)
        next_rows += tl.sum(hot, 1)
    each = tl.arange(0, EXPERTS)
    written = (each < routing.own_experts) & (call.program == 0)
    tl.store(tables.offsets + each, tl.where(ok & tallied, ends, 0), written)  # a fault leaves no rows
    tl.store(tables.counts + each, tl.where(ok & tallied, counts, 0), written)


@triton.jit
def _begin(peers, launch_token, routing):
    if routing.tokens > routing.capacity:
        fail(peers, layout.TOO_MANY_TOKENS, 0, routing.capacity, routing.tokens)
    return begin(peers, launch_token)


@kernel
def tilewire_moe_route(
    ids,
    owners,
    places,
    offsets,
    counts,
    tallies,
    workspace,
    routing,
    peers,
    launch_token: tl.int64,
    SOURCES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOT_BLOCK: tl.constexpr,
):
    """Step i + 1 says that round i's ids can be read, and that round i - 1's have been."""
    call = _begin(peers, launch_token, routing)
    sources, within = tl.minimum(tl.arange(0, padded(SOURCES))[:, None], SOURCES - 1), tl.arange(0, BLOCK)
    ok, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for round in range(tl.where(ok, tl.cdiv(routing.run, BLOCK), 0)):
        at, present = _own_run(call, routing, round * BLOCK, BLOCK)
        staged = slot_of(call, workspace, round, BLOCK)
        tl.store(staged + within, _read_ids(call, routing, ids, owners, at, present), mask=present)
        signal_peers(call, round + 1)
        ok &= wait_peers(call, round + 1)
        cells, mask = _cells(routing, places, at, present, SOURCES)
        _keep_ours(
            call, routing, cells, mask, tl.load(remote(staged, sources, peers) + within[None, :], mask)
        )
    _place(call, routing, Tables(owners, places, offsets, counts, tallies), ok, SOURCES, EXPERTS, HOT_BLOCK)
    finish(call, places, SOURCES * routing.capacity * routing.top_k)


@kernel
def tilewire_moe_route_low_latency(
    ids,
    owners,
    places,
    offsets,
    counts,
    tallies,
    buffers,
    routing,
    peers,
    launch_token: tl.int64,
    SOURCES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOT_BLOCK: tl.constexpr,
    CAPACITY: tl.constexpr,
):
    """An id, plus one, travels as a packet. With one source, only this rank's own are placed."""
    call = _begin(peers, launch_token, routing)
    sources = tl.minimum(tl.arange(0, padded(SOURCES))[:, None], SOURCES - 1)
    start_relaxed_handshake(call)
    for first in range(0, routing.run, BLOCK):
        at, present = _own_run(call, routing, first, BLOCK)
        cells, mask = _cells(routing, places, at, present, SOURCES)
        expert = _read_ids(call, routing, ids, owners, at, present)[None, :]
        if SOURCES == 1:
            _keep_ours(call, routing, cells, mask, expert)
        else:
            inboxes = row_of(call, remote(buffers, sources, peers), call.me, CAPACITY)
            send(call, inboxes + at[None, :], expert + 1, mask)
    ok = end_relaxed_handshake(call)
    if SOURCES > 1:
        for first in range(0, routing.run, BLOCK):
            at, present = _own_run(call, routing, first, BLOCK)
            cells, mask = _cells(routing, places, at, present, SOURCES)
            arrived, theirs = receive(call, row_of(call, buffers, sources, CAPACITY) + at[None, :], mask & ok)
            ok &= arrived
            _keep_ours(call, routing, cells, mask, theirs.to(tl.int32) - 1)
    _place(call, routing, Tables(owners, places, offsets, counts, tallies), ok, SOURCES, EXPERTS, HOT_BLOCK)
    retire(call)
