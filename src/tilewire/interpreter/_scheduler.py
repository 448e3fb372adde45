"""Runs programs one at a time, and switches to another when one has to wait.

A paused program keeps its stack, and so its thread. One thread holds the baton at any moment; when it has
nothing to do, it chooses who is next and wakes or starts that thread. A launch in which nothing waits runs
wholly on the host's thread.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tilewire.errors import TilewireError
from tilewire.interpreter import _raw as raw
from tilewire.interpreter._numbers import Array

if TYPE_CHECKING:
    from tilewire.interpreter._checker import Checker
    from tilewire.interpreter._heap import Heap
    from tilewire.interpreter._loops import WhileLoop

_PATIENCE_S = 0.05
_PATIENCE_PER_PROGRAM_S = 0.02  # a look at the clock costs about 1 ms, so a crowd takes fewer each
_MAX_PATIENCE_S = 1.0
_MIN_NAP_S, _MAX_NAP_S = 5e-5, 1e-2


class Work:
    """A launch, a copy or the like: programs that may start once all that it comes `after` has finished."""

    def __init__(
        self,
        name: str,
        body: Callable[[], object],
        tensors: list[tuple[str, torch.Tensor]],
        grid: tuple[int, int, int] | None = None,
    ) -> None:
        self.name, self.tensors = name, tensors  # holding the named tensors keeps their memory
        self.body: Callable[[], object] | None = body
        self.is_kernel, self.grid = grid is not None, grid or (1, 1, 1)
        self.size = self.unfinished = math.prod(self.grid)
        self.started, self.debug = 0, False
        self.after: list[Work] = []
        # The checker that follows its programs sets the rest.
        self.checker: Checker | None = None
        self.order: Sequence[int] = range(self.size)
        self.urgency = 0.0
        self.resident_limit: int | None = None

    @property
    def is_due(self) -> bool:
        return self.started < self.size and not any(earlier.unfinished for earlier in self.after)

    def retire(self) -> None:
        """Let go of the arguments, so that their memory can be freed."""
        self.unfinished, self.body, self.tensors, self.after = 0, None, [], []


class Program:
    def __init__(self, work: Work, index: int) -> None:
        self.work, self.index = work, index
        width, height, _ = work.grid
        self.ids = (index % width, index // width % height, index // (width * height))
        self.loops: list[WhileLoop] = []  # that it is in
        self.expected: tuple[Any, Any] = None, None  # its latest wait's flags, and the values wanted

    def __str__(self) -> str:
        return f"program {self.index} of {self.work.name}" if self.work.is_kernel else self.work.name


@dataclass
class Watch:
    """Memory that a program has read, and what it held."""

    addresses: Array
    seen: Array
    wanted: Array | None = None  # by a wait, to which no lesser change matters
    polled: bool = True  # read by an atomic or a volatile load

    def now(self) -> Array:
        return raw.load(self.addresses, self.seen.dtype)

    def changed(self) -> bool:
        now = self.now()
        if now.tobytes() == self.seen.tobytes():
            return False
        return self.wanted is None or bool((now - self.wanted >= 0).all())


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Sleeper:
    """A thread that has given up the baton: a paused program, or the host if `program` is None."""

    program: Program | None
    watches: Sequence[Watch] = ()
    deadline: float = math.inf
    stuck: bool = True  # whether it can get no further until watched memory changes
    alarms: int = 0  # how many had gone off before it paused: an abandoned world's stays on for ever
    thread: int = field(default_factory=threading.get_ident)
    baton: threading.Lock = field(default_factory=_held_lock)


class _Abandoned(BaseException):
    """Unwinds a paused program after another has raised."""


class Scheduler:
    program: Program  # the one that is running

    def __init__(self) -> None:
        self.queue: list[Work] = []
        self.heaps: list[Heap] = []  # of the open worlds
        self.checkers: list[Checker] = []
        self._paused: list[Sleeper] = []
        self._awaited: Sequence[Work] = ()
        self._host: Sleeper | None = None  # None while the host's thread is inside a program
        self._error: BaseException | None = None
        self._idle_since: float | None = None  # the longer nothing happens, the less often anyone looks

    @property
    def running(self) -> bool:
        return bool(self._awaited)

    def finish(self, works: Sequence[Work]) -> None:
        """Run queued work, on behalf of the host, until all of `works` have finished."""
        self._awaited, host = works, Sleeper(None)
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

    def pause(self, watches: Sequence[Watch], patience_s: float | None = None) -> None:
        """Run others until watched memory changes, an alarm goes off or patience runs out.

        Without `patience_s` the program is stuck, and is resumed only so that it can look at the clock.
        """
        program, stuck = self.program, patience_s is None
        if patience_s is None:
            idle_s = time.monotonic() - self._idle_since if self._idle_since else 0
            crowd_s = _PATIENCE_PER_PROGRAM_S * len(self._paused)
            patience_s = min(max(_PATIENCE_S, crowd_s, idle_s / 4), _MAX_PATIENCE_S)
        sleeper = Sleeper(program, watches, time.monotonic() + patience_s, stuck, self._alarms())
        self._paused.append(sleeper)
        self._yield(sleeper, self._choose())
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
            for checker in self.checkers:
                checker.started(program)
            with np.errstate(all="ignore"):
                work.body()
        except BaseException as error:
            if self._error is None:
                if not isinstance(error, TilewireError):
                    error.add_note(f"in {program}")
                self._error = error
        for checker in self.checkers:
            checker.finished(program)
        work.unfinished -= 1
        if not work.unfinished:
            self.queue.remove(work)
            work.retire()

    def _carry(self, turn: Program | Sleeper) -> None:
        """The life of a helper thread."""
        while isinstance(turn, Program):
            self._run(turn)
            turn = self._choose()
        turn.baton.release()

    def _yield(self, me: Sleeper, turn: Program | Sleeper) -> None:
        """Hand the baton to `turn`, and return when it comes back."""
        if turn is me:
            return
        if isinstance(turn, Program):
            threading.Thread(target=self._carry, args=(turn,), name="tilewire-program", daemon=True).start()
        else:
            turn.baton.release()
        try:
            me.baton.acquire()
        except BaseException as interrupt:  # such as Ctrl-C: whoever has the baton must stop first
            self._error = self._error or interrupt
            me.baton.acquire()

    def _choose(self) -> Program | Sleeper:
        """Who runs next; sleeps until someone can."""
        while self._error is None:
            try:
                now = time.monotonic()
                if turn := self._ready() or self._start():
                    self._idle_since = None
                    break
                if turn := self._impatient(now):
                    break
                unstarted = sum(work.size - work.started for work in self.queue if work.is_due)
                for checker in self.checkers:
                    checker.idle(self._paused, unstarted, was_busy=self._idle_since is None)
                self._idle_since = self._idle_since or now
                time.sleep(min(max((now - self._idle_since) / 8, _MIN_NAP_S), _MAX_NAP_S))
            except BaseException as error:
                self._error = error
        else:
            turn = self._paused[0] if self._paused else self._host
        assert turn is not None
        if turn in self._paused:
            self._paused.remove(turn)
        return turn

    def _ready(self) -> Sleeper | None:
        if self._host is not None and not any(work.unfinished for work in self._awaited):
            return self._host
        return next((sleeper for sleeper in self._paused if any(map(Watch.changed, sleeper.watches))), None)

    def _start(self) -> Program | None:
        resident = len(self._paused)
        due = [work for work in self.queue if resident < (work.resident_limit or math.inf) and work.is_due]
        if not due:
            return None
        work = max(due, key=lambda work: work.urgency)
        work.started += 1
        return Program(work, work.order[work.started - 1])

    def _impatient(self, now: float) -> Sleeper | None:
        alarms = self._alarms()
        return next((one for one in self._paused if alarms > one.alarms or one.deadline <= now), None)

    def _alarms(self) -> int:
        return sum(bool(heap.alarm[0]) for heap in self.heaps)


scheduler = Scheduler()
