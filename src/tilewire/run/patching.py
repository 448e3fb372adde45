"""Ways to replace part of a library for the rest of a process's life."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch.overrides import TorchFunctionMode

_LIBRARIES = ("torch", "triton", "tilewire")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of `owner.name` become calls of `wrapper`, with the original as a first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def script_is_asking() -> bool:
    """Whether a stand-in is called from outside torch, Triton and tilewire, which must know the machine."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals.get("__package__") == __package__ or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def show_to_script(module: ModuleType, stand_ins: Mapping[str, Any]) -> None:
    """Give `module` these attributes, except to the libraries."""
    shown = dict(stand_ins)

    class ShownToScript(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            return shown[name] if name in shown and script_is_asking() else super().__getattribute__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in shown and script_is_asking():
                shown[name] = value
            else:
                super().__setattr__(name, value)

    module.__class__ = ShownToScript


def enter_on_every_thread(mode: TorchFunctionMode) -> None:
    """On this one, and on those that start later."""

    def run_within(run: Callable[..., None], thread: threading.Thread) -> None:
        with mode:
            run(thread)

    wrap(threading.Thread, "_bootstrap_inner", run_within)
    mode.__enter__()
