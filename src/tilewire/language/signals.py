"""The signalling protocol: a release store of a growing number, and a bounded spin that acquires it."""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.faults import ARRIVED, WAITING, back_off, fail, give_up, healthy
from tilewire.language.memory import linear_program_id, pointee, rank, remote, size, word
from tilewire.language.spans import now, record_wait
from tilewire.language.target import (
    atomic_load,
    atomic_store,
    backend,
    emulate,
    fence_descriptor_loads,
    finish_descriptor_stores,
    one_per_thread,
)

_SET = tl.constexpr("set")  # Triton 3.6 cannot take a bare string as a default


@triton.jit
def release(flag, value, mask, SCOPE: tl.constexpr):
    """Store `value` after everything that any thread of this program has written."""
    flag, value, mask = one_per_thread(flag, value, mask)
    tl.debug_barrier()
    atomic_store(flag, value, mask, "release", SCOPE)


@triton.jit
def _is_late(seen, value, TAGGED: tl.constexpr):
    return (seen ^ value) >> 32 != 0 if TAGGED else seen - value < 0


@triton.jit
def spin(
    flag,
    value,
    mask,
    peers,
    SEM: tl.constexpr,
    SCOPE: tl.constexpr,
    TAGGED: tl.constexpr,
    SPAN: tl.constexpr = None,
):
    """Poll until every flag has reached `value`; returns whether they did, and what they held.

    A `TAGGED` flag is 64 bits: data in the lower half, and in the upper a tag that must equal `value`'s.
    The blocks have at least one element for each thread, as after `one_per_thread`. `SPAN` names the wait
    in a trace.
    """
    if backend() == "cpu" and not TAGGED:
        emulate("expect", flag, value)
    verdict, polls, since, looks = tl.cast(WAITING, tl.int32), 0, tl.cast(0, tl.int64), 0
    seen, start = tl.zeros_like(value), 0 if SPAN is None else now(peers)
    while verdict == WAITING:
        if_late, since, looks = back_off(peers, polls, since, looks)
        seen = atomic_load(flag, mask, SEM, SCOPE)
        late = mask & _is_late(seen, value, TAGGED)
        verdict = tl.max(tl.where(late, if_late, ARRIVED))
        polls += 1
        if backend() == "cpu":  # noqa: SIM102 (the outer test is made at compile time)
            if verdict == WAITING:
                emulate("pause", flag, value, seen, late)
    if verdict != ARRIVED:
        give_up(peers, verdict, flag, value, seen, mask & _is_late(seen, value, TAGGED))
    tl.debug_barrier()
    record_wait(peers, start, polls, SPAN)
    return verdict == ARRIVED, seen


@triton.jit
def reached(flag, value, mask, peers, SCOPE: tl.constexpr, SPAN: tl.constexpr = None):
    flag, value, mask = one_per_thread(flag, value, mask)
    arrived, _ = spin(flag, value, mask, peers, "acquire", SCOPE, False, SPAN)
    return arrived


@triton.jit
def signal(flag, value, peer, peers, op: tl.constexpr = _SET, mask=None):
    """Set `peer`'s symmetric int32 `flag` to `value`, or with `op="add"` add to it.

    Whoever sees the flag also sees everything that this program wrote before. `flag`, `value`, `peer` and
    `mask` are scalars or blocks that broadcast together. `op="add"` needs `world.has_atomics`. A rank
    that has faulted withholds its signals.
    """
    tl.static_assert(op == "set" or op == "add", 'tw.signal: op must be "set" or "add"')
    tl.static_assert(flag.dtype.element_ty == tl.int32, "tw.signal: flags must be int32")
    if op == "add":  # noqa: SIM102 (the outer test is made at compile time)
        if tl.load(word(peers, layout.HAS_ATOMICS)) == 0:
            fail(peers, layout.NEEDS_ATOMICS, 0, 0, 0)
    send = healthy(peers)
    if mask is not None:
        send = send & mask
        peer = tl.where(mask, peer, rank(peers))  # masked lanes may name ranks that do not exist
    finish_descriptor_stores()
    if op == "add":
        flag, value, send = one_per_thread(remote(flag, peer, peers), value, send)
        tl.debug_barrier()
        tl.atomic_add(flag, value, mask=send, sem="release", scope="sys")
    else:
        release(remote(flag, peer, peers), value, send, "sys")


@triton.jit
def wait(flag, value, peers, mask=None):
    """Wait until each of this rank's int32 flags has `flag - value >= 0`; the whole program acquires.

    The difference is signed, so flags may wrap around. `flag`, `value` and `mask` are scalars or blocks
    that broadcast together. Returns False if it gave up, at the world's timeout or after another fault.
    """
    tl.static_assert(flag.dtype.element_ty == tl.int32, "tw.wait: flags must be int32")
    arrived = reached(flag, value, True if mask is None else mask, peers, "sys")
    fence_descriptor_loads()
    return arrived


@triton.jit
def barrier(peers):
    """Wait for the programs that have this program's id on every rank; returns False if it gave up.

    Each sees what the others wrote before. The grid may hold up to 16,384 programs.
    """
    # Rank r alone writes flag [program, r] on each rank. The count only grows, so a rank that is already
    # in the next barrier still satisfies this one.
    program = linear_program_id()
    arrived = program < layout.MAX_BARRIER_PROGRAMS
    if arrived:
        passed = word(peers, layout.BARRIERS_PASSED) + program
        count = tl.load(passed) + 1
        me, ranks = rank(peers), size(peers)
        everyone = tl.arange(0, layout.MAX_RANKS)
        flags = pointee(peers, layout.HEADER) + layout.BARRIER_FLAGS + program * ranks
        finish_descriptor_stores()
        theirs = remote(flags + me, tl.minimum(everyone, ranks - 1), peers)
        release(theirs, count, (everyone < ranks) & healthy(peers), "sys")
        tl.store(passed, count)
        arrived = reached(flags + everyone, count, everyone < ranks, peers, "sys")
        fence_descriptor_loads()
    else:
        fail(peers, layout.GRID_TOO_LARGE, 0, layout.MAX_BARRIER_PROGRAMS, program)
    return arrived
