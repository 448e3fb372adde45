"""Every load, store, atomic and copy passes through here. Addresses are flat, and hold active lanes only."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tilewire.interpreter.core import raw
from tilewire.interpreter.core.access import UNKNOWN, Access, Provenance
from tilewire.interpreter.core.modes import LOAD, STORE, VOLATILE_LOAD, Mode
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.validation import locate
from tilewire.interpreter.core.work import Watch


def describe(addresses: Array, size: int, pointer: Provenance, mode: Mode) -> Access:
    """An access that is about to be made. Raises `RaceError` if it is illegal."""
    segments = list(locate(addresses, size, pointer, mode))
    for heap, owner, lanes in segments:
        if heap and heap.meters and owner != heap.rank:
            heap.count(owner, lanes, size, mode)
    return Access(addresses, size, mode, segments)


def _observe(addresses: Array, size: int, pointer: Provenance, mode: Mode) -> None:
    """Validate a plain access, and show it to the observer."""
    access = describe(addresses, size, pointer, mode)
    if on_access := scheduler.program.work.on_access:
        on_access(access, None)


def _note_read(addresses: Array, values: Array, polled: bool) -> None:
    for loop in scheduler.program.loops:
        loop.read(Watch(addresses, values, polled=polled))


def load(addresses: Array, dtype: np.dtype[Any], pointer: Provenance, volatile: bool) -> Array:
    if volatile:
        return atomic(
            describe(addresses, dtype.itemsize, pointer, VOLATILE_LOAD), lambda: raw.load(addresses, dtype)
        )
    _observe(addresses, dtype.itemsize, pointer, LOAD)
    values = raw.load(addresses, dtype)
    _note_read(addresses, values, polled=False)
    return values


def store(addresses: Array, values: Array, pointer: Provenance) -> None:
    _observe(addresses, values.itemsize, pointer, STORE)
    raw.store(addresses, values)


def atomic(access: Access, instruction: Callable[[], Array], expected: Array | None = None) -> Array:
    """Carry out an atomic, and return what it found. A compare-and-swap gives what it `expected`."""
    on_access, loops = scheduler.program.work.on_access, scheduler.program.loops

    def perform() -> None:
        access.found = instruction()
        if expected is not None and (raw.bits(access.found) != raw.bits(expected)).all():
            access.mode = access.mode._replace(kind="load")
        if (on_access or loops) and access.mode.writes and access.found.dtype.kind in "iu":
            access.left = raw.load(access.addresses, access.found.dtype)

    if on_access:
        on_access(access, perform)
    else:
        perform()
    assert access.found is not None
    if access.mode.kind != "store":
        _note_read(access.addresses, access.found, polled=True)
    if access.left is not None:
        for loop in loops:
            loop.wrote(access.addresses, access.left)
    return access.found


def observe_box(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    size: int,
    pointer: Provenance,
    mode: Mode,
) -> None:
    """As `_observe`, for a box of elements of `size` bytes. Strides count bytes."""
    outer: list[tuple[int, int]] = []
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if stride == size and not outer:
            size *= length
        elif stride and length > 1:
            outer.append((stride, length))
    on_access, counted = scheduler.program.work.on_access, any(heap.meters for heap in scheduler.heaps)
    is_tile = len(outer) == 1 and outer[0][0] > size
    if counted or (on_access and not is_tile):
        rows = np.array([address], np.int64)
        for stride, length in outer:
            rows = (np.arange(length)[:, None] * stride + rows).ravel()
        _observe(rows.view(np.uint64), size, pointer, mode)
        return
    extent = size + sum(stride * (length - 1) for stride, length in outer)
    access = describe(np.array([address], np.uint64), extent, pointer, mode)
    if on_access:
        access.rows = size, outer[0][0]
        on_access(access, None)


def observe_tensors(uses: Iterable[tuple[torch.Tensor, Mode]]) -> None:
    for tensor, mode in uses:
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        observe_box(tensor.data_ptr(), tensor.shape, strides, tensor.itemsize, UNKNOWN, mode)


def copy(dst: torch.Tensor, src: torch.Tensor) -> None:
    observe_tensors([(src, LOAD), (dst, STORE)])
    dst.data.copy_(src.data)
