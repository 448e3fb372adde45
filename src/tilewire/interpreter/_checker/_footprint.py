"""The exact bytes of an access, kept small: a tile is four numbers."""

import numpy as np

from tilewire.interpreter._numbers import Array


class Footprint:
    """Sorted runs of bytes that do not touch, each from one of `starts` to one of `stops`.

    `combs` holds the same bytes as columns of (low, high, length, stride): runs of `length` bytes, every
    `stride` bytes, from `low` to `high`.
    """

    def __init__(self, offsets: Array, size: int) -> None:
        """The `size` bytes at each of the int64 `offsets`, which may repeat and come in any order."""
        if offsets.size == 1:
            self.starts, self.stops = offsets, offsets + size
        else:
            steps = offsets[1:] - offsets[:-1]
            if steps.min() < 0:
                offsets = np.sort(offsets)
                steps = offsets[1:] - offsets[:-1]
            gaps = (steps > size).nonzero()[0]
            self.starts = np.concatenate((offsets[:1], offsets[gaps + 1]))
            self.stops = np.concatenate((offsets[gaps], offsets[-1:])) + size
        self.low: int = self.starts.item(0)
        self.high: int = self.stops.item(-1)
        self.combs = self._combs()

    def _combs(self) -> Array:
        if self.starts.size == 1:
            length = self.high - self.low
            return np.array([self.low, self.high, length, length])[:, None]
        lengths, strides = self.stops - self.starts, self.starts[1:] - self.starts[:-1]
        if (lengths == lengths[0]).all() and (strides == strides[0]).all():
            return np.array([self.low, self.high, lengths[0], strides[0]])[:, None]
        return np.array([self.starts, self.stops, lengths, lengths])

    def touches(self, combs: Array) -> Array:
        """For each comb, whether it shares a byte with this."""
        low, high, length, stride = combs
        first = self.stops.searchsorted(low, "right")
        touching: Array = self.starts.searchsorted(high, "left") > first
        toothed = (touching & (length != stride)).nonzero()[0]
        if toothed.size:
            touching[toothed] = (self._shared(combs[:, toothed, None]) >= 0).any(axis=1)
        return touching

    def first_shared(self, comb: Array) -> int:
        shared = self._shared(comb)
        return int(shared[shared >= 0][0])

    def _shared(self, combs: Array) -> Array:
        """For each comb and each run, the first byte in both, or -1."""
        low, high, length, stride = combs
        tooth = low + np.maximum((self.starts - length - low) // stride + 1, 0) * stride
        return np.where(tooth < np.minimum(self.stops, high), np.maximum(tooth, self.starts), -1)
