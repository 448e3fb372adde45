"""Where a log's scatters went, with an index by address, so that a search costs what it asks about.

A scatter's runs are cut into pieces at the edges of cells, which are about as long as the runs. Pieces
whose cells share a slot are chained, newest first. No piece's number is ever used again, so a search can
stop at the oldest scatter that it cares about, and forgetting leaves the chains as they are.
"""

import numpy as np

from tilewire.interpreter.checker.footprint import Footprint, ragged_range
from tilewire.interpreter.core.raw import Array

_PIECES = 1 << 23
_SLOTS = 4_194_301  # a prime, so that the column of a matrix spreads over all of them
# In the time that it takes to look up one piece: to scan one, and to start a step along the chains.
_SCAN_COST, _STEP_COST = 4, 1024


class Pieces:
    """A scatter is known by three numbers: its first piece, how many it has, and its cells' size in bits."""

    WORDS = 2 + _SLOTS + 3 * _PIECES

    def __init__(self, words: Array) -> None:
        self._counts, self._newest = words[:2], words[2 : 2 + _SLOTS]  # the pieces forgotten, and held
        self._starts, self._stops, self._older = words[2 + _SLOTS : self.WORDS].reshape(3, _PIECES)

    def __len__(self) -> int:
        return int(self._counts.item(1))

    @property
    def _origin(self) -> int:
        """The number of the first piece that is held. An empty slot holds 0."""
        return int(self._counts.item(0)) + 1

    def has_room(self, count: int) -> bool:
        return len(self) + count <= _PIECES

    def add(self, starts: Array, stops: Array, cell_bits: int) -> int:
        """Returns the number of the first."""
        origin, places = self._origin, slice(len(self), len(self) + starts.size)
        slots, numbers = _slots(starts, cell_bits), np.arange(origin + places.start, origin + places.stop)
        self._starts[places], self._stops[places], self._counts[1] = starts, stops, places.stop
        self._older[places], self._newest[slots] = self._newest.take(slots), numbers
        # Of those that share a slot, each round has linked one.
        while (unlinked := (self._newest.take(slots) != numbers).nonzero()[0]).size:
            slots, numbers = slots[unlinked], numbers[unlinked]
            self._older[numbers - origin], self._newest[slots] = self._newest.take(slots), numbers
        return origin + places.start

    def forget_all(self) -> None:
        self._counts[:] = self._counts.sum(), 0

    def bytes_of(self, numbers: Array) -> tuple[Array, Array]:
        """Where each of these pieces starts and stops."""
        places = numbers - self._origin
        return self._starts.take(places), self._stops.take(places)

    def touched(self, firsts: Array, counts: Array, cell_bits: Array, footprint: Footprint) -> Array:
        """For each of these scatters, oldest first, whether it shares a byte with `footprint`."""
        numbers = self._look_up(firsts.item(0), cell_bits, footprint, _SCAN_COST * int(counts.sum()))
        if numbers is None:
            numbers = ragged_range(firsts, counts)
            numbers = numbers[footprint.overlaps(*self.bytes_of(numbers))]
        touched = np.zeros(firsts.size, bool)
        if numbers.size:
            scatters = firsts.searchsorted(numbers, "right") - 1
            touched[scatters[numbers < firsts[scatters] + counts[scatters]]] = True
        return touched

    def _look_up(self, oldest: int, cell_bits: Array, footprint: Footprint, budget: int) -> Array | None:
        """The pieces from `oldest` on that `footprint` touches; or None, once a scan would be faster."""
        origin, touched = self._origin, [cell_bits[:0]]
        for bits in np.bincount(cell_bits).nonzero()[0].tolist():
            budget -= footprint.nbytes >> bits
            if budget < _STEP_COST:
                return None
            starts, stops = footprint.pieces(bits)
            numbers = self._newest.take(_slots(starts, bits))
            while (going := (numbers >= oldest).nonzero()[0]).size:
                budget -= going.size + _STEP_COST
                if budget < 0:
                    return None
                if going.size < numbers.size:
                    starts, stops, numbers = starts[going], stops[going], numbers[going]
                places = numbers - origin
                touched.append(
                    numbers[(self._starts.take(places) < stops) & (self._stops.take(places) > starts)]
                )
                numbers = self._older.take(places)
        return np.concatenate(touched)


def _slots(starts: Array, cell_bits: int) -> Array:
    cells = starts >> cell_bits
    slots: Array = cells - cells // _SLOTS * _SLOTS  # several times faster than a remainder
    return slots
