"""Skips Triton's type checking, which costs ten times the arithmetic, for operand types seen before.

The first use of an operator on a pair of types goes the long way. Triton so decides whether it is legal
and what type it gives; later uses only compute.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter._numbers import Array, numpy_type

Compute = Callable[[Array, Any], Array]

_SIGNED = {"int8", "int16", "int32", "int64"}
_NUMBERS = _SIGNED | {"uint8", "uint16", "uint32", "uint64", "fp32", "fp64"}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mod": np.fmod,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # Triton rounds towards zero
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
OPERATORS = (*_ARITHMETIC, *_COMPARISONS)

_new = object.__new__
_tensor_init, _block_type_init = tl.tensor.__init__, tl.block_type.__init__
_tensor_fields: dict[str, dict[str, Any]] = {}
_block_type_fields: dict[Hashable, dict[str, Any]] = {}


def _unwrap(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def init_handle(handle: Handle, data: Array, dtype: tl.dtype, attr: Any = None) -> None:
    handle.data, handle.dtype, handle.attr = data, dtype, attr or {}


def init_tensor(tensor: tl.tensor, handle: Handle, type: tl.dtype) -> None:
    if fields := _tensor_fields.get(type.name):
        tensor.__dict__ = {**fields, "handle": handle}
    else:
        _tensor_init(tensor, handle, type)
        _tensor_fields[type.name] = {**vars(tensor), "handle": None}


def init_block_type(block: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    key = (element_ty.name, *map(_unwrap, shape))
    if fields := _block_type_fields.get(key):
        block.__dict__ = fields
    else:
        _block_type_init(block, element_ty, shape)
        _block_type_fields[key] = vars(block)


def _tensor(fields: dict[str, Any], data: Array, dtype: tl.dtype) -> tl.tensor:
    handle, tensor = _new(Handle), _new(tl.tensor)
    handle.__dict__ = {"data": data, "dtype": dtype, "attr": {}}
    tensor.__dict__ = {**fields, "handle": handle}
    return tensor


def _plan(name: str, left: tl.dtype, right: tl.dtype | float, result: tl.dtype) -> Compute | None:
    """How numpy gets Triton's answer for these types, if it can do so directly."""
    right_name = right.name if isinstance(right, tl.dtype) else "int64" if type(right) is int else "float"
    if left.is_ptr():
        if name != "add" or right_name not in _SIGNED:
            return None
        size = max(left.element_ty.primitive_bitwidth // 8, 1)
        if isinstance(right, int):
            distance = np.uint64(right * size % 2**64)
            return lambda a, _: a + distance
        return lambda a, b: a + b.astype(np.uint64) * size
    if name in _COMPARISONS:
        exact = {left.name, right_name} <= _SIGNED or (left.name == right_name and left.name in _NUMBERS)
        return _COMPARISONS[name] if exact else None
    if left.name == right_name == "int1" and name in ("and", "or"):
        return _ARITHMETIC[name]  # type: ignore[return-value]
    if not {left.name, right_name, result.name} <= _NUMBERS | {"float"}:
        return None
    op: Any = _ARITHMETIC[name]
    if left.name == right_name == result.name and isinstance(right, tl.dtype):
        return op  # type: ignore[no-any-return]
    common = numpy_type(result)
    return lambda a, b: op(a.astype(common, copy=False), np.asarray(b).astype(common, copy=False))


def operator(name: str, checked: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    """`checked`, which is `tl.tensor.__{name}__`, with a memory."""
    plans: dict[Hashable, tuple[Compute | None, dict[str, Any]]] = {}

    def apply(left: tl.tensor, right: Any, _semantic: Any = None) -> tl.tensor:
        operand = _unwrap(right)
        if type(operand) is tl.tensor:
            key: tuple[Any, ...] = (left.type.name, operand.type.name)
            value = operand.handle.data
        elif type(operand) is int or type(operand) is float:
            key, value = (left.type.name, type(operand), operand), operand
        else:
            return checked(left, right)
        if key not in plans:
            result = checked(left, right)
            right_type = operand.dtype if type(operand) is tl.tensor else operand
            plans[key] = _plan(name, left.dtype, right_type, result.dtype), _tensor_fields[result.type.name]
            return result
        compute, fields = plans[key]
        if compute is None:
            return checked(left, right)
        # A pointer's handle says whether it is remote.
        dtype = left.handle.dtype if type(fields["dtype"]) is not tl.dtype else fields["dtype"]
        return _tensor(fields, compute(left.handle.data, value), dtype)

    return apply


def cast(checked: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    """`checked`, which is `tl.cast` or `tl.tensor.to`, with a memory."""
    results: dict[tuple[str, str], dict[str, Any]] = {}
    plain = _NUMBERS | {"int1"}

    def apply(input: Any, dtype: Any, *args: Any, _semantic: Any = None, **kwargs: Any) -> tl.tensor:
        dtype = _unwrap(dtype)
        if type(input) is not tl.tensor or args or kwargs or not isinstance(dtype, tl.dtype):
            return checked(input, dtype, *args, **kwargs)
        if input.dtype.name == dtype.name:
            return input
        if fields := results.get((input.type.name, dtype.name)):
            return _tensor(fields, input.handle.data.astype(numpy_type(dtype)), dtype)
        result = checked(input, dtype)
        if input.dtype.name in plain and dtype.name in plain:
            results[input.type.name, dtype.name] = _tensor_fields[result.type.name]
        return result

    return apply


def constants(make: Callable[[Any, tl.dtype], tl.tensor]) -> Callable[[Any, tl.dtype], tl.tensor]:
    """Tensors never change, so one serves for every use of an integer."""
    remembered = functools.lru_cache(maxsize=4096, typed=True)(make)
    return lambda value, dtype: (remembered if isinstance(value, int) else make)(value, dtype)
