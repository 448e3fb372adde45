"""A world's symmetric heap, as the runtime hands it to the interpreter."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewire.errors import RaceError
from tilewire.interpreter.checker.checker import Checker
from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.checker.shadow import shadow_size
from tilewire.interpreter.checker.torch_ops import update_hooks
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.core.scheduler import scheduler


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

    def close(self) -> None:
        if self in scheduler.heaps:
            scheduler.heaps.remove(self)
        if self._checker:
            scheduler.observers.remove(self._checker)
            self._checker = None
            update_hooks()
