"""What the interpreter knows of a world's symmetric heap."""

import bisect
import mmap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewire.errors import RaceError
from tilewire.interpreter._check import Check
from tilewire.interpreter._checker import Checker, shadow_size
from tilewire.interpreter._modes import Mode
from tilewire.interpreter._numbers import Array
from tilewire.interpreter._scheduler import Work, scheduler
from tilewire.interpreter._torch_ops import follow_torch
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


class Heap:
    """One rank's view of a world. `heaps` holds every rank's heap as this process maps it.

    With `check`, all ranks give the same zero-filled file of `shadow_size` bytes: its mapping as `shadow`
    and its descriptor as `shadow_fd`. `on_fault` is told of each `RaceError` before it is raised.
    """

    def __init__(
        self,
        rank: int,
        heaps: Sequence[torch.Tensor],
        peers: torch.Tensor,
        alarm: Array,
        check: Check | None = None,
        shadow: mmap.mmap | None = None,
        shadow_fd: int | None = None,
        on_fault: Callable[[RaceError], object] = lambda error: None,
    ) -> None:
        self.rank, self.ranks = rank, len(heaps)
        self.bases = [heap.data_ptr() for heap in heaps]
        self.nbytes = heaps[rank].numel()
        self.table, self.alarm = peers.data_ptr(), alarm
        self.meters: list[Traffic] = []
        self._words, self._on_fault = peers.numpy(), on_fault
        has_atomics = bool(self._words[layout.HAS_ATOMICS.value])
        self.has_remote_atomics = has_atomics and (check is None or check.remote_atomics)
        self._starts: list[int] = []
        self._allocations: list[Allocation] = []
        self.checker: Checker | None = None
        if check is not None:
            if shadow is None or shadow_fd is None:
                raise ValueError("the race checker needs both shadow and shadow_fd")
            self.checker = Checker(self, check, shadow, shadow_fd)
            scheduler.checkers.append(self.checker)
        scheduler.heaps.append(self)
        follow_torch()

    @staticmethod
    def shadow_size(ranks: int) -> int:
        """The size of the file that the ranks' checkers share. Little of it is ever touched."""
        return shadow_size(ranks)

    def allocated(self, offset: int, nbytes: int, label: str) -> None:
        index = bisect.bisect(self._starts, offset)
        self._starts.insert(index, offset)
        self._allocations.insert(index, Allocation(offset, offset + nbytes, label))

    def freed(self, offset: int) -> None:
        index = self._starts.index(offset)
        del self._starts[index], self._allocations[index]

    def depart(self) -> Any:
        """Call before a meeting of all the hosts, and bring the result."""
        return self.checker.depart() if self.checker else None

    def arrive(self, departures: Sequence[Any]) -> None:
        """Call after the meeting, with what every rank brought."""
        if self.checker:
            self.checker.arrive(departures)

    def close(self) -> None:
        if self in scheduler.heaps:
            scheduler.heaps.remove(self)
        if self.checker:
            scheduler.checkers.remove(self.checker)
            self.checker = None
            follow_torch()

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
        return bool(self.alarm[0] or self._words[layout.FAULTED.value])

    def fault(self, message: str) -> RaceError:
        error = RaceError(message)
        self._on_fault(error)
        return error

    def concerns(self, work: Work) -> bool:
        """Whether `work` may belong to this world: its arguments do, or belong to no other."""
        addresses = [tensor.data_ptr() for _, tensor in work.tensors]
        worlds = [
            heap for heap in scheduler.heaps if heap.table in addresses or any(map(heap.holds, addresses))
        ]
        return self in worlds or not worlds

    def name_address(self, address: int) -> str:
        for owner, base in enumerate(self.bases):
            if 0 <= address - base < self.nbytes and (allocation := self.allocation_before(address - base)):
                return f"byte {address - base - allocation.start} of rank {owner}'s {allocation.label}"
        for work in scheduler.queue:
            for name, tensor in work.tensors:
                storage = tensor.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return f"byte {address - tensor.data_ptr()} of argument `{name}` of {work.name}"
        return f"address {address:#x}"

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
