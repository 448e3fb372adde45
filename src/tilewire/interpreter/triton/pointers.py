"""Pointer provenance travels in the type of a pointer's handle.

Triton's interpreter keeps that type through arithmetic, broadcasts and reshapes.
A cast to an integer drops it.
"""

import triton.language as tl

from tilewire.interpreter.core.access import UNKNOWN, Provenance


class Pointer(tl.pointer_type):  # type: ignore[misc]
    def __init__(self, element_ty: tl.dtype, provenance: Provenance) -> None:
        super().__init__(element_ty)
        self.provenance = provenance


def provenance_of(pointer: tl.dtype) -> Provenance:
    return pointer.provenance if type(pointer) is Pointer else UNKNOWN


def retyped(old: tl.dtype, new: tl.dtype) -> tl.dtype:
    """The type of a value of type `old` that is cast to `new`."""
    return Pointer(new.element_ty, old.provenance) if type(old) is Pointer and new.is_ptr() else new


def mixed(first: tl.dtype, second: tl.dtype) -> tl.dtype:
    """The type of a block whose lanes come from two others."""
    if type(first) is not Pointer:
        return first
    return Pointer(first.element_ty, first.provenance.merged(provenance_of(second)))
