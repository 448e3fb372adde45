"""Follows happens-before through one rank of one world, and holds each access against the history."""

import mmap
import random
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilewire.interpreter import _sites as sites
from tilewire.interpreter._check import Check
from tilewire.interpreter._checker._clocks import BEGINNING, Clock, Slots, advance, join, read
from tilewire.interpreter._checker._deadlock import Deadlocks
from tilewire.interpreter._checker._footprint import Footprint
from tilewire.interpreter._checker._history import COMB, COMPONENT, MODE, RELEASED, TICK, History, Record
from tilewire.interpreter._checker._report import Reporter
from tilewire.interpreter._checker._shadow import Shadow
from tilewire.interpreter._floats import Array
from tilewire.interpreter._modes import CODES, CONFLICTS, MODES, SYNCHRONISES, Mode
from tilewire.interpreter._scheduler import Program, Sleeper, Work, scheduler

if TYPE_CHECKING:
    from tilewire.interpreter._access import Piece
    from tilewire.interpreter._heap import Heap

_FLAG_LANES = 64  # a wider atomic is taken to be data, when looking for the cause of a race


@dataclass
class _Run:
    """A piece of work, as the checker sees it."""

    start: Clock
    end: Clock
    launch: int = 0  # counts this rank's kernels; 0 for other work
    origin: sites.Site = ()  # of other work


@dataclass
class _Thread:
    """A running program."""

    run: _Run
    component: int
    clock: Clock
    missed: dict[int, tuple[Record, Record]] = field(default_factory=dict)  # by the writer's component


class Checker:
    def __init__(self, heap: "Heap", check: Check, memory: mmap.mmap, fd: int) -> None:
        self._heap, self._check = heap, check
        self._rank, self._ranks = heap.rank, heap.ranks
        self._shadow = Shadow(memory, fd, heap.rank, heap.ranks)
        self._private = History(mmap.mmap(-1, History.NBYTES, mmap.MAP_PRIVATE), 0, heap.ranks)
        self._reporter = Reporter(self._shadow, check, heap.rank, heap.name_address)
        self._deadlocks = Deadlocks(self._shadow, heap.rank)
        self._slots = Slots(heap.rank, heap.ranks)
        self._random = None if check.seed is None else random.Random(f"{check.seed} {heap.rank}")
        self._host = self._finished = BEGINNING  # what the host has waited for, and all that has run
        self._runs: weakref.WeakKeyDictionary[Work, _Run] = weakref.WeakKeyDictionary()
        self._threads: dict[Program, _Thread] = {}
        self._launches = 0
        self._site_numbers: dict[tuple[str, sites.Site], int] = {}
        self._storages: dict[int, weakref.ref[object]] = {}
        self._dropped: deque[tuple[int, int]] = deque()  # appended to by finalizers, from any thread

    # The order of work

    def submitted(self, work: Work) -> None:
        self._runs[work] = run = _Run(self._host, self._host)
        self._forget_dropped_tensors()
        if work.checker is not None or not self._heap.concerns(work):
            return
        work.checker = self
        self._notice_tensors(work)
        if work.is_kernel:
            self._launches += 1
            run.launch, work.resident_limit = self._launches, self._check.resident_programs
        else:
            run.origin = sites.host_site()
        if self._random:
            work.order = self._random.sample(range(work.size), work.size)
            work.urgency = self._random.random()

    def started(self, program: Program) -> None:
        work = program.work
        run = self._runs.setdefault(work, _Run(BEGINNING, BEGINNING))
        if work.started == 1:
            run.start = run.end = self._after(run.start, work.after)
        if work.checker is self:
            self._threads[program] = _Thread(run, *self._slots.take(run.start))

    def finished(self, program: Program) -> None:
        if thread := self._threads.pop(program, None):
            self._slots.give_back(thread.component, thread.clock)
            thread.run.end = join(thread.run.end, thread.clock)
            self._finished = join(self._finished, thread.clock)

    def synchronized(self, works: Sequence[Work] | None) -> None:
        """The host has waited for `works`, or for everything."""
        if works is None:
            self._host = join(self._host, self._finished)
            self._private.forget_before(self._host)
        else:
            self._host = self._after(self._host, works)

    def depart(self) -> tuple[Clock, bool]:
        self._deadlocks.meet()
        return self._host, not scheduler.queue

    def arrive(self, departures: Sequence[tuple[Clock, bool]]) -> None:
        for clock, _ in departures:
            self._host = join(self._host, clock)
        if all(nothing_queued for _, nothing_queued in departures):
            self._shadow.lock(self._rank, self._rank)
            try:
                self._shadow.histories[self._rank].forget_before(self._host)
            finally:
                self._shadow.unlock()

    def idle(self, paused: Sequence[Sleeper], unstarted: int, first_look: bool) -> None:
        if first_look:
            self._deadlocks.took_turn()
        if all(sleeper.stuck for sleeper in paused) and (
            waits := self._deadlocks.idle(lambda: self._reporter.waits(paused, unstarted))
        ):
            raise self._heap.fault(self._reporter.deadlock(waits))

    def _after(self, clock: Clock, works: Sequence[Work]) -> Clock:
        for work in works:
            if run := self._runs.get(work):
                clock = join(clock, run.end)
        return clock

    # torch gives a dropped tensor's memory to the next one, on whatever stream. That is no race.

    def _notice_tensors(self, work: Work) -> None:
        for _, tensor in work.tensors:
            storage = tensor.untyped_storage()
            if (key := id(storage)) not in self._storages:
                span = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
                self._storages[key] = weakref.ref(storage, lambda _, k=key, s=span: self._drop(k, s))  # type: ignore[misc]

    def _drop(self, key: int, span: tuple[int, int]) -> None:
        del self._storages[key]
        self._dropped.append(span)

    def _forget_dropped_tensors(self) -> None:
        while self._dropped:
            self._private.forget_bytes(*self._dropped.popleft())

    # Accesses

    def access(self, pieces: Sequence["Piece"], size: int, perform: Callable[[], Mode]) -> None:
        """Let `perform` make an access and say of what mode it was, and check it, all in one step."""
        owners = [piece.owner for piece in pieces if piece.heap is self._heap]
        thread = self._threads[scheduler.program]
        site = self._site_number(thread)
        if owners:
            self._shadow.lock(min(owners), max(owners))
        try:
            mode = perform()
            places = [self._place(piece, size) for piece in pieces]
            if mode.sem and mode.kind != "store":
                for history, footprint, _ in places:
                    self._read_flags(thread, history, footprint, mode, site)
            for place in places:
                self._check_and_record(thread, *place, mode, site)
        finally:
            if owners:
                self._shadow.unlock()
        if mode.releases:
            thread.clock = advance(thread.clock, thread.component)
            # Otherwise a waiter would see only the last of a program's signals, which covers the most.
            if self._random and self._random.random() < 0.5:
                scheduler.pause([], patience_s=0)

    def refuse_remote_update(self, pieces: Sequence["Piece"], mode: Mode) -> None:
        for heap, owner, addresses in pieces:
            if not self._check.remote_atomics and heap is self._heap and owner != self._rank:
                thread = self._threads[scheduler.program]
                access = Record(0, 0, 0, 0, *self._details(thread, mode, self._site_number(thread)))
                raise self._heap.fault(self._reporter.remote_update(addresses.item(0), access))

    def _place(self, piece: "Piece", size: int) -> tuple[History, Footprint, int]:
        """The history that a piece belongs in, its bytes there, and the address from which those count."""
        addresses: Array = piece.addresses.view(np.int64)
        if piece.heap is not self._heap:
            return self._private, Footprint(addresses, size), 0
        base = self._heap.bases[piece.owner]
        return self._shadow.histories[piece.owner], Footprint(addresses - base, size), base

    def _related(self, relation: Array, mode: Mode, records: Array) -> Array:
        same_rank = (records[COMPONENT] % self._ranks == self._rank).view(np.uint8)
        related: Array = relation[CODES[mode]][records[MODE], same_rank]
        return related

    def _read_flags(
        self, thread: _Thread, history: History, footprint: Footprint, mode: Mode, site: int
    ) -> None:
        """Acquire what was released through these bytes."""
        is_flag = (footprint.stops - footprint.starts).sum() <= 8 * _FLAG_LANES
        if not (mode.acquires or is_flag):
            return
        writes = history.unordered(history.writes, footprint, thread.clock)
        if writes is None:
            return
        writes = writes[:, footprint.touches(writes[COMB])]
        acquired = self._related(SYNCHRONISES, mode, writes)
        for place in set(writes[RELEASED][acquired].tolist()) - {0}:
            thread.clock = join(thread.clock, history.released(place))
        if is_flag and not acquired.all():
            this = Record(0, 0, 0, 0, *self._details(thread, mode, site))
            for write in map(Record._make, writes[:, ~acquired][:, -_FLAG_LANES:].T.tolist()):
                thread.missed[write.component] = write, this

    def _check_and_record(
        self, thread: _Thread, history: History, footprint: Footprint, base: int, mode: Mode, site: int
    ) -> None:
        for log in (history.writes, history.reads) if mode.writes else (history.writes,):
            records = history.unordered(log, footprint, thread.clock)
            if records is None or not (conflicts := self._related(CONFLICTS, mode, records)).any():
                continue
            records = records[:, conflicts]
            for racing in records[:, footprint.touches(records[COMB])].T:
                old = Record._make(racing.tolist())
                new = Record(0, 0, 0, 0, *self._details(thread, mode, site))
                missed = thread.missed.get(old.component)
                missed = missed if missed and missed[0].tick >= old.tick else None
                address = base + footprint.first_shared(racing[COMB])
                raise self._heap.fault(self._reporter.race(address, old, new, missed))
        if mode.kind == "store":
            history.overwrite(footprint)
        released = history.release(thread.clock) if mode.releases else 0
        details = self._details(thread, mode, site, released)
        history.add(history.writes if mode.writes else history.reads, footprint, details, thread.clock)

    def _details(self, thread: _Thread, mode: Mode, site: int, released: int = 0) -> tuple[int, ...]:
        """The fields of a `Record` that follow its comb."""
        tick = thread.clock.item(thread.component)
        return CODES[mode], thread.component, tick, released, site, thread.run.launch, scheduler.program.index

    def _site_number(self, thread: _Thread) -> int:
        key = name, site = scheduler.program.work.name, thread.run.origin or sites.kernel_site()
        if key not in self._site_numbers:
            self._site_numbers[key] = self._shadow.publish_site(name + sites.describe(site))
        return self._site_numbers[key]
