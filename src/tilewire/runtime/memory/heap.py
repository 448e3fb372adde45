"""Tensors on the symmetric heap, and the agreement that keeps their offsets equal on all ranks."""

import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewire.errors import HeapExhausted
from tilewire.runtime.control.node import Control
from tilewire.runtime.device.base import Device
from tilewire.runtime.memory.allocator import Allocator
from tilewire.runtime.memory.factories import Fill
from tilewire.runtime.regions import Regions

_PACKAGE = str(Path(__file__).parents[2])

# While one rank's thread collects, another's `gc.collect()` would return at once.
_collecting = threading.Lock()


@dataclass(frozen=True)
class _Allocation:
    label: str
    nbytes: int
    itemsize: int


def describe_request(factory: str, like: torch.Tensor) -> str:
    return f"{factory}({tuple(like.shape)}, dtype={like.dtype})"


def _call_site() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class SymmetricHeap:
    """`sync_and_gather(topic, value)` finishes this rank's work and returns every rank's value."""

    def __init__(
        self,
        device: Device,
        control: Control,
        regions: Regions,
        sync_and_gather: Callable[[str, Any], list[Any]],
    ) -> None:
        self._device, self._control, self._regions = device, control, regions
        self._sync_and_gather = sync_and_gather
        self._allocator = Allocator(regions.tensors, regions.end)
        self._allocations: dict[int, _Allocation] = {}
        self._made = 0
        self._just_dropped: deque[int] = deque()  # finalizers append to it, from any thread
        self._dropped: set[int] = set()  # here, but not yet on every rank
        control.locate = self._name_flag

    def allocate(self, name: str, like: torch.Tensor, fill: Fill | None) -> torch.Tensor:
        """A tensor with the shape, strides and type of the dense tensor `like`, filled on every rank."""
        request, nbytes = describe_request(name, like), like.nbytes
        offset = self._reserve(request, nbytes)
        if offset is None:
            with _collecting:
                gc.collect()  # dropped tensors may be caught in reference cycles
            offset = self._reserve(request, nbytes)
        if offset is None:
            raise HeapExhausted(
                f"{request} asks for {nbytes:,} bytes, but the symmetric heap has {self._allocator.free:,} "
                f"free of {self._regions.heap_size:,} (the largest block is "
                f"{self._allocator.largest_hole:,}); raise heap_size, or drop tensors on every rank"
            )
        self._made += 1
        label = f"allocation {self._made}, {request} at {_call_site()}"
        self._allocations[offset] = _Allocation(label, nbytes, like.dtype.itemsize)
        self._device.allocated(offset, nbytes, label)

        # Through DLPack the block gets a storage of its own, which lives as long as any view of it.
        block = self._device.heaps[self._control.rank][offset : offset + max(nbytes, 1)]
        storage = torch.from_dlpack(block).untyped_storage()
        weakref.finalize(storage, self._just_dropped.append, offset).atexit = False
        tensor = torch.empty(0, dtype=like.dtype, device=block.device)
        tensor.set_(storage, 0, like.shape, like.stride())
        if fill:
            fill(tensor)
        self._sync_and_gather("an allocation's end", None)
        return tensor

    def _reserve(self, request: str, nbytes: int) -> int | None:
        # Drops are read before the device is synchronised, so work queued before a drop has finished.
        while self._just_dropped:
            self._dropped.add(self._just_dropped.popleft())
        sides = self._sync_and_gather("an allocation", (request, self._dropped))
        self._control.require_equal("ranks allocate differently", [theirs for theirs, _ in sides])
        for offset in sorted(set.intersection(*(dropped for _, dropped in sides))):
            self._allocator.release(offset)
            self._device.freed(offset)
            self._dropped.remove(offset)
            del self._allocations[offset]
        return self._allocator.allocate(nbytes)

    def _name_flag(self, offset: int) -> str:
        for start, allocation in list(self._allocations.items()):
            if start <= offset < start + allocation.nbytes:
                return f"index {(offset - start) // allocation.itemsize} of {allocation.label}"
        return self._regions.name_own_flag(offset)
