"""Triton kernels on a CPU, and the race checker. Other packages import from here.

`core` runs programs and validates their accesses. `triton` connects Triton's language to it, and `checker`
observes it. Neither of those two knows of the other.

Names load on first use, so that a job on GPUs never imports Triton's private modules.
"""

from typing import TYPE_CHECKING, Any

from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.loading import is_active, load, require_usable_triton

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
    "require_usable_triton",
    "set_stream",
    "synchronize",
    "tensors_in",
]

_NAMES_BY_MODULE = {
    "core.streams": "Event Stream copy current_stream default_stream set_stream synchronize",
    "core.torch_hooks": "tensors_in",
    "heap": "Heap check_outside_worlds checked_heaps is_symmetric",
    "triton.launch": "activate deactivate record_launches",
}

if TYPE_CHECKING:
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
    from tilewire.interpreter.triton.launch import activate, deactivate, record_launches
else:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                value = globals()[name] = getattr(load(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
