"""How a kernel gives up.

The first program of a rank to fail latches FAULTED, fills in the rank's report and raises the alarm that
all ranks share. From then on that rank's waits fall through and its signals are withheld, so a peer sees
the alarm in place of "ready" and never reads data that a failed wait let through.
"""

import triton
import triton.language as tl

from tilewire.language import _layout as layout
from tilewire.language._memory import linear_program_id, pointee, word
from tilewire.language._target import atomic_load, atomic_store, backend, clock, emulate, nap, uniform

# The alarm lies across PCIe, so a GPU looks at it about once a millisecond. The interpreter pauses for
# longer than that at each poll.
_POLLS_PER_LOOK = tl.constexpr(1024)
_EAGER_POLLS = tl.constexpr(8)


@triton.jit
def healthy(peers):
    """Whether no program of this rank has given up. Threads may differ: branch on `uniform(...)` of it."""
    return atomic_load(word(peers, layout.FAULTED), True, "relaxed", "gpu") == 0


@triton.jit
def _latch(peers):
    """Mark this rank as faulted; true for the first program to do so."""
    return tl.atomic_xchg(word(peers, layout.FAULTED), 1, sem="relaxed", scope="gpu") == 0


@triton.jit
def fail(peers, FAULT: tl.constexpr, flag, wanted, seen):
    """Give up, and tell the host and every peer why."""
    if _latch(peers):
        report = pointee(peers, layout.REPORT)
        tl.store(report + layout.PROGRAM, linear_program_id())
        tl.store(report + layout.FLAG, flag)
        tl.store(report + layout.WANTED, wanted)
        tl.store(report + layout.SEEN, seen)
        tl.debug_barrier()
        atomic_store(report + layout.FAULT, FAULT, True, "release", "sys")
        atomic_store(pointee(peers, layout.ALARM), 1, True, "release", "sys")
    tl.debug_barrier()


@triton.jit
def _time_out(peers, flag, wanted, seen, late):
    address = flag.to(tl.int64)
    first = tl.min(tl.where(late, address, 2**63 - 1))
    chosen = late & (address == first)
    wanted = tl.max(tl.where(chosen, wanted.to(tl.int64), -(2**63)))
    seen = tl.max(tl.where(chosen, seen.to(tl.int64), -(2**63)))
    fail(peers, layout.TIMED_OUT, first - tl.load(word(peers, layout.HEADER)), wanted, seen)


@triton.jit
def _note_stall(peers):
    """Tell the watchdog how far this rank has got, so that it can see a peer that stopped short of it."""
    tickets = atomic_load(word(peers, layout.TICKETS), True, "relaxed", "gpu")
    begun = tl.load(word(peers, layout.EPOCH)) + ((tickets + 2**layout.TICKET_BITS - 1) >> layout.TICKET_BITS)
    atomic_store(pointee(peers, layout.REPORT) + layout.STALLED_IN, begun, True, "relaxed", "sys")


@triton.jit
def keep_waiting(peers, polls, since, flag, wanted, seen, late):
    """Call after each poll that found `late` flags; returns whether to poll again, and the new `since`.

    `polls` counts from 0. `since` is when the wait became a long one: pass 0 at first.
    """
    again = tl.cast(True, tl.int1)
    if backend() == "cpu":
        if uniform(healthy(peers)):
            emulate("pause", flag, wanted, seen, late)
        look = again
    else:
        if polls >= _EAGER_POLLS:
            nap()
        look = polls % _POLLS_PER_LOOK == _POLLS_PER_LOOK - 1
    if look | (polls == _EAGER_POLLS):
        again = uniform(healthy(peers))
    if look & again:
        now = uniform(clock())
        since = tl.where(since == 0, now, since)
        _note_stall(peers)
        if uniform(atomic_load(pointee(peers, layout.ALARM), True, "relaxed", "sys")) != 0:
            _latch(peers)
            again = False
        elif now - since > tl.load(word(peers, layout.TIMEOUT_NS)):
            _time_out(peers, flag, wanted, seen, late)
            again = False
    return again, since
