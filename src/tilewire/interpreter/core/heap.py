"""Where a world's symmetric heaps and their allocations lie in this process."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tilewire.errors import RaceError
from tilewire.interpreter.core.modes import Mode
from tilewire.interpreter.core.raw import Array
from tilewire.language import layout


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


class HeapMap:
    """One rank's view of a world. `heaps` holds every rank's heap as this process maps it.

    `on_fault` is told of each `RaceError` before it is raised. `shared_fd` is any file that all ranks share.
    """

    def __init__(
        self,
        rank: int,
        heaps: Sequence[torch.Tensor],
        peers: torch.Tensor,
        abort_flag: Array,
        on_fault: Callable[[RaceError], object],
        shared_fd: int | None = None,
    ) -> None:
        self.rank, self.ranks = rank, len(heaps)
        self.bases = [heap.data_ptr() for heap in heaps]
        self.nbytes = heaps[rank].numel()
        self.table, self.abort_flag = peers.data_ptr(), abort_flag
        self.shared_fd = shared_fd
        self.meters: list[Traffic] = []
        self._words, self._on_fault = peers.numpy(), on_fault
        self.has_remote_atomics = bool(self._words[layout.HAS_ATOMICS.value])
        self._starts: list[int] = []
        self._allocations: list[Allocation] = []

    def allocated(self, offset: int, nbytes: int, label: str) -> None:
        index = bisect.bisect(self._starts, offset)
        self._starts.insert(index, offset)
        self._allocations.insert(index, Allocation(offset, offset + nbytes, label))

    def freed(self, offset: int) -> None:
        index = self._starts.index(offset)
        del self._starts[index], self._allocations[index]

    @contextmanager
    def traffic(self, start: int = 0, stop: int | None = None) -> Iterator[Traffic]:
        """Count the bytes that kernels and copies move to and from other ranks. Atomics count as stores."""
        meter = Traffic(start, self.nbytes if stop is None else stop)
        self.meters.append(meter)
        try:
            yield meter
        finally:
            self.meters = [other for other in self.meters if other is not meter]

    def count(self, owner: int, addresses: Array, size: int, mode: Mode) -> None:
        offsets = addresses.view(np.int64) - self.bases[owner]
        for meter in self.meters:
            inside = (offsets + size).clip(meter.start, meter.stop) - offsets.clip(meter.start, meter.stop)
            (meter.stored if mode.writes else meter.loaded)[owner] += int(inside.sum())

    @property
    def has_faulted(self) -> bool:
        return bool(self.abort_flag[0] or self._words[layout.FAULTED.value])

    def fault(self, message: str) -> RaceError:
        error = RaceError(message)
        self._on_fault(error)
        return error

    def name_address(self, address: int) -> str | None:
        owner = self.owner_of(address)
        if owner is None or not (allocation := self.allocation_before(offset := address - self.bases[owner])):
            return None
        return f"byte {offset - allocation.start} of rank {owner}'s {allocation.label}"

    def owner_of(self, address: int) -> int | None:
        for owner, base in enumerate(self.bases):
            if 0 <= address - base < self.nbytes:
                return owner
        return None

    def holds(self, address: int) -> bool:
        return self.owner_of(address) is not None

    def in_table(self, address: int) -> bool:
        return 0 <= address - self.table < self._words.nbytes

    def allocation_before(self, offset: int) -> Allocation | None:
        """The last live allocation that starts at or before `offset`."""
        index = bisect.bisect(self._starts, offset)
        return self._allocations[index - 1] if index else None
