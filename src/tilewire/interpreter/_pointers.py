"""Pointer provenance: which tensor a pointer was derived from, and whether `tw.remote` translated it.

Both travel in the type of the pointer's handle, which Triton's interpreter keeps through arithmetic,
broadcasts and reshapes. A cast to an integer drops them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton.language as tl

from tilewire.interpreter._scheduler import scheduler

if TYPE_CHECKING:
    from tilewire.interpreter._heap import Heap


class Bounds(NamedTuple):
    """The bytes that a kernel may reach through one argument: all of its storage, as for any view in torch.

    With a `heap`, they are offsets, and hold on every rank.
    """

    start: int
    stop: int
    heap: Heap | None
    label: str

    @classmethod
    def of(cls, tensor: torch.Tensor, argument: str) -> Bounds:
        storage = tensor.untyped_storage()
        start, label = storage.data_ptr(), f"argument `{argument}`"
        for heap in scheduler.heaps:
            if (owner := heap.owner_of(start)) is not None:
                offset = start - heap.bases[owner]
                if storage.nbytes() >= heap.nbytes:  # the runtime's own tensors are views of a whole heap
                    offset += int(tensor.storage_offset()) * tensor.itemsize
                if allocation := heap.allocation_before(offset):
                    return cls(allocation.start, allocation.stop, heap, f"{label} ({allocation.label})")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(start, start + storage.nbytes(), None, f"{label} ({dtype}, shape {tuple(tensor.shape)})")


class Pointer(tl.pointer_type):  # type: ignore[misc]
    """Each lane must stay within one of `bounds`, if any are known. `heap` is set if all lanes are remote."""

    def __init__(self, element_ty: tl.dtype, bounds: tuple[Bounds, ...], heap: Heap | None = None) -> None:
        super().__init__(element_ty)
        self.bounds, self.heap = bounds, heap


def bounds_of(pointer: tl.dtype | None) -> tuple[Bounds, ...]:
    return pointer.bounds if type(pointer) is Pointer else ()


def retyped(old: tl.dtype, new: tl.dtype) -> tl.dtype:
    """The type of a value of type `old` that is cast to `new`."""
    return Pointer(new.element_ty, old.bounds, old.heap) if type(old) is Pointer and new.is_ptr() else new


def mixed(first: tl.dtype, second: tl.dtype) -> tl.dtype:
    """The type of a block whose lanes come from two others."""
    if type(first) is not Pointer or first is second:
        return first
    if type(second) is not Pointer:
        return second
    bounds = tuple(dict.fromkeys(first.bounds + second.bounds)) if first.bounds and second.bounds else ()
    return Pointer(first.element_ty, bounds, first.heap if first.heap is second.heap else None)
