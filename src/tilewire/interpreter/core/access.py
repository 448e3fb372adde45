"""One access to memory, and what is known of the pointer that it goes through."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.modes import Mode
from tilewire.interpreter.core.raw import Array


class Bounds(NamedTuple):
    """The bytes that a kernel may reach through one argument: all of its storage, as for any view in torch.

    With a `heap`, they are offsets, and hold on every rank.
    """

    start: int
    stop: int
    heap: HeapMap | None
    label: str

    @classmethod
    def of(cls, tensor: torch.Tensor, argument: str, heaps: Iterable[HeapMap]) -> Self:
        storage = tensor.untyped_storage()
        start, label = storage.data_ptr(), f"argument `{argument}`"
        for heap in heaps:
            if (owner := heap.owner_of(start)) is not None:
                offset = start - heap.bases[owner]
                if storage.nbytes() >= heap.nbytes:  # the runtime's own tensors are views of a whole heap
                    offset += int(tensor.storage_offset()) * tensor.itemsize
                if allocation := heap.allocation_before(offset):
                    return cls(allocation.start, allocation.stop, heap, f"{label} ({allocation.label})")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(start, start + storage.nbytes(), None, f"{label} ({dtype}, shape {tuple(tensor.shape)})")


class Provenance(NamedTuple):
    """Where a block of pointers came from."""

    bounds: tuple[Bounds, ...] = ()  # each lane must stay within one of them, if any are known
    heap: HeapMap | None = None  # set if `tw.remote` translated every lane

    def merged(self, other: "Provenance") -> "Provenance":
        """For a block with lanes from both."""
        bounds = tuple(dict.fromkeys(self.bounds + other.bounds)) if self.bounds and other.bounds else ()
        return Provenance(bounds, self.heap if self.heap is other.heap else None)


UNKNOWN = Provenance()


class Segment(NamedTuple):
    """The lanes of an access that land in one allocation, or outside all heaps if `heap` is None."""

    heap: HeapMap | None
    owner: int
    addresses: Array


@dataclass(slots=True)
class Access:
    """`size` bytes at each of `addresses`. The arrays have an element for each active lane."""

    addresses: Array
    size: int
    mode: Mode
    segments: list[Segment]
    rows: tuple[int, int] | None = None  # with one address: only this many bytes, at this stride
    found: Array | None = None  # what an atomic read
    left: Array | None = None  # and, if it wrote integers, what they then were
    wanted: Array | None = None  # what a wait needs to find, at least
