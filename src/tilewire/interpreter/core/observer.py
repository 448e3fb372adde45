"""What the scheduler tells whoever watches it, such as the race checker."""

from collections.abc import Sequence
from typing import Protocol

from tilewire.interpreter.core.work import Program, Waiter, Work


class Observer(Protocol):
    def submitted(self, work: Work) -> None:
        """`work` joins a stream. The observer may set its `on_access`, and how it is scheduled."""

    def started(self, program: Program) -> None: ...

    def finished(self, program: Program) -> None: ...

    def synchronized(self, works: Sequence[Work] | None) -> None:
        """The host has waited for `works`, or with None for everything."""

    def idle(self, paused: Sequence[Waiter], unstarted: int, was_busy: bool) -> None:
        """No program of this process can run. An error raised here ends them all."""
