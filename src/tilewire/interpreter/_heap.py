"""What the interpreter knows of a world's symmetric heap."""

import bisect
import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tilewire.interpreter._check import Check
from tilewire.interpreter._floats import Array
from tilewire.interpreter._scheduler import scheduler

open_heaps: list["Heap"] = []


class Allocation(NamedTuple):
    start: int
    stop: int
    label: str


@dataclass
class Traffic:
    """Bytes that this rank has moved from and to offsets `start` to `stop` of each other rank's heap."""

    start: int
    stop: int
    loaded: Counter[int] = field(default_factory=Counter)
    stored: Counter[int] = field(default_factory=Counter)


class Heap:
    """One rank's view of a world. `heaps` holds every rank's heap as this process maps it."""

    def __init__(
        self,
        rank: int,
        heaps: Sequence[torch.Tensor],
        peers: torch.Tensor,
        alarm: Array,
        check: Check | None = None,
        shadow: mmap.mmap | None = None,
        shadow_fd: int | None = None,
    ) -> None:
        if check is not None:
            raise NotImplementedError("the race checker is not available yet")
        self.rank, self.ranks = rank, len(heaps)
        self.bases = [heap.data_ptr() for heap in heaps]
        self.nbytes = heaps[rank].numel()
        self.table = peers.data_ptr()
        self.meters: list[Traffic] = []
        self._alarm = alarm
        self._starts: list[int] = []
        self._allocations: list[Allocation] = []
        open_heaps.append(self)
        scheduler.alarms.append(alarm)

    @staticmethod
    def shadow_size(ranks: int, heap_nbytes: int) -> int:
        """The size of the mapping that the ranks' checkers share."""
        return mmap.PAGESIZE

    def allocated(self, offset: int, nbytes: int, label: str) -> None:
        index = bisect.bisect(self._starts, offset)
        self._starts.insert(index, offset)
        self._allocations.insert(index, Allocation(offset, offset + nbytes, label))

    def freed(self, offset: int) -> None:
        index = self._starts.index(offset)
        del self._starts[index], self._allocations[index]

    def depart(self) -> object:
        """Call before a meeting of the hosts, and bring the result."""
        return None

    def arrive(self, departures: Sequence[object]) -> None:
        """Call after the meeting, with what every rank brought."""

    def close(self) -> None:
        if self in open_heaps:
            del scheduler.alarms[open_heaps.index(self)]
            open_heaps.remove(self)

    @contextmanager
    def traffic(self, start: int = 0, stop: int | None = None) -> Iterator[Traffic]:
        """Count the bytes that kernels and copies move to and from other ranks. Atomics count as stores."""
        meter = Traffic(start, self.nbytes if stop is None else stop)
        self.meters.append(meter)
        try:
            yield meter
        finally:
            self.meters = [other for other in self.meters if other is not meter]

    def count(self, owner: int, offsets: Array, itemsize: int, writes: bool) -> None:
        for meter in self.meters:
            inside = np.count_nonzero((offsets >= meter.start) & (offsets < meter.stop))
            (meter.stored if writes else meter.loaded)[owner] += int(inside) * itemsize

    def allocation_before(self, offset: int) -> Allocation | None:
        """The last live allocation that starts at or before `offset`."""
        index = bisect.bisect(self._starts, offset)
        return self._allocations[index - 1] if index else None
