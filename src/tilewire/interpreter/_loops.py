"""Notices when a hand-written `while` loop is spinning, and lets other programs run."""

from typing import Any

import triton.language as tl

from tilewire.interpreter._scheduler import Watch, scheduler

_EAGER_ROUNDS = 32
_NAP_S = 1e-3


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, tl.tensor) and isinstance(new, tl.tensor):
        return bool(old.handle.data.tobytes() == new.handle.data.tobytes())
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, int | float | tl.constexpr) and type(old) is type(new) and bool(old == new)


class WhileLoop:
    """Wraps each `while` statement of a kernel."""

    def __init__(self) -> None:
        self.paused = False  # whether this round has paused of its own accord, as `tw.wait` does
        self._reads: list[Watch] = []
        self._polls: set[bytes] = set()
        self._last_polls: set[bytes] = set()
        self._variables: dict[str, Any] | None = None
        self._repeats = 0

    def __enter__(self) -> "WhileLoop":
        self._program = scheduler.program
        self._program.loops.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._program.loops.pop()

    def read(self, watch: Watch, polled: bool) -> None:
        self._reads.append(watch)
        if polled:
            self._polls.add(watch.addresses.tobytes() + watch.seen.tobytes())

    def end_round(self, variables: dict[str, Any]) -> None:
        before, self._variables = self._variables, dict(variables)
        if before is not None and not self.paused:
            if all(_same(before.get(name), value) for name, value in self._variables.items()):
                # The next round would repeat this one, unless something that it read changes.
                scheduler.pause(self._reads)
            elif self._polls & self._last_polls:
                # It may be counting its polls, or doing real work beside them: never hold it for long.
                self._repeats += 1
                scheduler.pause(self._reads, 0 if self._repeats < _EAGER_ROUNDS else _NAP_S)
        self.paused, self._reads, self._last_polls, self._polls = False, [], self._polls, set()
