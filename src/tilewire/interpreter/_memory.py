"""Every load, store, atomic and copy passes through here. Addresses are flat, and hold active lanes only."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from tilewire.interpreter import _raw as raw
from tilewire.interpreter._access import locate
from tilewire.interpreter._floats import Array
from tilewire.interpreter._heap import open_heaps
from tilewire.interpreter._scheduler import Watch, scheduler


def _admit(addresses: Array, itemsize: int, pointer: tl.dtype | None, writes: bool) -> None:
    for heap, owner, lanes in locate(addresses, itemsize, pointer, "writes" if writes else "reads"):
        if heap and heap.meters and owner != heap.rank:
            heap.count(owner, lanes - heap.bases[owner], itemsize, writes)


def _note_read(addresses: Array, values: Array, polled: bool) -> None:
    for loop in scheduler.program.loops:
        loop.read(Watch(addresses, values), polled)


def load(addresses: Array, dtype: np.dtype[Any], pointer: tl.dtype, volatile: bool) -> Array:
    _admit(addresses, dtype.itemsize, pointer, writes=False)
    values = raw.load(addresses, dtype)
    _note_read(addresses, values, volatile)
    return values


def store(addresses: Array, values: Array, pointer: tl.dtype) -> None:
    _admit(addresses, values.itemsize, pointer, writes=True)
    raw.store(addresses, values)


def atomic(
    kind: str, addresses: Array, pointer: tl.dtype, sem: str, scope: str, perform: Callable[[], Array]
) -> Array:
    """Let `perform` do an atomic "load", "store" or "update", and return the values that it found."""
    itemsize = max(pointer.element_ty.primitive_bitwidth // 8, 1)
    _admit(addresses, itemsize, pointer, writes=kind != "load")
    old = perform()
    if kind != "store":
        _note_read(addresses, old, polled=True)
    return old


def box_addresses(address: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    addresses = np.array([address], np.int64)
    for length, stride in zip(shape, strides, strict=True):
        addresses = (addresses[:, None] + np.arange(length) * stride).ravel()
    return addresses.view(np.uint64)


def admit_box(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    pointer: tl.dtype | None,
    writes: bool,
) -> None:
    """Announce an access to a strided box. Unless someone counts its elements, two corners stand for it."""
    if any(heap.meters for heap in open_heaps):
        addresses = box_addresses(address, shape, strides)
    else:
        extent = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        addresses = np.array([address, address + extent], np.uint64)
    _admit(addresses, itemsize, pointer, writes)


def copy(dst: torch.Tensor, src: torch.Tensor) -> None:
    for tensor, writes in (src, False), (dst, True):
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        admit_box(tensor.data_ptr(), tensor.shape, strides, tensor.itemsize, None, writes)
    dst.data.copy_(src.data)
