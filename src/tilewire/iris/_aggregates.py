"""Triton's aggregates: values with fields and methods, which kernels make and pass about."""

import inspect
from typing import Any, TypeVar

import triton.language as tl
from triton.runtime.jit import KernelInterface

from tilewire.language.target import python_builtin

_Class = TypeVar("_Class", bound=type)


def aggregate(cls: _Class) -> _Class:
    """Triton's decorator, for a class that may inherit methods: its versions allow different bases."""
    members = {name: member for base in cls.__mro__[-2::-1] for name, member in vars(base).items()}
    del members["__dict__"], members["__weakref__"]
    value_type = tl.core._aggregate(type(cls.__name__, (), members))
    for name, member in members.items():
        if isinstance(member, KernelInterface):  # Triton leaves these out under TRITON_INTERPRET
            setattr(value_type, name, member)
    value_type.__signature__ = inspect.signature(cls)
    return value_type  # type: ignore[no-any-return]


@python_builtin
def as_field(value: Any) -> Any:
    """A field holds a run-time value or a constant, but no bare number."""
    return value if isinstance(value, tl.tensor | tl.constexpr) else tl.constexpr(value)
