"""Checks each access against the history: what it acquires, whether it races, and what it releases."""

import mmap
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

import numpy as np

from tilewire.interpreter.checker.clocks import Clock, join
from tilewire.interpreter.checker.footprint import Footprint
from tilewire.interpreter.checker.history import History
from tilewire.interpreter.checker.log import Log, Record
from tilewire.interpreter.checker.report import Reporter
from tilewire.interpreter.checker.shadow import Shadow
from tilewire.interpreter.core import sites
from tilewire.interpreter.core.access import Access, Segment
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.modes import (
    CODES,
    CONFLICTS,
    CONFLICTS_WITHOUT_ATOMICS,
    LOAD,
    SYNCHRONISES,
    Mode,
)
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.core.work import Program

_FLAG_LANES = 64  # an atomic with more lanes is taken to carry data, unless it waits or only releases
_MOST_COUNTS = 1024


class _Place(NamedTuple):
    history: History
    base: int  # the address from which the history's offsets count
    addresses: Array
    footprint: Footprint


class _Gather(NamedTuple):
    """A scattered load. No write has touched its bytes since, or that write would have raced with it."""

    access: Access
    places: list[_Place]

    def is_repeated_by(self, access: Access) -> bool:
        return access.size == self.access.size and np.array_equal(access.addresses, self.access.addresses)


@dataclass
class Thread:
    """A running program."""

    program: Program
    launch: int  # of its kernel, from 1; 0 for other work
    origin: sites.Site  # of other work
    component: int
    clock: Clock
    # By the writer's component: a write of a flag, and a read of it that did not acquire.
    missed: dict[int, tuple[Record, Record]] = field(default_factory=dict)
    gather: _Gather | None = None  # its last, unless it has made an atomic since


class Accesses:
    def __init__(self, heap: HeapMap, shadow: Shadow, reporter: Reporter) -> None:
        self.private = History(mmap.mmap(-1, History.NBYTES, mmap.MAP_PRIVATE), 0, heap.ranks)
        self._heap, self._shadow, self._reporter = heap, shadow, reporter
        self._site_numbers: dict[Hashable, int] = {}
        self._kept_code: list[CodeType] = []  # so that no id in those keys is used again

    def check(self, thread: Thread, access: Access, perform: Callable[[], None] | None) -> None:
        """An atomic brings `perform`, so that memory and its history change in one step."""
        site, heap = self._site_number(thread), self._heap
        owners = [segment.owner for segment in access.segments if segment.heap is heap]
        gather = None if access.mode.sem else thread.gather
        repeats = gather is not None and gather.is_repeated_by(access)
        places = (
            gather.places
            if gather and repeats
            else [self._place(access, segment) for segment in access.segments]
        )
        is_gather = access.mode == LOAD and not places[0].footprint.ranges
        thread.gather = _Gather(access, places) if is_gather else gather
        if owners:
            self._shadow.lock(min(owners), max(owners))
        try:
            if perform:
                perform()
            if repeats:
                for place in places:
                    self._search_reads(thread, access.mode, place, site)
            else:
                self._synchronise_and_search(thread, access, places, site)
            for place in places:
                self._record(thread, access, place, site)
                if repeats and access.mode.writes:  # whatever would race with the gather races with this
                    place.history.reads.retire(place.footprint, _new_record(thread, LOAD, site), thread.clock)
        finally:
            if owners:
                self._shadow.unlock()

    def _synchronise_and_search(
        self, thread: Thread, access: Access, places: list[_Place], site: int
    ) -> None:
        mode, clock = access.mode, thread.clock
        concurrent_writes = [place.history.writes.concurrent(place.footprint, clock) for place in places]
        if mode.sem and mode.kind != "store":
            for place, concurrent in zip(places, concurrent_writes, strict=True):
                self._acquire(thread, access, place, concurrent, site)
        for place, concurrent in zip(places, concurrent_writes, strict=True):
            writes = place.history.writes
            concurrent = concurrent if thread.clock is clock else writes.unordered(concurrent, thread.clock)
            self._look_for_race(thread, mode, place, writes, concurrent, site)
            self._search_reads(thread, mode, place, site)

    def _search_reads(self, thread: Thread, mode: Mode, place: _Place, site: int) -> None:
        if mode.writes:
            reads = place.history.reads
            self._look_for_race(
                thread, mode, place, reads, reads.concurrent(place.footprint, thread.clock), site
            )

    def _place(self, access: Access, segment: Segment) -> _Place:
        history, base = self.private, 0
        if segment.heap is self._heap:
            history, base = self._shadow.histories[segment.owner], self._heap.bases[segment.owner]
        if segment.addresses.size == 1:
            low = segment.addresses.item() - base
            footprint = Footprint(low, low + access.size, *access.rows or ())
        else:
            footprint = Footprint.of(segment.addresses.view(np.int64) - base, access.size)
        return _Place(history, base, segment.addresses, footprint)

    def _acquire(self, thread: Thread, access: Access, place: _Place, concurrent: Array, site: int) -> None:
        history, footprint = place.history, place.footprint
        is_flag = access.wanted is not None or (bool(footprint.ranges) and _is_on_flags(access))
        if not (access.mode.acquires or is_flag):
            return
        if access.wanted is not None:
            assert access.found is not None
            if (access.found - access.wanted < 0).any():  # with other timing, this poll would not be made
                return
            rest = [
                a for a in set(place.addresses.tolist()) if not self._rewind(thread, access, place, a, site)
            ]
            if not rest:
                return
            footprint = Footprint.of(np.array(rest) - place.base, access.size)
            concurrent = history.writes.unordered(concurrent, thread.clock)
        if not concurrent.size:
            return
        log = history.writes
        synchronises = log.related(concurrent, SYNCHRONISES[CODES[access.mode]], self._heap.rank)
        thread.clock = history.acquire(concurrent[synchronises], footprint, thread.clock)
        if is_flag and not synchronises.all():
            read = _new_record(thread, access.mode, site)
            for write in log.read(log.touching(concurrent[~synchronises], footprint)[-_FLAG_LANES:]):
                thread.missed[write.component] = write, read

    def _rewind(self, thread: Thread, access: Access, place: _Place, address: int, site: int) -> bool:
        """Let a wait see the first signal that satisfies it, as it would have with other timing.

        A later signal orders more, such as the next round's write before this round's read.
        """
        assert access.wanted is not None and access.found is not None
        lanes, sign = access.addresses == address, 1 << 8 * access.size - 1
        wanted = access.wanted[lanes].tolist()
        for signal in place.history.visible_signals(address - place.base, thread.clock):
            if not any((signal.value - value) & sign for value in wanted):
                same_rank = signal.component % self._heap.ranks == self._heap.rank
                access.found[lanes] = signal.value
                if SYNCHRONISES[CODES[access.mode], signal.mode, int(same_rank)]:
                    thread.clock = join(thread.clock, place.history.released(signal.released))
                elif signal.tick:
                    thread.missed[signal.component] = signal, _new_record(thread, access.mode, site)
                return True
        return False

    def _look_for_race(
        self, thread: Thread, mode: Mode, place: _Place, log: Log, concurrent: Array, site: int
    ) -> None:
        footprint = place.footprint
        if concurrent.size and mode.sem:  # a plain access conflicts with them all
            conflicts = CONFLICTS if self._heap.has_remote_atomics else CONFLICTS_WITHOUT_ATOMICS
            concurrent = concurrent[log.related(concurrent, conflicts[CODES[mode]], self._heap.rank)]
        # After a fault waits fall through, and a race would hide the cause.
        if (
            concurrent.size
            and not self._heap.has_faulted
            and (racing := log.touching(concurrent, footprint)).size
        ):
            old, new = log.read(racing)[0], _new_record(thread, mode, site)
            missed = thread.missed.get(old.component)
            missed = missed if missed and missed[0].tick >= old.tick else None
            address = place.base + log.first_shared(racing[0], footprint)
            raise self._heap.fault(self._reporter.race(address, old, new, missed))

    def _record(self, thread: Thread, access: Access, place: _Place, site: int) -> None:
        history, mode, footprint = place.history, access.mode, place.footprint
        record = _new_record(thread, mode, site)
        if _is_signal(access, history):
            for address, change in _changes(access, place.addresses).items():
                low = address - place.base
                history.log_signal(record._replace(low=low, high=low + access.size), *change, thread.clock)
        elif mode.writes:
            history.signals.forget_bytes(footprint.low, footprint.high)
        # Whoever reads a plain store follows it, and so all that it overwrote, or else races with it.
        if mode.kind == "store" and mode.sem:
            history.overwrite(footprint)
        if mode.releases:
            record = record._replace(released=history.release(thread.clock))
        (history.writes if mode.writes else history.reads).add(footprint, record, thread.clock)

    def _site_number(self, thread: Thread) -> int:
        # Code objects are slow to hash, and line numbers slow to find.
        name, calls = thread.program.work.name, sites.kernel_frames()
        key = name, thread.origin, *[(id(call.f_code), call.f_lasti) for call in calls]
        if key not in self._site_numbers:
            text = name + sites.describe(thread.origin or sites.kernel_site())
            self._site_numbers[key] = self._shadow.publish_site(text)
            self._kept_code += [call.f_code for call in calls]
        return self._site_numbers[key]


def _is_on_flags(access: Access) -> bool:
    return access.addresses.size <= _FLAG_LANES or access.wanted is not None or access.mode.sem == "release"


def _is_signal(access: Access, history: History) -> bool:
    """Whether a wait can be shown this very write, and what it would then acquire can be told."""
    mode, lanes = access.mode, access.addresses.size
    if access.left is None or access.left.dtype.kind != "i" or not _is_on_flags(access):
        return False
    if mode.kind == "store":
        return True
    # A sum of data looks like a counter, and each of its elements would keep a clock.
    has_room = history.signals.records.shape[1] + lanes <= _MOST_COUNTS
    return mode.releases_to_all and (lanes == 1 or mode.sem == "release") and has_room


def _changes(access: Access, flags: Array) -> dict[int, tuple[int, int]]:
    """What each of `flags` held before the access and after it."""
    assert access.found is not None and access.left is not None
    changes: dict[int, tuple[int, int]] = {}
    lanes = zip(access.addresses.tolist(), access.found.tolist(), access.left.tolist(), strict=True)
    for address, before, after in lanes:
        changes.setdefault(address, (before, after))
    return {address: changes[address] for address in flags.tolist()}


def _new_record(thread: Thread, mode: Mode, site: int) -> Record:
    """With no bytes yet."""
    component, tick, program = thread.component, thread.clock.item(thread.component), thread.program.index
    return Record(0, 0, 0, 0, CODES[mode], component, tick, 0, site, thread.launch, program)
