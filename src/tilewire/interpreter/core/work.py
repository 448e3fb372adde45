"""Queued work, its programs, and what a paused program waits for."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewire.interpreter.core import raw
from tilewire.interpreter.core.access import Access
from tilewire.interpreter.core.raw import Array

# Takes an access, and for an atomic the function that carries it out.
AccessHook = Callable[[Access, Callable[[], None] | None], None]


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
        # The observer that follows its programs sets the rest.
        self.on_access: AccessHook | None = None
        self.order: Sequence[int] = range(self.size)
        self.priority = 0.0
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
        self.loops: list[Loop] = []  # that it is in, outermost first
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


class Loop:
    """What the current iteration of a `while` loop has read, by which a spin is recognised."""

    def __init__(self) -> None:
        self.paused = False  # whether this iteration has paused of its own accord, as `tw.wait` does
        self.reads: list[Watch] = []
        self.polls: set[bytes] = set()
        self._written: set[bytes] = set()  # by atomics

    def read(self, watch: Watch) -> None:
        state = watch.addresses.tobytes() + watch.seen.tobytes()
        if state not in self._written:  # such as a lock that this iteration takes, and then frees
            self.reads.append(watch)
        if watch.polled:
            self.polls.add(state)

    def wrote(self, addresses: Array, values: Array) -> None:
        self._written.add(addresses.tobytes() + values.tobytes())

    def start_iteration(self) -> None:
        self.paused, self.reads, self.polls, self._written = False, [], set(), set()


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Waiter:
    """A blocked thread: a paused program, or the host if `program` is None."""

    program: Program | None
    watches: Sequence[Watch] = ()
    deadline: float = math.inf
    stuck: bool = True  # whether it can get no further until watched memory changes
    aborts: int = 0  # flags that were set before it paused: an abandoned world's stays set for ever
    thread: int = field(default_factory=threading.get_ident)
    wakeup: threading.Lock = field(default_factory=_held_lock)
