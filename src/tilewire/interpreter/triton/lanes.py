"""Loads, stores and atomics through a masked block of pointers."""

import functools
from collections.abc import Callable

import numpy as np
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter.core import memory, raw
from tilewire.interpreter.core.access import Access
from tilewire.interpreter.core.modes import Mode
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.triton.numbers import convert, decode, numpy_type
from tilewire.interpreter.triton.pointers import provenance_of

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": np.add,
    "FADD": np.add,
    "MIN": np.minimum,
    "UMIN": np.minimum,
    "MAX": np.maximum,
    "UMAX": np.maximum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


class Lanes:
    """The lanes of a block of pointers that a mask leaves active."""

    def __init__(self, pointers: Handle, mask: Handle | None) -> None:
        self._shape, self._active = pointers.data.shape, None
        if mask is not None and np.count_nonzero(mask.data) < mask.data.size:
            self._active = self._spread(mask.data).astype(bool, copy=False)
        pointer = pointers.dtype.scalar
        self._element, self._provenance = pointer.element_ty, provenance_of(pointer)
        self._dtype = numpy_type(self._element)
        self.addresses = self.of(pointers)

    def of(self, block: Handle) -> Array:
        data = self._spread(block.data)
        return data.ravel() if self._active is None else data[self._active]

    def load(self, other: Handle | None, volatile: bool) -> Handle:
        return self._gather(
            lambda: memory.load(self.addresses, self._dtype, self._provenance, volatile), other
        )

    def store(self, value: Handle) -> None:
        if self.addresses.size:
            memory.store(self.addresses, self.of(value), self._provenance)

    def atomic_load(self, mode: Mode, wanted: Handle | None = None) -> Handle:
        def read() -> Array:
            access, zeros = self._access(mode), np.zeros(self.addresses.size, self._dtype)
            access.wanted = None if wanted is None else self.of(wanted)
            # A swap of 0 for 0 changes nothing, and is the one ordered read that takes every type.
            return memory.atomic(access, lambda: raw.compare_and_swap(self.addresses, zeros, zeros))

        return self._gather(read)

    def atomic_store(self, mode: Mode, value: Handle) -> None:
        if self.addresses.size:
            access, values = self._access(mode), self.of(value)
            memory.atomic(access, lambda: self._apply("XCHG", values))

    def update(self, mode: Mode, op: str, value: Handle) -> Handle:
        return self._gather(
            lambda: memory.atomic(self._access(mode), lambda: self._apply(op, self.of(value)))
        )

    def compare_and_swap(self, mode: Mode, expected: Handle, value: Handle) -> Handle:
        old, new = self.of(expected), self.of(value)
        swap = functools.partial(raw.compare_and_swap, self.addresses, old, new)
        return self._gather(lambda: memory.atomic(self._access(mode), swap, old))

    def _spread(self, data: Array) -> Array:
        return data if data.shape == self._shape else np.broadcast_to(data, self._shape)

    def _access(self, mode: Mode) -> Access:
        return memory.describe(self.addresses, self._dtype.itemsize, self._provenance, mode)

    def _gather(self, read: Callable[[], Array], other: Handle | None = None) -> Handle:
        """A block with what `read` gives in the active lanes, and `other` or 0 in the rest."""
        if self._active is None:
            return Handle(read().reshape(self._shape), self._element)
        block = np.zeros(self._shape, self._dtype)
        if other is not None:
            block[...] = other.data
        if self.addresses.size:
            block[self._active] = read()
        return Handle(block, self._element)

    def _apply(self, op: str, values: Array) -> Array:
        """One of Triton's read-modify-writes; returns the old values."""
        if op == "XCHG":
            if values.itemsize < 4:
                return raw.update(self.addresses, values, lambda _, new: new)
            return raw.integer_atomic(op, self.addresses, raw.bits(values)).view(values.dtype)
        if values.dtype.kind in "iu" and values.itemsize >= 4:
            return raw.integer_atomic(op, self.addresses, values)

        def combine(old: Array, new: Array) -> Array:
            result = _COMBINE[op](decode(old, self._element), decode(new, self._element))
            return convert(result, self._element).data  # type: ignore[no-any-return]

        return raw.update(self.addresses, values, combine)
