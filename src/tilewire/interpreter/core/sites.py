"""Says where in the user's source an access was made."""

import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import triton

SCOPE = "_kernel_scope"  # starts the qualified name of every interpreted kernel and device function

Site = tuple[tuple[str, int], ...]  # files and lines, outermost first

_PACKAGE = Path(__file__).parents[2]
_KERNEL_LIBRARIES = (f"{_PACKAGE}/language/", f"{Path(triton.__file__).parent}/")
_HOST_LIBRARIES = (f"{_PACKAGE}/", f"{Path(torch.__file__).parent}/")


def run_program(kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """The frame below every program's."""
    kernel(**arguments)


def kernel_frames(frame: FrameType | None = None) -> list[FrameType]:
    """The device functions and the kernel that lead to `frame`, or to the caller, innermost first."""
    frame, frames, bottom = frame or sys._getframe(1), [], run_program.__code__
    while frame and (code := frame.f_code) is not bottom:
        if code.co_qualname.startswith(SCOPE):
            frames.append(frame)
        frame = frame.f_back
    return frames


def kernel_site(frame: FrameType | None = None) -> Site:
    return tuple((call.f_code.co_filename, call.f_lineno) for call in reversed(kernel_frames(frame)))


def host_site() -> Site:
    """The line of the user's that led to the caller."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_HOST_LIBRARIES):
        frame = frame.f_back
    return ((frame.f_code.co_filename, frame.f_lineno),)


def describe(site: Site) -> str:
    """A line for each call. What happens inside `tw.put` and the like would only distract."""
    shown = [call for call in site if not call[0].startswith(_KERNEL_LIBRARIES)] or site
    return "".join(f"\n    {file}:{line}: {linecache.getline(file, line).strip()}" for file, line in shown)
