"""One access to memory, and where it lands. An illegal one is an error here, before it can do harm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import triton.language as tl

from tilewire.errors import RaceError
from tilewire.interpreter import _raw as raw
from tilewire.interpreter import _sites as sites
from tilewire.interpreter._modes import Mode
from tilewire.interpreter._numbers import Array
from tilewire.interpreter._pointers import Bounds, Pointer, bounds_of
from tilewire.interpreter._scheduler import scheduler

if TYPE_CHECKING:
    from tilewire.interpreter._heap import Heap

# A pointer that cannot be translated may yet be masked off. So it is aimed at addresses that no process
# has, which say what was wrong with it if it is ever used.
_NOT_SYMMETRIC = 1 << 61
_WRONG_CALLER = 3 << 60
_NO_SUCH_RANK = 3 << 61
_RANK_SHIFT = 28


class Piece(NamedTuple):
    """The lanes of an access that land in one allocation, or outside all heaps if `heap` is None."""

    heap: Heap | None
    owner: int
    addresses: Array


@dataclass(slots=True)
class Access:
    """`size` bytes at each of `addresses`. The arrays have an element for each active lane."""

    addresses: Array
    size: int
    mode: Mode
    pieces: list[Piece]
    rows: tuple[int, int] | None = None  # with one address: only this many bytes, at this stride
    found: Array | None = None  # what an atomic read
    left: Array | None = None  # and, if it wrote integers, what they then were
    wanted: Array | None = None  # what a wait needs to find, at least


def aim(heap: Heap, addresses: Array, caller: int, ranks: Array) -> tuple[Array, Array]:
    """Addresses and ranks that are safe to translate, and that go astray where the given ones would."""
    if caller != heap.rank and (ranks != caller).any():
        return np.where(ranks == caller, addresses, np.uint64(_WRONG_CALLER)), np.full_like(ranks, caller)
    base = heap.bases[heap.rank]
    if not base <= addresses.item(0) < base + heap.nbytes and not (addresses - base < heap.nbytes).any():
        return np.full_like(addresses, _NOT_SYMMETRIC), np.full_like(ranks, heap.rank)
    if ranks.size == 1 and 0 <= ranks.item() < heap.ranks:
        return addresses, ranks
    exists = (ranks >= 0) & (ranks < heap.ranks)
    astray = (_NO_SUCH_RANK + (ranks.astype(np.int64) << _RANK_SHIFT)).astype(np.uint64)
    return np.where(exists, addresses, astray), np.where(exists, ranks, heap.rank)


def locate(addresses: Array, size: int, pointer: tl.dtype | None, mode: Mode) -> Iterator[Piece]:
    """Split an access by where it lands. Raises `RaceError` if a lane has no right to be there."""
    bounds = bounds_of(pointer)
    while True:
        if addresses.size == 1:
            low = high = addresses.item()
        else:
            low, high = int(addresses.min()), int(addresses.max())
        heap, owner, limit = _within(bounds, low, size, mode) if bounds else _region(low, size, pointer, mode)
        if heap and owner != heap.rank and mode.kind == "update" and not heap.has_remote_atomics:
            what = f"read-modify-write on {heap.name_address(low)}, which a link without atomics cannot do"
            raise _illegal(heap, mode, what)
        inside = None if high + size <= limit else addresses <= max(limit - size, low)
        lanes = addresses if inside is None else addresses[inside]
        if heap is None and not bounds and not raw.is_mapped(low, min(high + size, limit)):
            _require_mapped(lanes, size, mode)  # they may lie in several tensors
        yield Piece(heap, owner, lanes)
        if inside is None or inside.all():
            return
        addresses = addresses[~inside]


def _within(bounds: tuple[Bounds, ...], address: int, size: int, mode: Mode) -> tuple[Heap | None, int, int]:
    """As `_region`, for a pointer whose tensor is known."""
    misses = []
    for start, stop, heap, label in bounds:
        owner = heap.owner_of(address) if heap else None
        base = heap.bases[heap.rank if owner is None else owner] if heap else 0
        if base + start <= address and address + size <= base + stop:
            return heap, owner or 0, base + stop
        first = address - base - start
        misses.append((first if first < 0 else max(first, stop - start), stop - start, heap, owner, label))
    byte, nbytes, heap, owner, label = min(misses, key=lambda miss: max(-miss[0], miss[0] - miss[1]))
    place = f"byte {byte} of {label}" + ("" if owner is None else f" on rank {owner}")
    place += f", whose storage has {nbytes} bytes"
    if heap and owner is None:
        place = f"an address beyond the heap, through {label}"
    heap = heap or _world_of_program()
    astray = _describe_astray(address, heap) if heap else None
    raise _out_of_bounds(heap, mode, f"{astray}, through {label}" if astray else place)


def _require_mapped(addresses: Array, size: int, mode: Mode) -> None:
    """A cast to an integer hides that a pointer is remote, so every address is looked at."""
    for address in np.unique(addresses).tolist():
        if not raw.is_mapped(address, address + size):
            heap = _world_of_program()
            place = _describe_astray(address, heap) if heap else None
            raise _out_of_bounds(heap, mode, place or f"address {address:#x}, outside any live allocation")


def _region(address: int, size: int, pointer: tl.dtype | None, mode: Mode) -> tuple[Heap | None, int, int]:
    """The heap and the rank that `address` belongs to, and where its allocation or private stretch ends."""
    next_heap = 1 << 64
    for heap in scheduler.heaps:
        for owner, base in enumerate(heap.bases):
            if address < base:
                next_heap = min(next_heap, base)
            elif address < base + heap.nbytes:
                nearest = heap.allocation_before(address - base)
                if nearest and address - base + size <= nearest.stop:
                    return heap, owner, base + nearest.stop
                first = max(address - base, nearest.stop if nearest else 0)
                place = f"byte {first} of rank {owner}'s heap, outside any live allocation"
                if nearest:
                    place += f": the one before, {nearest.label}, ends at byte {nearest.stop}"
                raise _out_of_bounds(heap, mode, place)
    if isinstance(pointer, Pointer) and pointer.heap:
        beyond = "a remote address beyond the heap, outside any live allocation"
        raise _out_of_bounds(pointer.heap, mode, _describe_astray(address, pointer.heap) or beyond)
    return None, 0, next_heap


def _describe_astray(address: int, heap: Heap) -> str | None:
    if abs(address - _NOT_SYMMETRIC) < 1 << 48:
        return "a remote address of a tensor that is not symmetric (allocate it with world.empty or the like)"
    if abs(address - _WRONG_CALLER) < 1 << 48:
        return (
            f"an address translated for a caller that is not rank {heap.rank} (give the caller's rank first)"
        )
    if abs(address - _NO_SUCH_RANK) < 1 << 60:
        rank = (address - _NO_SUCH_RANK + (1 << _RANK_SHIFT - 1)) >> _RANK_SHIFT
        return f"the heap of rank {rank}, which does not exist: the ranks are 0 to {heap.ranks - 1}"
    return None


def _world_of_program() -> Heap | None:
    return next((heap for heap in scheduler.heaps if heap.concerns(scheduler.program.work)), None)


def _out_of_bounds(heap: Heap | None, mode: Mode, place: str) -> RaceError:
    return _illegal(heap, mode, f"out-of-bounds access to {place}")


def _illegal(heap: Heap | None, mode: Mode, what: str) -> RaceError:
    who = f"rank {heap.rank}, {scheduler.program}" if heap else scheduler.program
    message = f"{what}\n  {who}, {mode}{sites.describe(sites.kernel_site())}"
    return heap.fault(message) if heap else RaceError(message)
