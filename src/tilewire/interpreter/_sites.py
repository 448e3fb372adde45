"""Says where in the user's source an access was made."""

import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
import triton

from tilewire.interpreter._rewrite import SCOPE

Site = tuple[tuple[CodeType, int], ...]  # functions and lines, outermost first

_PACKAGE = Path(__file__).parents[1]
_KERNEL_LIBRARIES = (f"{_PACKAGE}/language/", f"{Path(triton.__file__).parent}/")
_HOST_LIBRARIES = (f"{_PACKAGE}/", f"{Path(torch.__file__).parent}/")


def run_program(kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """The frame below every program's."""
    kernel(**arguments)


def kernel_site(frame: FrameType | None = None) -> Site:
    """The kernel and the device functions that lead to `frame`, or to the caller."""
    frame, site = frame or sys._getframe(1), []
    while frame and frame.f_code is not run_program.__code__:
        if frame.f_code.co_qualname.startswith(SCOPE):
            site.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(site))


def host_site() -> Site:
    """The line of the user's that led to the caller."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_HOST_LIBRARIES):
        frame = frame.f_back
    return ((frame.f_code, frame.f_lineno),)


def describe(site: Site) -> str:
    """A line for each call. What happens inside `tw.put` and the like would only distract."""
    shown = [call for call in site if not call[0].co_filename.startswith(_KERNEL_LIBRARIES)] or site
    return "".join(
        f"\n    {code.co_filename}:{line}: {linecache.getline(code.co_filename, line).strip()}"
        for code, line in shown
    )
