"""Triton kernels on a CPU, and the race checker. The only user of Triton's private interpreter API."""

from tilewire.interpreter._activation import activate, deactivate, record_launches
from tilewire.interpreter._check import Check
from tilewire.interpreter._heap import Heap
from tilewire.interpreter._streams import Event, Stream, copy, current_stream, synchronize

__all__ = [
    "Check",
    "Event",
    "Heap",
    "Stream",
    "activate",
    "copy",
    "current_stream",
    "deactivate",
    "record_launches",
    "synchronize",
]
