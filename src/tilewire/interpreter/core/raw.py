"""Unchecked loads, stores and atomics at numeric addresses. Atomics hold across processes."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from triton._C.libtriton import interpreter as native

Array = NDArray[Any]

_ORDERED = native.MEM_SEMANTIC.ACQUIRE_RELEASE
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_ONE_LANE = np.ones(1, bool)
_MS_ASYNC = 1
_msync = ctypes.PyDLL(None).msync
_msync.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def is_mapped(start: int, stop: int) -> bool:
    """With this flag `msync` does nothing, but fails where a page is missing."""
    page = start - start % mmap.PAGESIZE
    return stop < 1 << 63 and not _msync(page, stop - page, _MS_ASYNC)


def _every_lane(addresses: Array) -> Array:
    return _ONE_LANE if addresses.size == 1 else np.ones(addresses.size, bool)


def bits(values: Array) -> Array:
    return values.view(_BITS[values.itemsize])


def load(addresses: Array, dtype: np.dtype[Any]) -> Array:
    values: Array = native.load(addresses, _every_lane(addresses), np.empty(addresses.size, dtype), dtype)
    return values


def store(addresses: Array, values: Array) -> None:
    native.store(addresses, np.ascontiguousarray(values), _every_lane(addresses))


def view(address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """The memory at `address` as an array. Strides count bytes."""
    layout = {"data": (address, False), "shape": tuple(shape), "strides": tuple(strides)}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "typestr": dtype.str, "version": 3}))


def compare_and_swap(addresses: Array, expected: Array, values: Array) -> Array:
    seen: Array = native.atomic_cas(addresses, bits(expected).copy(), bits(values).copy(), _ORDERED)
    return seen.view(values.dtype)


def integer_atomic(op: str, addresses: Array, values: Array) -> Array:
    """One of Triton's read-modify-writes on 32- or 64-bit integers; returns the old values."""
    operation, values = getattr(native.RMW_OP, op), np.ascontiguousarray(values)
    old: Array = native.atomic_rmw(operation, addresses, values, _every_lane(addresses), _ORDERED)
    return old


def update(addresses: Array, values: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Atomically replace each old value by `combine(old, value)`; returns the old values.

    Triton's own floating-point atomics take a lock that other processes cannot see.
    """
    old = load(addresses, values.dtype)
    lanes, expected = np.arange(addresses.size), old
    while lanes.size:
        seen = compare_and_swap(addresses, expected, combine(expected, values))
        lost = bits(seen) != bits(expected)
        lanes, addresses, values, expected = lanes[lost], addresses[lost], values[lost], seen[lost]
        old[lanes] = expected
    return old
