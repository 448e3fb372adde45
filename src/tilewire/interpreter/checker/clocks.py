"""Vector clocks, with a component for each program that may be running.

Component `slot * ranks + rank` counts the releases of the programs that have held that slot. A program's
access at tick t happens before whoever holds a clock whose component is at least t.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Clocks never change, and end in a 0 that stands for all the components beyond them.
Clock = NDArray[np.int64]
BEGINNING: Clock = np.zeros(1, np.int64)

_EXACT_SLOTS = 1024


def join(a: Clock, b: Clock) -> Clock:
    if a is b:
        return a
    joined, shorter = (a.copy(), b) if a.size >= b.size else (b.copy(), a)
    np.maximum(joined[: shorter.size], shorter, out=joined[: shorter.size])
    return joined


def advance(clock: Clock, component: int) -> Clock:
    advanced = np.zeros(max(clock.size, component + 2), np.int64)
    advanced[: clock.size] = clock
    advanced[component] += 1
    return advanced


def read(clock: Clock, components: NDArray[Any]) -> NDArray[np.int64]:
    return clock.take(components, mode="clip")


class Slots:
    """One rank's components. A slot is reused once its last holder's end happens before the new program.

    That loses nothing. Past `_EXACT_SLOTS` programs that are not ordered, a program is treated as following
    some finished one: clocks stay short, and a race between just those two goes unseen.
    """

    _HELD = np.iinfo(np.int64).max

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._components = np.zeros(0, np.int64)
        self._last_ticks = np.zeros(0, np.int64)
        self._last_clocks: dict[int, Clock] = {}  # of the free slots, the longest free first

    def take(self, clock: Clock) -> tuple[int, Clock]:
        """A component for a program that starts with `clock`, and its first clock."""
        ordered = (self._last_ticks <= read(clock, self._components)).nonzero()[0]
        if ordered.size:
            slot = int(ordered[0])
            del self._last_clocks[slot]
        elif self._components.size >= _EXACT_SLOTS and self._last_clocks:
            slot = next(iter(self._last_clocks))
            clock = join(clock, self._last_clocks.pop(slot))
        else:
            slot = self._components.size
            self._components = np.append(self._components, slot * self._ranks + self._rank)
            self._last_ticks = np.append(self._last_ticks, 0)
        self._last_ticks[slot] = self._HELD
        component = int(self._components[slot])
        return component, advance(clock, component)

    def give_back(self, component: int, clock: Clock) -> None:
        slot = component // self._ranks
        self._last_ticks[slot], self._last_clocks[slot] = clock[component], clock
