"""Sends `kernel[grid](...)` to the interpreter."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.interpreter.core.access import Bounds, Provenance
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.sites import run_program
from tilewire.interpreter.core.streams import current_stream, wait_to_read
from tilewire.interpreter.core.work import Work
from tilewire.interpreter.triton.emulator import Emulator
from tilewire.interpreter.triton.language import as_jit, as_python, interpreting, semantic
from tilewire.interpreter.triton.numbers import convert
from tilewire.interpreter.triton.patches import Patches
from tilewire.interpreter.triton.pointers import Pointer
from tilewire.language.target import install

_GPU_OPTIONS = {field.name for options in (CUDAOptions, HIPOptions) for field in dataclasses.fields(options)}
_launched: ContextVar[list[str] | None] = ContextVar("launched", default=None)


@contextmanager
def record_launches() -> Iterator[list[str]]:
    """The names of the kernels that this thread sends to the interpreter within the block, in order."""
    names: list[str] = []
    token = _launched.set(names)
    try:
        yield names
    finally:
        _launched.reset(token)


def _scalar(value: float, type_name: str) -> tl.tensor:
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(convert(np.array([value]), dtype), dtype)


def _argument(name: str, value: Any, tensors: list[tuple[str, torch.Tensor]], annotation: str = "") -> Any:
    """`value` as the kernel sees it. Adds the tensors in it to `tensors`."""
    if hasattr(value, "data_ptr"):
        if value.device.type != "cpu":
            raise ValueError(f"kernels in cpu mode take CPU tensors, not one on {value.device}")
        tensor = value.base if isinstance(value, TensorWrapper) else value
        pointer = _scalar(value.data_ptr(), mangle_type(value))
        if isinstance(tensor, torch.Tensor):  # Triton takes any object with an address and a type
            tensors.append((name, tensor))
            bounds = Bounds.of(tensor, name, scheduler.heaps)
            pointer.handle.dtype = Pointer(pointer.dtype.element_ty, Provenance((bounds,)))
        return pointer
    if isinstance(value, bool):
        return _scalar(value, "i1")
    if isinstance(value, int | float):
        return _scalar(value, annotation or ("fp32" if isinstance(value, float) else mangle_type(value)))
    if isinstance(value, tuple):
        items = [_argument(f"{name}[{index}]", item, tensors) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, TensorDescriptor):
        descriptor = semantic.make_tensor_descriptor(
            _argument(name, value.base, tensors),
            [_scalar(length, "i32") for length in value.shape],
            [*(_scalar(stride, "i64") for stride in value.strides[:-1]), tl.constexpr(value.strides[-1])],
            [tl.constexpr(length) for length in value.block_shape],
            value.padding,
        )
        descriptor.handle.round_f32_to_tf32 = getattr(value, "round_f32_to_tf32", False)
        return descriptor
    if isinstance(value, list | dict | np.ndarray) or hasattr(value, "peers"):
        hint = "world.peers" if hasattr(value, "peers") else "tensors, numbers, and tuples of them"
        raise TypeError(f"a kernel cannot take a {type(value).__name__}; give it {hint}")
    return value


def _launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    debug = bool(kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    kwargs = {
        name: value for name, value in kwargs.items() if name in kernel.arg_names or name not in _GPU_OPTIONS
    }
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    grid = tuple(map(operator.index, grid(bound.arguments) if callable(grid) else grid))
    if not 1 <= len(grid) <= 3 or min(grid) < 0:
        raise ValueError(f"a grid is one to three lengths, not {grid}")
    if 0 in grid:
        return
    if (names := _launched.get()) is not None:
        names.append(kernel.__name__)
    with interpreting:
        arguments, tensors = dict(bound.arguments), list[tuple[str, torch.Tensor]]()
        for parameter in kernel.params:
            if not parameter.is_constexpr:
                name = parameter.name
                arguments[name] = _argument(name, arguments[name], tensors, parameter.annotation_type)
        width, height, depth = [*grid, 1, 1][:3]
        body = functools.partial(run_program, as_python(kernel), arguments)
        work = Work(kernel.__name__, body, tensors, (width, height, depth))
        work.debug = debug
        current_stream().submit(work)


def _pickle(tensor: torch.Tensor, protocol: int, reduce: Any = torch.Tensor.__reduce_ex__) -> Any:
    """Pickling, as in `torch.save`, is the one read by the host that torch offers no hook for."""
    wait_to_read("pickle", tensor)
    return reduce(tensor, protocol)


def _define(patches: Patches) -> None:
    install(Emulator())
    scheduler.environment = interpreting
    patches.set_attr(JITFunction, "run", _launch)
    patches.set_attr(InterpretedFunction, "run", lambda fn, *args, **kw: _launch(as_jit(fn), *args, **kw))
    patches.set_attr(torch.Tensor, "__reduce_ex__", _pickle)
    # Times here say nothing about a GPU, and ranks must agree: every configuration ties, so the first wins.
    patches.set_attr(Autotuner, "_bench", lambda *args, **kwargs: [0.0, 0.0, 0.0])
    patches.set_attr(Autotuner, "check_disk_cache", lambda tuner, key, configs, measure: measure())


_active = Patches(_define)


def activate() -> None:
    """Interpret every `@triton.jit` function of this process, until as many calls of `deactivate`."""
    _active.__enter__()


def is_active() -> bool:
    return _active.are_applied


def deactivate() -> None:
    _active.__exit__()
