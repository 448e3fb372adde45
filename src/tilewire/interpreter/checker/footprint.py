"""The exact bytes of an access, kept small: a tile is four numbers."""

import functools
import zlib

import numpy as np

from tilewire.interpreter.core.raw import Array

StridedRange = tuple[int, int, int, int]


_FEW_RUNS = 4
_YES = np.ones(1, bool)


def ragged_range(firsts: Array, counts: Array) -> Array:
    """The `counts[i]` integers from `firsts[i]` on, for each i in turn."""
    ends = counts.cumsum()
    joined: Array = np.arange(ends.item(-1)) + (firsts - ends + counts).repeat(counts)
    return joined


def _cut(starts: Array, stops: Array, cell_bits: int) -> tuple[Array, Array]:
    """The first piece of every run, and then the rest of those few that have more."""
    cell = 1 << cell_bits
    edges = (starts & -cell) + cell
    long = (stops > edges).nonzero()[0]
    if not long.size:
        return starts, stops
    more = (stops[long] - edges[long] + (cell - 1)) >> cell_bits
    later = ragged_range(edges[long] >> cell_bits, more) << cell_bits
    later_stops = np.minimum(later + cell, stops[long].repeat(more))
    return np.concatenate((starts, later)), np.concatenate((np.minimum(stops, edges), later_stops))


class Footprint:
    """Bytes as strided ranges: (low, high, length, stride) is `length` bytes every `stride`, up to `high`.

    It is one such range, or several contiguous runs, which are in order and do not touch. A scatter has too
    many runs to keep a range for each, and its `ranges` is empty.
    """

    def __init__(self, low: int, high: int, length: int = 0, stride: int = 0) -> None:
        self.low, self.high = low, high
        self.ranges: list[StridedRange] = [(low, high, length or high - low, stride or high - low)]
        self._pieces: dict[int, tuple[Array, Array]] = {}

    @classmethod
    def of(cls, offsets: Array, size: int) -> "Footprint":
        """The `size` bytes at each of the int64 `offsets`, which may repeat and come in any order."""
        if offsets.size == 1:
            return cls(offsets.item(), offsets.item() + size)
        if np.count_nonzero(offsets[1:] < offsets[:-1]):
            offsets = np.sort(offsets)
        low, high = offsets.item(0), offsets.item(-1) + size
        gaps = offsets[1:] - offsets[:-1] > size
        if not np.count_nonzero(gaps):
            return cls(low, high)
        edges = np.concatenate((_YES, gaps, _YES))
        starts, stops = offsets[edges[:-1]], offsets[edges[1:]] + size
        length, stride = stops.item(0) - low, starts.item(1) - low
        if high == low + (starts.size - 1) * stride + length:
            regular = np.arange(low, high, stride)
            if np.array_equal(starts, regular) and np.array_equal(stops, regular + length):
                return cls(low, high, length, stride)
        footprint = cls(low, high)
        runs = zip(starts.tolist(), stops.tolist(), strict=True) if starts.size <= _FEW_RUNS else ()
        footprint.ranges = [(start, stop, stop - start, stop - start) for start, stop in runs]
        footprint.runs = starts, stops
        return footprint

    @functools.cached_property
    def runs(self) -> tuple[Array, Array]:
        """Where each unbroken run starts and stops."""
        low, high, length, stride = self.ranges[0]
        starts = np.arange(low, high, stride)
        return starts, starts + length

    @functools.cached_property
    def nbytes(self) -> int:
        starts, stops = self.runs
        return int((stops - starts).sum())

    @property
    def cell_bits(self) -> int:
        """Cells of this size cut the runs into fewer than four times as many pieces."""
        return (self.nbytes // len(self.runs[0])).bit_length() - 1

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.runs[0].data)

    def pieces(self, cell_bits: int) -> tuple[Array, Array]:
        """The runs, cut at each multiple of `2 ** cell_bits`."""
        if cell_bits not in self._pieces:
            self._pieces[cell_bits] = _cut(*self.runs, cell_bits)
        return self._pieces[cell_bits]

    def overlaps(self, lows: Array, highs: Array) -> Array:
        """For each range of bytes, whether it shares one with this."""
        starts, stops = self.runs
        overlapping: Array = starts.searchsorted(highs, "left") > stops.searchsorted(lows, "right")
        return overlapping

    def touches(self, ranges: Array) -> Array:
        """For each column of `ranges`, whether it shares a byte with this."""
        low, high, length, stride = ranges
        touching = self.overlaps(low, high)
        gapped = (touching & (length != stride)).nonzero()[0]
        if gapped.size:
            touching[gapped] = (self._shared(ranges[:, gapped, None]) >= 0).any(axis=1)
        return touching

    def first_shared(self, strided: Array) -> int:
        shared = self._shared(strided)
        return int(shared[shared >= 0][0])

    def _shared(self, ranges: Array) -> Array:
        """For each range and each run, the first byte in both, or -1."""
        (low, high, length, stride), (starts, stops) = ranges, self.runs
        run_start = low + np.maximum((starts - length - low) // stride + 1, 0) * stride
        return np.where(run_start < np.minimum(stops, high), np.maximum(run_start, starts), -1)
