"""Triton's interpreter backend, with right answers for narrow floats and with all memory access observed."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter.core import memory, raw
from tilewire.interpreter.core.modes import LOAD, STORE, Mode
from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.work import Watch
from tilewire.interpreter.triton.assumptions import report_false_assumption
from tilewire.interpreter.triton.lanes import Lanes
from tilewire.interpreter.triton.numbers import convert, numpy_type, saturate, widen
from tilewire.interpreter.triton.pointers import mixed, provenance_of, retyped

_SEMS = {"RELAXED": "relaxed", "ACQUIRE": "acquire", "RELEASE": "release", "ACQUIRE_RELEASE": "acq_rel"}
_SCOPES = {"CTA": "cta", "GPU": "gpu", "SYSTEM": "sys"}
_POLL_SLEEP_S = 1e-3


def _mode(kind: str, sem: Any, scope: Any) -> Mode:
    return Mode(kind, _SEMS[sem.name], _SCOPES[scope.name])


def _as_handle(mask: Handle | Array | None) -> Handle | None:
    """Older Tritons give the mask of a block pointer or a descriptor as a bare array."""
    return Handle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask


class Builder(stock.InterpreterBuilder):  # type: ignore[misc]
    """Trailing arguments that differ between versions of Triton, such as cache hints, are taken as `*_`."""

    def __init__(self) -> None:
        super().__init__()
        # A GPU checks for overflow only in debug builds, and here the check would double the time.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    @property
    def grid_idx(self) -> tuple[int, int, int]:
        return scheduler.program.ids

    @property
    def grid_dim(self) -> tuple[int, int, int]:
        return scheduler.program.work.grid

    def get_bf16(self, value: float) -> Handle:
        return convert(np.array([value]), tl.bfloat16)

    def cast_impl(self, src: Handle, dst_type: tl.dtype) -> Handle:
        values, target = widen(src).data, dst_type.scalar
        if values.dtype.kind == "f" and target.is_int() and target != tl.int1:
            return Handle(saturate(values, numpy_type(target)), target)
        return convert(values, target)

    def create_fp_to_fp(self, src: Handle, dst_type: tl.dtype, rounding_mode: Any) -> Handle:
        if "fp8e4b15" in (src.dtype.scalar.name, dst_type.scalar.name):
            return super().create_fp_to_fp(src, dst_type, rounding_mode)
        nearest = self.cast_impl(src, dst_type)
        if rounding_mode == ir.ROUNDING_MODE.RTZ:
            overshot = np.abs(widen(nearest).data) > np.abs(widen(src).data)
            return Handle((raw.bits(nearest.data) - overshot).view(nearest.data.dtype), nearest.dtype)
        return nearest

    def create_bitcast(self, src: Handle, dst_type: tl.dtype) -> Handle:
        dtype = retyped(src.dtype, dst_type.scalar)
        return Handle(src.data.view(numpy_type(dtype)), dtype)

    def create_splat(self, block_type: tl.block_type, scalar: Handle) -> Handle:
        block = np.empty(tuple(block_type.shape), scalar.data.dtype)
        block[...] = scalar.data
        return Handle(block, scalar.dtype.scalar)

    def unary_op(self, arg: Handle, op: Callable[..., Array]) -> Handle:
        return convert(op(widen(arg).data), arg.dtype.scalar)

    def binary_op(self, lhs: Handle, rhs: Handle, op: Callable[..., Array]) -> Handle:
        result = super().binary_op(widen(lhs), widen(rhs), op)
        if result.data.dtype == bool:
            return Handle(result.data, tl.int1)
        return convert(result.data, lhs.dtype.scalar)

    def create_ashr(self, lhs: Handle, rhs: Handle) -> Handle:
        signed = f"i{lhs.data.itemsize}"
        return convert(lhs.data.view(signed) >> rhs.data.astype(signed), lhs.dtype.scalar)

    def create_select(self, condition: Handle, lhs: Handle, rhs: Handle) -> Handle:
        # The compiler's integers have no sign, and Triton's library mixes them here.
        chosen = np.where(condition.data, lhs.data, rhs.data.view(lhs.data.dtype))
        if lhs.dtype.is_ptr() and condition.data.min() == condition.data.max():
            return Handle(chosen, (lhs if condition.data.item(0) else rhs).dtype)
        return Handle(chosen, mixed(lhs.dtype.scalar, rhs.dtype.scalar))

    def create_cat(self, lhs: Handle, rhs: Handle) -> Handle:
        return Handle(super().create_cat(lhs, rhs).data, mixed(lhs.dtype.scalar, rhs.dtype.scalar))

    def create_join(self, lhs: Handle, rhs: Handle) -> Handle:
        return Handle(super().create_join(lhs, rhs).data, mixed(lhs.dtype.scalar, rhs.dtype.scalar))

    def create_clampf(self, arg: Handle, low: Handle, high: Handle, nans: Any) -> Handle:
        return convert(
            super().create_clampf(widen(arg), widen(low), widen(high), nans).data, arg.dtype.scalar
        )

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        return convert(super().create_fma(widen(x), widen(y), widen(z)).data, z.dtype.scalar)

    def create_dot(self, a: Handle, b: Handle, total: Handle, *_: Any) -> Handle:
        exact = np.promote_types(total.data.dtype, np.float32) if total.dtype.is_floating() else np.int32
        product = widen(a).data.astype(exact, copy=False) @ widen(b).data.astype(exact, copy=False)
        return convert(product + widen(total).data, total.dtype.scalar)

    def create_print(self, prefix: str, hex: bool, values: list[Handle], *hints: Any) -> None:
        super().create_print(prefix, hex, values if hex else [*map(widen, values)], *hints)

    def create_inline_asm(self, *_: Any) -> None:
        raise ValueError("cpu mode cannot run inline assembly")

    def new_block(self) -> None:
        raise ValueError("cpu mode cannot run tl.map_elementwise; call the function on whole blocks")

    def create_assume(self, condition: Handle) -> None:
        if not condition.data.all():
            report_false_assumption()

    def create_barrier(self, *_: Any) -> None:
        """A program is one thread here."""

    def create_load(self, pointers: Handle, *hints: Any) -> Handle:
        return self.create_masked_load(pointers, None, None, *hints)

    def create_masked_load(
        self, pointers: Handle, mask: Handle | None, other: Handle | None, *hints: Any
    ) -> Handle:
        return Lanes(pointers, _as_handle(mask)).load(other, volatile=hints[-1])

    def create_store(self, pointers: Handle, value: Handle, *_: Any) -> None:
        self.create_masked_store(pointers, value, None)

    def create_masked_store(self, pointers: Handle, value: Handle, mask: Handle | None, *_: Any) -> None:
        Lanes(pointers, _as_handle(mask)).store(value)

    def create_atomic_load(self, pointers: Handle, mask: Handle | None, sem: Any, scope: Any) -> Handle:
        return Lanes(pointers, mask).atomic_load(_mode("load", sem, scope))

    def create_atomic_store(
        self, pointers: Handle, value: Handle, mask: Handle, sem: Any, scope: Any
    ) -> None:
        Lanes(pointers, mask).atomic_store(_mode("store", sem, scope), value)

    def create_atomic_rmw(
        self, op: Any, pointers: Handle, value: Handle, mask: Handle | None, sem: Any, scope: Any
    ) -> Handle:
        mode = _mode("update", sem, scope)
        adds_zero = op.name == "ADD" and value.data.size == 1 and not value.data.item()
        if adds_zero and not mode.releases:  # Triton compiles this to a load
            return Lanes(pointers, mask).atomic_load(mode._replace(kind="load"))
        return Lanes(pointers, mask).update(mode, op.name, value)

    def create_atomic_cas(
        self, pointers: Handle, expected: Handle, value: Handle, sem: Any, scope: Any
    ) -> Handle:
        element = pointers.dtype.scalar.element_ty  # Triton converts the operands of every atomic but this
        operands = (x if x.dtype.scalar == element else self.cast_impl(x, element) for x in (expected, value))
        found = Lanes(pointers, None).compare_and_swap(_mode("update", sem, scope), *operands)
        return found if value.dtype.scalar == element else self.cast_impl(found, value.dtype)

    def create_atomic_poll(
        self, pointers: Handle, expected: Handle, timeout_ns: Any, sem: Any, scope: Any
    ) -> Handle:
        bounded = isinstance(timeout_ns, Handle)  # no timeout comes as an empty value of the compiler's
        deadline = time.monotonic_ns() + timeout_ns.data.item() if bounded else math.inf
        matched = np.zeros(pointers.data.shape, bool)
        while True:
            lanes = Lanes(pointers, Handle(~matched, tl.int1))
            seen = lanes.atomic_load(_mode("load", sem, scope))
            matched = matched | (seen.data == expected.data)
            if matched.all() or time.monotonic_ns() >= deadline:
                return Handle(matched, tl.int1)
            lanes = Lanes(pointers, Handle(~matched, tl.int1))
            scheduler.pause([Watch(lanes.addresses, lanes.of(seen))], _POLL_SLEEP_S if bounded else None)

    def create_descriptor_load(self, descriptor: Any, indices: list[Handle], *_: Any) -> Handle:
        element = descriptor.base.dtype.element_ty
        block = np.zeros(descriptor.block_shape, numpy_type(element))
        if descriptor.padding == ir.PADDING_OPTION.PAD_NAN:
            block[...] = convert(np.array([np.nan]), element).data
        if window := _window(descriptor, indices, LOAD):
            part, contents = window
            block[part] = contents
        if getattr(descriptor, "round_f32_to_tf32", False) and element == tl.float32:
            block = stock._round_f32_to_tf32(block)
        return Handle(block, element)

    def create_descriptor_store(self, descriptor: Any, value: Handle, indices: list[Handle]) -> None:
        if window := _window(descriptor, indices, STORE):
            part, contents = window
            contents[...] = value.data.reshape(descriptor.block_shape)[part]

    def create_descriptor_reduce(
        self, op: Any, descriptor: Any, value: Handle, indices: list[Handle]
    ) -> None:
        pointers, mask = descriptor.materialize_pointers(indices)
        Lanes(pointers, _as_handle(mask)).update(Mode("update", "relaxed", "gpu"), op.name, value)


def _window(descriptor: Any, indices: list[Handle], mode: Mode) -> tuple[tuple[slice, ...], Array] | None:
    """The part of a descriptor's block that lies inside the tensor, and the memory behind that part."""
    pointer = descriptor.base.dtype
    dtype, address = numpy_type(pointer.element_ty), descriptor.base.data.item()
    if (column := indices[-1].data.item()) * dtype.itemsize % 16:
        raise ValueError(f"a descriptor's block must start at a multiple of 16 bytes, not at column {column}")
    part, shape, strides = [], [], []
    dimensions = zip(indices, descriptor.block_shape, descriptor.shape, descriptor.strides, strict=True)
    for index, block, length, stride in dimensions:
        origin = index.data.item()
        start, stop = max(origin, 0), min(origin + block, length.data.item())
        if start >= stop:
            return None
        part.append(slice(start - origin, stop - origin))
        shape.append(stop - start)
        strides.append(stride.data.item() * dtype.itemsize)
        address += start * strides[-1]
    memory.observe_box(address, shape, strides, dtype.itemsize, provenance_of(pointer), mode)
    return tuple(part), raw.view(address, shape, strides, dtype)
