"""Arithmetic on half-open intervals of integer nanoseconds, in n log n."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_PAIRS_PER_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Cover:
    """A set of instants, as intervals that are sorted, not empty, and do not touch."""

    starts: Ints
    ends: Ints

    @staticmethod
    def of(starts: Ints, ends: Ints, at_least: int = 1) -> "Cover":
        """The instants that lie in `at_least` of the intervals: by default, their union."""
        times, depth = _depth_profile(starts, ends)
        edges = np.diff((depth >= at_least).astype(np.int8), prepend=0)
        return Cover(times[edges > 0], times[edges < 0])

    @property
    def length(self) -> int:
        return int((self.ends - self.starts).sum())

    def __and__(self, other: "Cover") -> "Cover":
        return Cover.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends), at_least=2)

    def __sub__(self, other: "Cover") -> "Cover":
        # An interval with its ends swapped lowers the depth.
        return Cover.of(np.append(self.starts, other.ends), np.append(self.ends, other.starts))

    def within(self, starts: Ints, ends: Ints) -> Ints:
        """For each interval, how much of it this set covers."""
        return self._before(ends) - self._before(starts)

    def longest(self, count: int | None) -> list[tuple[int, int]]:
        """The `count` longest intervals (all, for None); of equals, the earlier comes first."""
        order = np.argsort(self.starts - self.ends, kind="stable")[:count]
        return list(zip(self.starts[order].tolist(), self.ends[order].tolist(), strict=True))

    def _before(self, times: Ints) -> Ints:
        if not len(self.starts):
            return np.zeros_like(times)
        times = np.maximum(times, self.starts[0])
        last_begun = np.searchsorted(self.starts, times, side="right") - 1
        through = np.cumsum(self.ends - self.starts)[last_begun]
        covered: Ints = through - np.maximum(self.ends[last_begun] - times, 0)
        return covered


def _depth_profile(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Each distinct end point, and how many intervals are open from it to the next."""
    starts, ends = np.sort(starts), np.sort(ends)
    times = np.sort(np.append(starts, ends), kind="stable")  # a merge of two sorted runs
    times = times[np.diff(times, prepend=times[:1] - 1) > 0]
    return times, np.searchsorted(starts, times, side="right") - np.searchsorted(ends, times, side="right")


def max_concurrency(starts: Ints, ends: Ints) -> int:
    return int(_depth_profile(starts, ends)[1].max(initial=0))


def count_pairs(starts: Ints, ends: Ints) -> int:
    """How many pairs of the intervals share more than 0 ns, without listing them."""
    lasting = ends > starts
    count = int(lasting.sum())
    return count * (count - 1) // 2 - count_before(np.sort(ends[lasting]), starts[lasting])


def count_before(sorted_ends: Ints, starts: Ints) -> int:
    """How many (end, start) pairs have the one interval over before the other begins."""
    return int(np.searchsorted(sorted_ends, starts, side="right").sum())


def list_pairs(starts: Ints, ends: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The indices of all pairs that share more than 0 ns, in blocks. The first of a pair starts first."""
    lasting = np.flatnonzero(ends > starts)
    order = lasting[np.argsort(starts[lasting], kind="stable")]
    # In start order, an interval's later partners are the run of those that start before it ends.
    partners = np.searchsorted(starts[order], ends[order]) - np.arange(1, len(order) + 1)
    through = np.cumsum(partners)
    total = int(partners.sum())
    for block in range(0, total, _PAIRS_PER_BLOCK):
        pair = np.arange(block, min(block + _PAIRS_PER_BLOCK, total))
        first = np.searchsorted(through, pair, side="right")
        yield order[first], order[first + 1 + pair - (through[first] - partners[first])]


def group_by(keys: NDArray[np.integer[Any]]) -> dict[int, Ints]:
    """For each distinct key, in ascending order, the ascending indices at which it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True))
