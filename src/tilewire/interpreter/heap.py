"""A world's symmetric heap, as the runtime hands it to the interpreter."""

import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilewire.errors import RaceError
from tilewire.interpreter.checker.checker import Checker
from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.checker.shadow import shadow_size
from tilewire.interpreter.checker.torch_ops import update_hooks
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.language import layout


class Heap(HeapMap):
    """Kernels can reach it, and with `check` a checker observes them, until it is closed.

    With `check`, all ranks give the same zero-filled file of `shadow_size` bytes: its mapping as `shadow`
    and its descriptor as `shadow_fd`.
    """

    def __init__(
        self,
        rank: int,
        heaps: Sequence[torch.Tensor],
        peers: torch.Tensor,
        abort_flag: Array,
        check: Check | None = None,
        shadow: mmap.mmap | None = None,
        shadow_fd: int | None = None,
        on_fault: Callable[[RaceError], object] = lambda error: None,
        shared_fd: int | None = None,
    ) -> None:
        super().__init__(rank, heaps, peers, abort_flag, on_fault, shared_fd)
        self._checker: Checker | None = None
        if check is not None:
            if shadow is None or shadow_fd is None:
                raise ValueError("the race checker needs both shadow and shadow_fd")
            self.has_remote_atomics &= check.remote_atomics
            self._checker = Checker(self, check, shadow, shadow_fd)
            scheduler.observers.append(self._checker)
        scheduler.heaps.append(self)
        while _outside_worlds:  # its checker knows of no peers, and would take a wait for a deadlock
            _outside_worlds.pop().close()
        update_hooks()

    @staticmethod
    def shadow_size(ranks: int) -> int:
        """The size of the file that the ranks' checkers share. Little of it is ever touched."""
        return shadow_size(ranks)

    def depart(self) -> Any:
        """Call before a host barrier, and pass the result to every rank's `arrive`."""
        return self._checker.depart() if self._checker else None

    def arrive(self, departures: Sequence[Any]) -> None:
        """Call after a host barrier."""
        if self._checker:
            self._checker.arrive(departures)

    def host_clock(self) -> Any:
        """What this host has waited for, for the `follow` of a rank that gets a message from it."""
        return self._checker.host_clock() if self._checker else None

    def follow(self, clock: Any) -> None:
        if self._checker:
            self._checker.follow(clock)

    def close(self) -> None:
        if self in scheduler.heaps:
            scheduler.heaps.remove(self)
        if self._checker:
            scheduler.observers.remove(self._checker)
            self._checker = None
            update_hooks()


_outside_worlds: list[Heap] = []


def check_outside_worlds(check: Check) -> None:
    """Until a world opens, look for races among this process's own programs and streams."""
    fd = os.memfd_create("tilewire")
    os.ftruncate(fd, shadow_size(1))
    memory = torch.zeros(layout.HEAP_ALIGNMENT.value, dtype=torch.uint8)
    table = torch.zeros(layout.DISTANCES.value + 1, dtype=torch.int64)
    heap = Heap(0, [memory], table, np.zeros(1, np.int64), check, mmap.mmap(fd, 0), fd)
    vars(heap)["memory"] = memory  # so that no other tensor gets its addresses
    _outside_worlds.append(heap)


def checked_heaps() -> dict[int, Heap]:
    """Those of the open worlds that have a checker, by a number that all ranks of a world agree on."""
    return {
        os.fstat(heap.shared_fd).st_ino: heap
        for heap in scheduler.heaps
        if isinstance(heap, Heap) and heap._checker and heap.shared_fd is not None
    }


def is_symmetric(tensor: torch.Tensor) -> bool:
    return any(heap.holds(tensor.data_ptr()) for heap in scheduler.heaps)
