"""Triton kernels on a CPU, and the race checker. Other packages import from here.

`core` runs programs and validates their accesses. `triton` connects Triton's language to it, and `checker`
observes it. Neither of those two knows of the other.
"""

from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.core.streams import Event, Stream, copy, current_stream, synchronize
from tilewire.interpreter.heap import Heap
from tilewire.interpreter.triton.launch import activate, deactivate, is_active, record_launches

__all__ = [
    "Check",
    "Event",
    "Heap",
    "Stream",
    "activate",
    "copy",
    "current_stream",
    "deactivate",
    "is_active",
    "record_launches",
    "synchronize",
]
