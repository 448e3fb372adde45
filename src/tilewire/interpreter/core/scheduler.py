"""Runs programs one at a time, and switches to another when one has to wait.

A paused program keeps its stack, and so its thread. Only one thread runs at any moment; when it has nothing
to do, it chooses who is next and wakes or starts that thread. A launch in which nothing waits runs wholly on
the host's thread.
"""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from tilewire.errors import TilewireError
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.observer import Observer
from tilewire.interpreter.core.work import Program, Waiter, Watch, Work

_WAKE_AFTER_S = 0.05
_WAKE_AFTER_S_PER_PROGRAM = 0.02  # a look at the clock costs about 1 ms, so many programs take fewer each
_MAX_WAKE_AFTER_S = 1.0
_MIN_SLEEP_S, _MAX_SLEEP_S = 5e-5, 1e-2


class _Abandoned(BaseException):
    """Unwinds a paused program after another has raised."""


class Scheduler:
    program: Program  # the one that is running

    def __init__(self) -> None:
        self.queue: list[Work] = []
        self.heaps: list[HeapMap] = []  # of the open worlds
        self.observers: list[Observer] = []
        self.environment: AbstractContextManager[object] = nullcontext()  # in force while programs run
        self._paused: list[Waiter] = []
        self._awaited: Sequence[Work] = ()
        self._host: Waiter | None = None  # None while the host's thread is inside a program
        self._error: BaseException | None = None
        self._idle_since: float | None = None  # the longer nothing happens, the less often anyone looks

    @property
    def running(self) -> bool:
        return bool(self._awaited)

    def heaps_of(self, work: Work) -> list[HeapMap]:
        """The worlds that `work` may belong to: those of its arguments, or else all."""
        addresses = [tensor.data_ptr() for _, tensor in work.tensors]
        own = [heap for heap in self.heaps if heap.table in addresses or any(map(heap.holds, addresses))]
        return own or self.heaps

    def finish(self, works: Sequence[Work]) -> None:
        """Run queued work, on behalf of the host, until all of `works` have finished."""
        self._awaited, host = works, Waiter(None)
        try:
            while True:
                self._host = host
                turn = self._choose()
                # The host's thread may get stuck in a program only if the host waits for that one anyway.
                if isinstance(turn, Program) and turn.work in works:
                    self._host = None
                    self._run(turn)
                    continue
                self._yield(host, turn)
                if self._error is None:
                    return
                if not self._paused:
                    self._abandon_queue()
                    raise self._error
        finally:
            self._awaited, self._error = (), None

    def pause(self, watches: Sequence[Watch], timeout_s: float | None = None) -> None:
        """Run others until watched memory changes, an abort flag is set or `timeout_s` has passed.

        Without `timeout_s` the program is stuck, and is resumed only so that it can look at the clock.
        """
        program, stuck = self.program, timeout_s is None
        if timeout_s is None:
            idle_s = time.monotonic() - self._idle_since if self._idle_since else 0
            shared_s = _WAKE_AFTER_S_PER_PROGRAM * len(self._paused)
            timeout_s = min(max(_WAKE_AFTER_S, shared_s, idle_s / 4), _MAX_WAKE_AFTER_S)
        waiter = Waiter(program, watches, time.monotonic() + timeout_s, stuck, self._aborts())
        self._paused.append(waiter)
        self._yield(waiter, self._choose())
        self.program = program
        if self._error is not None:
            raise _Abandoned

    def _abandon_queue(self) -> None:
        for work in self.queue:
            work.retire()
        self.queue.clear()

    def _run(self, program: Program) -> None:
        self.program, work = program, program.work
        assert work.body is not None
        try:
            for observer in self.observers:
                observer.started(program)
            with np.errstate(all="ignore"):
                work.body()
        except BaseException as error:
            if self._error is None:
                if not isinstance(error, TilewireError):
                    error.add_note(f"in {program}")
                self._error = error
        for observer in self.observers:
            observer.finished(program)
        work.unfinished -= 1
        if not work.unfinished:
            self.queue.remove(work)
            work.retire()

    def _worker(self, turn: Program | Waiter) -> None:
        """The body of a worker thread."""
        while isinstance(turn, Program):
            self._run(turn)
            turn = self._choose()
        turn.wakeup.release()

    def _yield(self, me: Waiter, turn: Program | Waiter) -> None:
        """Let `turn` run, and return when this thread is chosen again."""
        if turn is me:
            return
        if isinstance(turn, Program):
            threading.Thread(target=self._worker, args=(turn,), name="tilewire-program", daemon=True).start()
        else:
            turn.wakeup.release()
        try:
            me.wakeup.acquire()
        except BaseException as interrupt:  # such as Ctrl-C: the running thread must stop first
            self._error = self._error or interrupt
            me.wakeup.acquire()

    def _choose(self) -> Program | Waiter:
        """Who runs next; sleeps until someone can."""
        while self._error is None:
            try:
                now = time.monotonic()
                if turn := self._ready() or self._start():
                    self._idle_since = None
                    break
                # On a busy machine some program is always due to look at the clock, which is no progress.
                if (turn := self._timed_out(now)) and (not turn.stuck or self._aborts()):
                    break
                unstarted = sum(work.size - work.started for work in self.queue if work.is_due)
                for observer in self.observers:
                    observer.idle(self._paused, unstarted, was_busy=self._idle_since is None)
                self._idle_since = self._idle_since or now
                if turn:
                    break
                time.sleep(min(max((now - self._idle_since) / 8, _MIN_SLEEP_S), _MAX_SLEEP_S))
            except BaseException as error:
                self._error = error
        else:
            turn = self._paused[0] if self._paused else self._host
        assert turn is not None
        if turn in self._paused:
            self._paused.remove(turn)
        return turn

    def _ready(self) -> Waiter | None:
        if self._host is not None and not any(work.unfinished for work in self._awaited):
            return self._host
        return next((waiter for waiter in self._paused if any(map(Watch.changed, waiter.watches))), None)

    def _start(self) -> Program | None:
        resident = len(self._paused)
        due = [work for work in self.queue if resident < (work.resident_limit or math.inf) and work.is_due]
        if not due:
            return None
        work = max(due, key=lambda work: work.priority)
        work.started += 1
        return Program(work, work.order[work.started - 1])

    def _timed_out(self, now: float) -> Waiter | None:
        aborts = self._aborts()
        return next((one for one in self._paused if aborts > one.aborts or one.deadline <= now), None)

    def _aborts(self) -> int:
        return sum(bool(heap.abort_flag[0]) for heap in self.heaps)


scheduler = Scheduler()
