"""Runs programs one at a time, and switches to another when one has to wait.

A paused program keeps its stack, and so its thread. One thread holds the baton at any moment; when it has
nothing to do, it chooses who is next and wakes or starts that thread. A launch in which nothing waits runs
wholly on the host's thread.
"""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewire.interpreter import _raw as raw
from tilewire.interpreter._floats import Array

_PATIENCE_S = 0.05
_PATIENCE_PER_PROGRAM_S = 0.02  # a look at the clock costs about 1 ms, so a crowd takes fewer each
_MAX_PATIENCE_S = 1.0
_MIN_NAP_S, _MAX_NAP_S = 5e-5, 2e-3


class Work:
    """One launch or copy: `size` programs that may start once all that it comes `after` has finished."""

    def __init__(self, name: str, grid: tuple[int, int, int], body: Callable[[], object]) -> None:
        self.name, self.grid = name, grid
        self.body: Callable[[], object] | None = body
        self.size = self.unfinished = grid[0] * grid[1] * grid[2]
        self.started = 0
        self.after: list[Work] = []
        self.awaited = False  # by the host, whose thread may therefore get stuck in one of its programs

    def retire(self) -> None:
        """Let go of the arguments, so that their memory can be freed."""
        self.unfinished, self.body, self.after = 0, None, []


class Program:
    def __init__(self, work: Work, index: int) -> None:
        self.work, self.index = work, index
        width, height, _ = work.grid
        self.ids = (index % width, index // width % height, index // (width * height))
        self.loops: list[Any] = []  # the `while` loops that it is in

    def __str__(self) -> str:
        return (
            f"program {self.index if self.work.size == self.work.grid[0] else self.ids} of {self.work.name}"
        )


@dataclass
class Watch:
    """Memory that a program has read, and what it held."""

    addresses: Array
    seen: Array

    def changed(self) -> bool:
        return raw.load(self.addresses, self.seen.dtype).tobytes() != self.seen.tobytes()


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Sleeper:
    """A thread that has given up the baton: a paused program, or the host if `program` is None."""

    program: Program | None
    ready: Callable[[], bool]
    deadline: float = float("inf")
    baton: threading.Lock = field(default_factory=_held_lock)


class _Abandoned(BaseException):
    """Unwinds a paused program after another has raised."""


class Scheduler:
    program: Program  # the one that is running

    def __init__(self) -> None:
        self.queue: list[Work] = []
        self.alarms: list[Array] = []
        self._paused: list[Sleeper] = []
        self._host: Sleeper | None = None
        self._error: BaseException | None = None

    def finish(self, works: Iterable[Work]) -> None:
        """Run queued work, on behalf of the host, until all of `works` have finished."""
        works = list(works)
        for work in works:
            work.awaited = True
        host = Sleeper(None, lambda: not any(work.unfinished for work in works))
        while True:
            self._host = host
            turn = self._choose()
            if isinstance(turn, Program) and turn.work.awaited:
                self._host = None
                self._run(turn)
            else:
                self._yield(host, turn)
                if self._error is None or not self._paused:
                    break
        if self._error is not None:
            for work in self.queue:
                work.retire()
            self.queue.clear()
            try:
                raise self._error
            finally:
                self._error = None

    def pause(self, watches: list[Watch], patience_s: float | None = None) -> None:
        """Run others until watched memory changes, an alarm goes off or patience runs out."""
        if patience_s is None:
            patience_s = min(max(_PATIENCE_S, _PATIENCE_PER_PROGRAM_S * len(self._paused)), _MAX_PATIENCE_S)
        program = self.program
        sleeper = Sleeper(program, lambda: any(map(Watch.changed, watches)), time.monotonic() + patience_s)
        self._paused.append(sleeper)
        self._yield(sleeper, self._choose())
        self.program = program
        if self._error is not None:
            raise _Abandoned

    def _run(self, program: Program) -> None:
        self.program, work = program, program.work
        assert work.body is not None
        try:
            with np.errstate(all="ignore"):
                work.body()
        except BaseException as error:
            if self._error is None:
                error.add_note(f"in {program}")
                self._error = error
            return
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
        idle_since = time.monotonic()
        while self._error is None:
            try:
                now = time.monotonic()
                if turn := self._ready() or self._start() or self._impatient(now):
                    break
                time.sleep(min(max((now - idle_since) / 4, _MIN_NAP_S), _MAX_NAP_S))
            except BaseException as error:
                self._error = error
        else:
            turn = self._paused[0] if self._paused else self._host
        assert turn is not None
        if turn in self._paused:
            self._paused.remove(turn)
        return turn

    def _ready(self) -> Sleeper | None:
        if self._host is not None and self._host.ready():
            return self._host
        return next((sleeper for sleeper in self._paused if sleeper.ready()), None)

    def _start(self) -> Program | None:
        for work in self.queue:
            if work.started < work.size and not any(earlier.unfinished for earlier in work.after):
                work.started += 1
                return Program(work, work.started - 1)
        return None

    def _impatient(self, now: float) -> Sleeper | None:
        alarmed = any(alarm[0] for alarm in self.alarms)
        return next((sleeper for sleeper in self._paused if alarmed or sleeper.deadline <= now), None)


scheduler = Scheduler()
