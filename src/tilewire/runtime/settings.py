"""The options of `spawn` and `init`, checked once."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
import triton

from tilewire import interpreter
from tilewire.language import layout

MODES = ("gpu", "split", "cpu")
LINKS = ("device", "host")
MAX_RANKS: int = layout.MAX_RANKS.value
DEFAULT_HEAP_SIZE = 1 << 30
DEFAULT_TIMEOUT = 300.0

_MIN_WORKSPACE_SIZE = 1 << 16
_LARGEST_DEFAULT_WORKSPACE = 1 << 29


@dataclass(frozen=True)
class Settings:
    mode: str
    link: str
    heap_size: int
    workspace_size: int
    timeout: float
    check: "interpreter.Check | None"
    compile_ahead: bool
    sms_per_rank: int | None


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def whole_number(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    number = int(value)
    if number < lowest or (highest is not None and number > highest):
        span = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {span}; got {number}")
    return number


@contextmanager
def setting_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Environment variables for a call into torch. Afterwards the user's are as they were."""
    users = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(users)


def resolve_mode(mode: str) -> str:
    one_of("mode", mode, ("auto", *MODES))
    mode = os.environ.get("TILEWIRE_RUN_MODE", mode)  # `tilewire run` overrules its script
    gpus = torch.cuda.device_count()
    if mode == "auto":
        mode = "gpu" if gpus else "cpu"
    if mode != "cpu" and not gpus:
        raise ValueError(
            f"mode={mode!r} needs a GPU, and torch {torch.__version__} sees none; use mode='cpu'"
        )
    if mode == "split" and torch.version.hip:
        raise ValueError("mode='split' needs an NVIDIA GPU; use mode='gpu', where ranks can share a card")
    if mode != "cpu" and triton.knobs.runtime.interpret:
        raise ValueError(
            f"mode={mode!r} compiles kernels, and TRITON_INTERPRET is set; unset it, or use 'cpu'"
        )
    return mode


def _resolve_check(check: "bool | interpreter.Check", mode: str) -> "interpreter.Check | None":
    if check and mode != "cpu":
        raise ValueError(f"the race checker runs in mode='cpu' only; got check={check!r} with mode={mode!r}")
    if isinstance(check, interpreter.Check):
        return check
    if not isinstance(check, bool):
        raise TypeError(f"check must be True, False or a tw.Check; got {check!r}")
    asked = check or (mode == "cpu" and os.environ.get("TILEWIRE_CHECK", "0") not in ("", "0"))
    return interpreter.Check() if asked else None


def make_settings(
    mode: str = "auto",
    link: str = "device",
    heap_size: int = DEFAULT_HEAP_SIZE,
    workspace_size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    check: "bool | interpreter.Check" = False,
    compile_ahead: bool = True,
    sms_per_rank: int | None = None,
) -> Settings:
    if sms_per_rank is not None:
        sms_per_rank = whole_number("sms_per_rank", sms_per_rank, 1)
        if mode not in ("auto", "split"):
            raise ValueError(f"sms_per_rank sizes the partitions of mode='split'; got mode={mode!r}")
        mode = "split"
    mode = resolve_mode("cpu" if check and mode == "auto" else mode)
    if mode == "cpu":
        interpreter.require_usable_triton()
    one_of("link", link, LINKS)
    heap_size = whole_number("heap_size", heap_size, 1)
    if workspace_size is None:
        workspace_size = max(_MIN_WORKSPACE_SIZE, min(heap_size // 2, _LARGEST_DEFAULT_WORKSPACE))
    workspace_size = whole_number("workspace_size", workspace_size, _MIN_WORKSPACE_SIZE)
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds; got {timeout!r}")
    if not 0 < timeout < 1e9:
        raise ValueError(f"timeout must be a positive, finite number of seconds; got {timeout!r}")
    one_of("compile_ahead", compile_ahead, (True, False))
    checker = _resolve_check(check, mode)
    return Settings(
        mode, link, heap_size, workspace_size, float(timeout), checker, compile_ahead, sms_per_rank
    )
