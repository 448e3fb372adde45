"""A deterministic allocator of offsets: ranks that make the same calls get the same answers."""

import bisect

from tilewire.runtime.regions import aligned


class Allocator:
    """Best fit over the bytes from `start` to `stop`, merging neighbours as they are freed."""

    def __init__(self, start: int, stop: int) -> None:
        self._holes = [(start, stop)]  # sorted, and no two touch
        self._ends: dict[int, int] = {}

    @property
    def free(self) -> int:
        return sum(stop - start for start, stop in self._holes)

    @property
    def largest_hole(self) -> int:
        return max((stop - start for start, stop in self._holes), default=0)

    def allocate(self, nbytes: int) -> int | None:
        """The offset of a new block, or None if no hole is large enough."""
        needed = aligned(max(nbytes, 1))
        fits = [(stop - start, i) for i, (start, stop) in enumerate(self._holes) if stop - start >= needed]
        if not fits:
            return None
        _, index = min(fits)
        start, stop = self._holes[index]
        self._holes[index : index + 1] = [(start + needed, stop)] if start + needed < stop else []
        self._ends[start] = start + needed
        return start

    def release(self, offset: int) -> None:
        start, stop = offset, self._ends.pop(offset)
        first = last = bisect.bisect(self._holes, (start, stop))
        if last < len(self._holes) and self._holes[last][0] == stop:
            stop, last = self._holes[last][1], last + 1
        if first > 0 and self._holes[first - 1][1] == start:
            start, first = self._holes[first - 1][0], first - 1
        self._holes[first:last] = [(start, stop)]
