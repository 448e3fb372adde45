"""Follows happens-before through one rank of one world: programs, launches, streams and the host."""

import functools
import mmap
import random
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tilewire.interpreter.checker.accesses import Accesses, Thread
from tilewire.interpreter.checker.clocks import BEGINNING, Clock, Slots, advance, join
from tilewire.interpreter.checker.deadlock import Deadlocks
from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.checker.report import Reporter
from tilewire.interpreter.checker.shadow import Shadow
from tilewire.interpreter.core import sites
from tilewire.interpreter.core.access import Access
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.work import Program, Waiter, Work
from tilewire.language import layout

_EPOCH: int = layout.EPOCH.value
_PROGRESS: int = layout.PROGRESS.value
_DISTANCES: int = layout.DISTANCES.value


@dataclass
class _Run:
    """A piece of work. Another world's has one too, since it carries the order of its stream."""

    start: Clock
    end: Clock
    is_checked: bool = False  # by this checker
    launch: int = 0
    origin: sites.Site = ()


class Checker:
    """The scheduler's observer. As on a GPU, the host follows a launch only once it has synchronised."""

    def __init__(self, heap: HeapMap, check: Check, memory: mmap.mmap, fd: int) -> None:
        self.heap, self._check, self._rank = heap, check, heap.rank
        self._shadow = Shadow(memory, fd, heap.rank, heap.ranks)
        self._reporter = Reporter(self._shadow, check, heap)
        self._accesses = Accesses(heap, self._shadow, self._reporter)
        self._deadlocks = Deadlocks(self._shadow, heap.rank)
        self._wrote_to_heap = False
        self._slots = Slots(heap.rank, heap.ranks)
        self._random = None if check.seed is None else random.Random(f"{check.seed} {heap.rank}")
        self._host = self._finished = BEGINNING  # what the host has waited for, and all that has run
        self._runs: weakref.WeakKeyDictionary[Work, _Run] = weakref.WeakKeyDictionary()
        self._threads: dict[Program, Thread] = {}
        self._launches: Counter[str] = Counter()
        self._storages: dict[int, weakref.ref[object]] = {}
        self._dropped: deque[tuple[int, int]] = deque()  # appended to from any thread

    def submitted(self, work: Work) -> None:
        self._runs[work] = run = _Run(self._host, self._host)
        self._forget_dropped_tensors()
        if work.on_access is not None or self.heap not in scheduler.heaps_of(work):
            return
        work.on_access, run.is_checked = self._access, True
        self._notice_tensors(work)
        if work.is_kernel:
            self._launches[work.name] += 1
            run.launch, work.resident_limit = self._launches[work.name], self._check.resident_programs
        else:
            run.origin = sites.host_site()
        if self._random:
            work.order = self._random.sample(range(work.size), work.size)
            work.priority = self._random.random()

    def started(self, program: Program) -> None:
        work = program.work
        run = self._runs.setdefault(work, _Run(BEGINNING, BEGINNING))
        if work.started == 1:
            run.start = run.end = self._after(run.start, work.after)
        if run.is_checked:
            self._threads[program] = Thread(program, run.launch, run.origin, *self._slots.take(run.start))

    def _access(self, access: Access, perform: Callable[[], None] | None) -> None:
        if self._is_bookkeeping(access):
            if perform:
                perform()
            return
        thread = self._threads[scheduler.program]
        self._accesses.check(thread, access, perform)
        if access.mode.writes and any(segment.heap for segment in access.segments):
            self._wrote_to_heap = True
        if access.mode.releases:
            thread.clock = advance(thread.clock, thread.component)
            # Others would otherwise see only the last of a program's signals, which orders the most.
            if self._random and self._random.random() < 0.5:
                scheduler.pause([], timeout_s=0)

    def finished(self, program: Program) -> None:
        if thread := self._threads.pop(program, None):
            self._slots.give_back(thread.component, thread.clock)
            run = self._runs[program.work]
            run.end = join(run.end, thread.clock)
            self._finished = join(self._finished, thread.clock)

    def synchronized(self, works: Sequence[Work] | None) -> None:
        if works is None:
            self._host = join(self._host, self._finished)
            self._accesses.private.forget_before(self._host)
        else:
            self._host = self._after(self._host, works)

    def depart(self) -> tuple[Clock, bool]:
        self._deadlocks.enter_barrier()
        return self._host, not scheduler.queue

    def arrive(self, departures: Sequence[tuple[Clock, bool]]) -> None:
        for clock, _ in departures:
            self._host = join(self._host, clock)
        if all(nothing_queued for _, nothing_queued in departures):
            self._shadow.forget_before(self._host)

    def host_clock(self) -> Clock:
        return self._host

    def follow(self, clock: Clock) -> None:
        self._host = join(self._host, clock)

    def idle(self, paused: Sequence[Waiter], unstarted: int, was_busy: bool) -> None:
        if self.heap.has_faulted:  # a deadlock would only hide the cause
            return
        # A program that only looks at the clock makes no progress, or many of them would never seem stuck.
        if was_busy or self._wrote_to_heap:
            self._wrote_to_heap = False
            self._deadlocks.made_progress()
        if all(waiter.stuck for waiter in paused) and (
            waits := self._deadlocks.idle(lambda: self._reporter.waits(paused, unstarted))
        ):
            raise self.heap.fault(self._reporter.deadlock(waits))

    def _is_bookkeeping(self, access: Access) -> bool:
        """Most accesses are to words of the table that are constant, or are relaxed counters."""
        word = (access.addresses.item(0) - self.heap.table) // 8
        return (
            0 <= word < _DISTANCES + self.heap.ranks and word != _EPOCH and not _PROGRESS <= word < _DISTANCES
        )

    def _after(self, clock: Clock, works: Sequence[Work]) -> Clock:
        for work in works:
            if run := self._runs.get(work):
                clock = join(clock, run.end)
        return clock

    def has_seen(self, tensor: torch.Tensor) -> bool:
        """Whether a kernel or a copy has used its storage, which a GPU would therefore hold."""
        return id(tensor.untyped_storage()) in self._storages

    # torch gives a dropped tensor's memory to the next one, on whatever stream. That is no race.

    def _notice_tensors(self, work: Work) -> None:
        for _, tensor in work.tensors:
            storage = tensor.untyped_storage()
            if (key := id(storage)) not in self._storages:
                span = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
                self._storages[key] = weakref.ref(storage, functools.partial(self._drop, key, span))

    def _drop(self, key: int, span: tuple[int, int], _: object) -> None:
        del self._storages[key]
        self._dropped.append(span)

    def _forget_dropped_tensors(self) -> None:
        while self._dropped:
            self._accesses.private.forget_bytes(*self._dropped.popleft())
