"""Notices when a hand-written `while` loop is spinning, and lets other programs run."""

from typing import Any

import triton.language as tl

from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.work import Loop

_EAGER_ITERATIONS = 32
_SLEEP_S = 1e-3


def _same(old: Any, new: Any) -> bool:
    if old is new or isinstance(new, WhileLoop):  # an inner loop's is new in each iteration
        return True
    if isinstance(old, tl.tensor) and isinstance(new, tl.tensor):
        return bool(old.handle.data.tobytes() == new.handle.data.tobytes())
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, int | float | tl.constexpr) and type(old) is type(new) and bool(old == new)


class WhileLoop(Loop):
    """Wraps each `while` statement of a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._last_polls: set[bytes] = set()
        self._variables: dict[str, Any] | None = None
        self._repeats = 0

    def __enter__(self) -> "WhileLoop":
        self._program = scheduler.program
        self._program.loops.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._program.loops.pop()

    def end_iteration(self, variables: dict[str, Any]) -> None:
        before, self._variables = self._variables, dict(variables)
        if before is not None and not self.paused:
            if all(_same(before.get(name), value) for name, value in self._variables.items()):
                # The next iteration would repeat this one, unless something that it read changes.
                scheduler.pause(self.reads)
            elif self.polls & self._last_polls:
                # It may be counting its polls, or doing real work beside them: never hold it for long.
                self._repeats += 1
                scheduler.pause(self.reads, 0 if self._repeats < _EAGER_ITERATIONS else _SLEEP_S)
        self._last_polls = self.polls
        self.start_iteration()
