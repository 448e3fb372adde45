"""Multi-GPU Triton kernels on a symmetric heap.

Names load on first use, so that `tilewire overlap` never imports torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_SUBPACKAGES = ("timeline",)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
