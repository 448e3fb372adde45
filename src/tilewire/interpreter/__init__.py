"""Triton kernels on a CPU, and the race checker. Other packages import from here.

`core` runs programs and validates their accesses. `triton` connects Triton's language to it, and `checker`
observes it. Neither of those two knows of the other.
"""

from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.core.streams import (
    Event,
    Stream,
    copy,
    current_stream,
    default_stream,
    set_stream,
    synchronize,
)
from tilewire.interpreter.core.torch_hooks import tensors_in
from tilewire.interpreter.heap import Heap, check_outside_worlds, checked_heaps, is_symmetric
from tilewire.interpreter.triton.launch import activate, deactivate, is_active, record_launches

__all__ = [
    "Check",
    "Event",
    "Heap",
    "Stream",
    "activate",
    "check_outside_worlds",
    "checked_heaps",
    "copy",
    "current_stream",
    "deactivate",
    "default_stream",
    "is_active",
    "is_symmetric",
    "record_launches",
    "set_stream",
    "synchronize",
    "tensors_in",
]
