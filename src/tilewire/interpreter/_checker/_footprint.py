"""The exact bytes of an access, kept small: a tile is four numbers."""

import functools

import numpy as np

from tilewire.interpreter._numbers import Array

Comb = tuple[int, int, int, int]

_CELLS_PER_RUN = 32


class Footprint:
    """Bytes as combs: (low, high, length, stride) is `length` bytes every `stride`, from `low` to `high`.

    The combs are in order and do not touch, and if there are several, each is one run.
    """

    def __init__(self, combs: list[Comb] | Array) -> None:
        self.combs = combs
        self.low, self.high = int(combs[0][0]), int(combs[-1][1])

    @classmethod
    def of(cls, offsets: Array, size: int) -> "Footprint":
        """The `size` bytes at each of the int64 `offsets`, which may repeat and come in any order."""
        if offsets.size == 1:
            return cls([(offsets.item(), offsets.item() + size, size, size)])
        steps = offsets[1:] - offsets[:-1]
        if steps.min() < 0:
            offsets = np.sort(offsets)
            steps = offsets[1:] - offsets[:-1]
        low, high = offsets.item(0), offsets.item(-1) + size
        gaps = (steps > size).nonzero()[0]
        if not gaps.size:
            return cls([(low, high, high - low, high - low)])
        starts, stops = np.append(low, offsets[gaps + 1]), np.append(offsets[gaps] + size, high)
        lengths, strides = stops - starts, starts[1:] - starts[:-1]
        if (lengths == lengths[0]).all() and (strides == strides[0]).all():
            return cls([(low, high, lengths.item(0), strides.item(0))])
        return cls(np.array([starts, stops, lengths, lengths]).T)

    @functools.cached_property
    def runs(self) -> tuple[Array, Array]:
        """Where each unbroken run starts and stops."""
        if len(self.combs) > 1:
            starts, stops, _, _ = np.asarray(self.combs).T
            return starts, stops
        low, high, length, stride = self.combs[0]
        starts = np.arange(low, high, stride)
        return starts, starts + length

    def may_meet(self, lows: Array, highs: Array) -> Array:
        """False for most ranges that lie in a gap, and for no others. A table is faster than a search."""
        starts, stops = self.runs
        shift = ((self.high - self.low) // (_CELLS_PER_RUN * starts.size)).bit_length()
        last_cells = (stops - 1 - self.low) >> shift
        next_start = starts.repeat(last_cells - np.append(-1, last_cells[:-1]))  # for each cell
        meeting: Array = next_start.take((lows - self.low) >> shift, mode="clip") < highs
        return meeting

    def touches(self, combs: Array) -> Array:
        """For each column of `combs`, whether it shares a byte with this."""
        (low, high, length, stride), (starts, stops) = combs, self.runs
        touching: Array = starts.searchsorted(high, "left") > stops.searchsorted(low, "right")
        toothed = (touching & (length != stride)).nonzero()[0]
        if toothed.size:
            touching[toothed] = (self._shared(combs[:, toothed, None]) >= 0).any(axis=1)
        return touching

    def first_shared(self, comb: Array) -> int:
        shared = self._shared(comb)
        return int(shared[shared >= 0][0])

    def _shared(self, combs: Array) -> Array:
        """For each comb and each run, the first byte in both, or -1."""
        (low, high, length, stride), (starts, stops) = combs, self.runs
        tooth = low + np.maximum((starts - length - low) // stride + 1, 0) * stride
        return np.where(tooth < np.minimum(stops, high), np.maximum(tooth, starts), -1)
