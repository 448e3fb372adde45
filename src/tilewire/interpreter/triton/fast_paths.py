"""Skips Triton's type checking, which costs ten times the arithmetic, for operand types seen before.

The first use of an operation with some types and constants goes the long way. Triton so decides whether it
is legal and what type it gives. A planner then says how numpy can get the same answer directly, if it can.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter.core.raw import Array
from tilewire.interpreter.triton.lanes import Lanes
from tilewire.interpreter.triton.numbers import numpy_type
from tilewire.interpreter.triton.pointers import retyped

# A plan takes the operation's arguments, with handles in place of tensors, and gives the result's handle.
Plan = Callable[..., Handle | None]
Planner = Callable[..., Plan | None]  # takes the first result, and then the arguments that gave it

_SIGNED = {"int8", "int16", "int32", "int64"}
_INTEGERS = _SIGNED | {"uint8", "uint16", "uint32", "uint64"}
_NUMBERS = _INTEGERS | {"fp32", "fp64"}
_CONSTANTS = {int, float, bool, str, type(None), tl.dtype, tl.pointer_type}
_MOST_PLANS = 4096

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


def constants(make: Callable[[Any, tl.dtype], tl.tensor]) -> Callable[[Any, tl.dtype], tl.tensor]:
    """Tensors never change, so one serves for every use of an integer."""
    remembered = functools.lru_cache(maxsize=_MOST_PLANS, typed=True)(make)
    return lambda value, dtype: (remembered if isinstance(value, int) else make)(value, dtype)


def fast_path(planner: Planner, checked: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    """`checked`, a function of Triton's, with a plan cached for each signature."""
    plans: dict[Hashable, tuple[Plan | None, dict[str, Any]]] = {}
    Tensor, constexpr = tl.tensor, tl.constexpr

    def apply(*args: Any, _semantic: Any = None, **kwargs: Any) -> tl.tensor:
        signature: list[Any] = [*kwargs]
        operands = []
        for operand in (*args, *kwargs.values()) if kwargs else args:
            if type(operand) is constexpr:
                operand = operand.value
            if type(operand) is Tensor:
                signature.append(operand.type.name)
                operands.append(operand.handle)
            elif type(operand) in _CONSTANTS:
                signature.append((operand if type(operand) is int else repr(operand),))  # -0.0 is not 0.0
                operands.append(operand)
            else:
                return checked(*args, **kwargs)
        plan, fields = plans.get(key := tuple(signature)) or (None, {})
        if plan is None:
            result = checked(*args, **kwargs)
            if not fields and type(result) is Tensor and len(plans) < _MOST_PLANS:
                plans[key] = _plan(planner, result, args, kwargs), _tensor_fields[result.type.name]
            return result
        if kwargs:
            handle = plan(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))
        else:
            handle = plan(*operands)
        result = _new(Tensor)
        result.__dict__ = {**fields, "handle": handle}
        return result

    return apply


def _plan(planner: Planner, result: tl.tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
    """Only the common forms of a call have plans: those whose arguments the planner takes."""
    args = tuple(map(_unwrap, args))
    if not _accepts(planner, result, *args, **kwargs):
        return None
    return planner(result, *args, **{name: _unwrap(value) for name, value in kwargs.items()})


def _accepts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _type_name(operand: Any) -> str:
    if isinstance(operand, tl.tensor):
        return str(operand.dtype.name)
    return {bool: "int1", int: "int64", float: "fp64"}.get(type(operand), "")


def _reader(operand: Any, dtype: tl.dtype) -> Callable[[Any], Array]:
    """Gets an operand like this one as an array of `dtype`."""
    target = numpy_type(dtype)
    if isinstance(operand, tl.tensor):
        return lambda handle: handle.data.astype(target, copy=False)
    constant = np.array([operand]).astype(target)
    return lambda _: constant


def _elementwise(op: Callable[..., Array], types: set[str]) -> Planner:
    """For an operation that converts both operands to the result's type, if all three are of `types`."""

    def planner(result: tl.tensor, left: Any, right: Any, /) -> Plan | None:
        dtype = result.dtype
        if not {_type_name(left), _type_name(right), dtype.name} <= types:
            return None
        first, second = _reader(left, dtype), _reader(right, dtype)
        return lambda a, b: Handle(op(first(a), second(b)), dtype)

    return planner


def _add(result: tl.tensor, left: tl.tensor, right: Any) -> Plan | None:
    if not left.dtype.is_ptr() or _type_name(right) not in _SIGNED:
        return _elementwise(np.add, _NUMBERS)(result, left, right)
    size, offset = max(left.dtype.element_ty.primitive_bitwidth // 8, 1), _reader(right, tl.uint64)
    return lambda a, b: Handle(a.data + offset(b) * size, a.dtype)  # which has its provenance


def _comparison(op: Callable[..., Array]) -> Planner:
    def planner(result: tl.tensor, left: tl.tensor, right: Any) -> Plan | None:
        types = {_type_name(left), _type_name(right)}
        if not isinstance(right, tl.tensor):
            return (lambda a, b: Handle(op(a.data, b), tl.int1)) if types <= _SIGNED else None
        exact = types <= _SIGNED or (len(types) == 1 and types <= _NUMBERS)
        return (lambda a, b: Handle(op(a.data, b.data), tl.int1)) if exact else None

    return planner


def _cast(result: tl.tensor, input: Any, dtype: tl.dtype, /) -> Plan | None:
    if isinstance(input, tl.tensor) and input.dtype.name == dtype.name:
        return lambda handle, _: handle
    if not isinstance(input, tl.tensor):
        return lambda *_: result.handle
    if input.dtype.is_ptr() and dtype.is_ptr():
        return lambda handle, _: Handle(handle.data, retyped(handle.dtype, dtype))
    if not {input.dtype.name, dtype.name} <= _NUMBERS | {"int1"}:
        return None
    if input.dtype.is_floating() and dtype.is_int():  # that saturates
        return None
    read = _reader(input, dtype)
    return lambda operand, _: Handle(read(operand), dtype)


def _where(result: tl.tensor, condition: Any, x: Any, y: Any, /) -> Plan | None:
    dtype = result.dtype
    if _type_name(condition) != "int1" or not {_type_name(x), _type_name(y), dtype.name} <= _NUMBERS:
        return None
    test, first, second = _reader(condition, tl.int1), _reader(x, dtype), _reader(y, dtype)
    return lambda c, a, b: Handle(np.where(test(c), first(a), second(b)), dtype)


def _arange(result: tl.tensor, *bounds: Any) -> Plan:
    return lambda *bounds: result.handle


def _is_plain_access(pointer: tl.tensor, mask: Any, *values: Any) -> bool:
    """Whether the pointers have the access's whole shape, and nothing needs converting."""
    operands = [*values] if mask is None else [mask, *values]
    if not isinstance(pointer.handle, Handle) or not all(isinstance(x, tl.tensor) for x in operands):
        return False
    element, shape = pointer.dtype.element_ty, pointer.handle.data.shape
    whole = np.broadcast_shapes(shape, *(x.handle.data.shape for x in operands))
    return whole == shape and element != tl.int1 and all(x.dtype == element for x in values)


def _load(result: tl.tensor, pointer: tl.tensor, mask: Any = None) -> Plan | None:
    if not _is_plain_access(pointer, mask):
        return None
    return lambda pointer, mask=None: Lanes(pointer, mask).load(None, volatile=False)


def _store(result: tl.tensor, pointer: tl.tensor, value: Any, mask: Any = None) -> Plan | None:
    if not _is_plain_access(pointer, mask, value):
        return None
    return lambda pointer, value, mask=None: Lanes(pointer, mask).store(value)


FUNCTIONS: dict[str, Planner] = {
    "arange": _arange,
    "cast": _cast,
    "load": _load,
    "maximum": _elementwise(np.maximum, _INTEGERS),
    "minimum": _elementwise(np.minimum, _INTEGERS),
    "store": _store,
    "where": _where,
}
METHODS: dict[str, Planner] = {
    "to": _cast,
    "__add__": _add,
    "__radd__": _elementwise(np.add, _NUMBERS),
    "__sub__": _elementwise(np.subtract, _NUMBERS),
    "__mul__": _elementwise(np.multiply, _NUMBERS),
    "__rmul__": _elementwise(np.multiply, _NUMBERS),
    "__mod__": _elementwise(np.fmod, _NUMBERS),
    "__floordiv__": _elementwise(lambda a, b: (a - np.fmod(a, b)) // b, _INTEGERS),  # towards zero
    "__and__": _elementwise(np.bitwise_and, _INTEGERS | {"int1"}),
    "__or__": _elementwise(np.bitwise_or, _INTEGERS | {"int1"}),
    "__xor__": _elementwise(np.bitwise_xor, _INTEGERS | {"int1"}),
    "__lshift__": _elementwise(np.left_shift, _INTEGERS),
    "__rshift__": _elementwise(np.right_shift, _SIGNED),
    "__lt__": _comparison(np.less),
    "__le__": _comparison(np.less_equal),
    "__gt__": _comparison(np.greater),
    "__ge__": _comparison(np.greater_equal),
    "__eq__": _comparison(np.equal),
    "__ne__": _comparison(np.not_equal),
}
