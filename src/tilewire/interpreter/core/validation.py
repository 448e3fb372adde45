"""Finds where an access lands. An illegal one is an error here, before it can do harm."""

from collections.abc import Iterator

import numpy as np

from tilewire.errors import RaceError
from tilewire.interpreter.core import raw, sites
from tilewire.interpreter.core.access import Bounds, Provenance, Segment
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.modes import Mode
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.core.scheduler import scheduler

# A pointer that cannot be translated may yet be masked off. So it is poisoned: it gets an address that no
# process has, which says what was wrong with it if it is ever used.
_NOT_SYMMETRIC = 1 << 61
_WRONG_CALLER = 3 << 60
_NO_SUCH_RANK = 3 << 61
_RANK_SHIFT = 28


def translatable(heap: HeapMap, addresses: Array, caller: int, ranks: Array) -> tuple[Array, Array]:
    """Addresses and ranks that are safe to translate, with the pointers poisoned that cannot be."""
    if caller != heap.rank and (ranks != caller).any():
        return np.where(ranks == caller, addresses, np.uint64(_WRONG_CALLER)), np.full_like(ranks, caller)
    base = heap.bases[heap.rank]
    if not base <= addresses.item(0) < base + heap.nbytes and not (addresses - base < heap.nbytes).any():
        return np.full_like(addresses, _NOT_SYMMETRIC), np.full_like(ranks, heap.rank)
    if ranks.size == 1 and 0 <= ranks.item() < heap.ranks:
        return addresses, ranks
    exists = (ranks >= 0) & (ranks < heap.ranks)
    poisoned = (_NO_SUCH_RANK + (ranks.astype(np.int64) << _RANK_SHIFT)).astype(np.uint64)
    return np.where(exists, addresses, poisoned), np.where(exists, ranks, heap.rank)


def locate(addresses: Array, size: int, pointer: Provenance, mode: Mode) -> Iterator[Segment]:
    """Split an access by where it lands. Raises `RaceError` if a lane has no right to be there."""
    bounds = pointer.bounds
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
        yield Segment(heap, owner, lanes)
        if inside is None or inside.all():
            return
        addresses = addresses[~inside]


def _within(
    bounds: tuple[Bounds, ...], address: int, size: int, mode: Mode
) -> tuple[HeapMap | None, int, int]:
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
    poisoned = _describe_poisoned(address, heap) if heap else None
    raise _out_of_bounds(heap, mode, f"{poisoned}, through {label}" if poisoned else place)


def _require_mapped(addresses: Array, size: int, mode: Mode) -> None:
    """A cast to an integer hides that a pointer is remote, so every address is looked at."""
    for address in np.unique(addresses).tolist():
        if not raw.is_mapped(address, address + size):
            heap = _world_of_program()
            place = _describe_poisoned(address, heap) if heap else None
            raise _out_of_bounds(heap, mode, place or f"address {address:#x}, outside any live allocation")


def _region(address: int, size: int, pointer: Provenance, mode: Mode) -> tuple[HeapMap | None, int, int]:
    """The heap and the rank that `address` belongs to, and where its allocation or private range ends."""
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
    if pointer.heap:
        beyond = "a remote address beyond the heap, outside any live allocation"
        raise _out_of_bounds(pointer.heap, mode, _describe_poisoned(address, pointer.heap) or beyond)
    return None, 0, next_heap


def _describe_poisoned(address: int, heap: HeapMap) -> str | None:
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


def _world_of_program() -> HeapMap | None:
    return next(iter(scheduler.heaps_of(scheduler.program.work)), None)


def _out_of_bounds(heap: HeapMap | None, mode: Mode, place: str) -> RaceError:
    return _illegal(heap, mode, f"out-of-bounds access to {place}")


def _illegal(heap: HeapMap | None, mode: Mode, what: str) -> RaceError:
    who = f"rank {heap.rank}, {scheduler.program}" if heap else scheduler.program
    message = f"{what}\n  {who}, {mode}{sites.describe(sites.kernel_site())}"
    return heap.fault(message) if heap else RaceError(message)
