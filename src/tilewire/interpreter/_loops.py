"""Notices when a hand-written `while` loop is spinning, and lets other programs run."""

from typing import Any

import triton.language as tl

from tilewire.interpreter._numbers import Array
from tilewire.interpreter._scheduler import Watch, scheduler

_EAGER_ROUNDS = 32
_NAP_S = 1e-3


def _same(old: Any, new: Any) -> bool:
    if old is new or isinstance(new, WhileLoop):  # an inner loop's is new in each round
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
        self._written: set[bytes] = set()  # by this round's atomics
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

    def read(self, watch: Watch) -> None:
        state = watch.addresses.tobytes() + watch.seen.tobytes()
        if state not in self._written:  # such as a lock that this round holds, and then frees
            self._reads.append(watch)
        if watch.polled:
            self._polls.add(state)

    def wrote(self, addresses: Array, values: Array) -> None:
        self._written.add(addresses.tobytes() + values.tobytes())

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
        self._written.clear()
