"""How a kernel gives up.

The first program of a rank to fail latches FAULTED, fills in the rank's report and sets the abort flag that
all ranks share. From then on that rank's waits fall through and its signals are withheld, so a peer sees
the abort flag in place of "ready" and never reads data that a failed wait let through.
"""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.memory import linear_program_id, pointee, word
from tilewire.language.target import atomic_load, atomic_store, backend, clock, first_thread, nap, uniform

# How a wait stands. Threads may judge differently, and the largest verdict holds for all.
ARRIVED = tl.constexpr(0)
WAITING = tl.constexpr(1)
OUT_OF_TIME = tl.constexpr(2)
ABORTED = tl.constexpr(3)

_POLLS_PER_CLOCK = tl.constexpr(16)
_LOOK_PERIOD_BITS = tl.constexpr(25)  # the abort flag lies across PCIe, so read it every 2**25 ns: 34 ms


@triton.jit
def healthy(peers):
    """Whether no program of this rank has given up. Threads may differ: branch on `uniform(...)` of it."""
    return atomic_load(word(peers, layout.FAULTED), True, "relaxed", "gpu") == 0


@triton.jit
def _latch(peers):
    """Mark this rank as faulted; true for the first program to do so."""
    return tl.atomic_xchg(word(peers, layout.FAULTED), 1, sem="relaxed", scope="gpu") == 0


@triton.jit
def _abort(peers, fault, flag, wanted, seen):
    report = pointee(peers, layout.REPORT)
    tl.store(report + layout.PROGRAM, linear_program_id())
    tl.store(report + layout.FLAG, flag)
    tl.store(report + layout.WANTED, wanted)
    tl.store(report + layout.SEEN, seen)
    tl.debug_barrier()
    atomic_store(report + layout.FAULT, fault, True, "release", "sys")
    atomic_store(pointee(peers, layout.ABORT_FLAG), 1, True, "release", "sys")


@triton.jit
def fail(peers, fault, flag, wanted, seen):
    """Give up, and tell the host and every peer why."""
    if _latch(peers):
        _abort(peers, fault, flag, wanted, seen)


@triton.jit
def give_up(peers, verdict, flag, wanted, seen, late):
    """End a wait whose `late` flags did not come. A timeout reports the first of them."""
    if _latch(peers) & (verdict == OUT_OF_TIME):
        offset = flag.to(tl.int64) - tl.load(word(peers, layout.HEADER))
        first = tl.min(tl.where(late, offset, 2**63 - 1))
        chosen = late & (offset == first)
        its_wanted = tl.max(tl.where(chosen, wanted.to(tl.int64), -(2**63)))
        its_seen = tl.max(tl.where(chosen, seen.to(tl.int64), -(2**63)))
        _abort(peers, layout.TIMED_OUT, first, its_wanted, its_seen)


@triton.jit
def _look_to_the_host(peers):
    """Latch the abort flag. Also say how far this rank has got, so that the watchdog can see a peer that
    stopped short of it. The GPU serves accesses to one host address one by one, so one thread makes them."""
    mine = first_thread()
    sequence = atomic_load(word(peers, layout.SEQUENCE), mine, "relaxed", "gpu")
    launches = tl.load(word(peers, layout.EPOCH))
    calls = (sequence + 2**layout.SEQUENCE_BITS - 1) >> layout.SEQUENCE_BITS
    atomic_store(pointee(peers, layout.REPORT) + layout.BEGUN, launches, mine, "relaxed", "sys")
    atomic_store(pointee(peers, layout.REPORT) + layout.BEGUN + 1, calls, mine, "relaxed", "sys")
    aborted = atomic_load(pointee(peers, layout.ABORT_FLAG), mine, "relaxed", "sys")
    atomic_store(word(peers, layout.FAULTED), 1, aborted != 0, "relaxed", "gpu")


@triton.jit
def back_off(peers, polls, since, looks):
    """This thread's verdict if the flags are still late after `polls` polls, and the new `since` and `looks`.

    `since` is when the wait became a long one, and `looks` counts its periods; pass 0 for both at first. The
    interpreter pauses between polls for so long that it reads the clock each time.
    """
    STRIDE: tl.constexpr = 1 if backend() == "cpu" else _POLLS_PER_CLOCK
    verdict = tl.cast(WAITING, tl.int32)
    if polls >= STRIDE:
        nap()
        if polls % STRIDE == 0:
            now = uniform(clock()) if backend() == "hip" else clock()  # there, a look holds barriers
            since = tl.where(since == 0, now, since)
            periods = ((now - since) >> _LOOK_PERIOD_BITS).to(tl.int32)
            if (periods != looks) | (backend() == "cpu"):
                _look_to_the_host(peers)
            looks = periods
            verdict = tl.where(now - since > tl.load(word(peers, layout.TIMEOUT_NS)), OUT_OF_TIME, verdict)
            verdict = tl.where(healthy(peers), verdict, ABORTED)
    return verdict, since, looks
