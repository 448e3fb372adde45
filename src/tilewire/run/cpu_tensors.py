"""A GPU's tensors, in the host's memory.

A program counts on a move between host and GPU being a copy, on `cuda()` leaving a GPU's tensor as it is, and
on what `is_cuda` says. So each storage notes where it would be, and results inherit that from their operands.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack

from tilewire import interpreter
from tilewire.run.cpu_cuda import current_gpu
from tilewire.run.devices import Redirection, device_argument, names_a_gpu
from tilewire.run.patching import script_is_asking

_CPU = torch.device("cpu")
_NOTE = "_tilewire_on_gpu"
_ANSWERS: dict[Any, Callable[[], Any]] = {
    torch.Tensor.is_cuda.__get__: lambda: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: lambda: False,  # type: ignore[attr-defined]
    torch.Tensor.device.__get__: current_gpu,
    torch.Tensor.get_device: lambda: current_gpu().index,
}


def _is_on_gpu(tensor: torch.Tensor) -> bool | None:
    """None if it was made out of sight, as a gradient is."""
    return interpreter.is_symmetric(tensor) or vars(tensor.untyped_storage()).get(_NOTE)


def _with_storage(*values: Any) -> list[torch.Tensor]:
    return list(filter(torch._C._has_storage, interpreter.tensors_in(*values)))


class _OnTheCpu(Redirection):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.pin_memory:
            func, args, kwargs = torch.Tensor.clone, args[:1], {}
        if func is torch.Tensor.record_stream:
            return None
        if func is torch.Tensor.cuda:
            layout = kwargs.get("memory_format", torch.preserve_format)
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), {"memory_format": layout}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        result = super().__torch_function__(func, types, args, kwargs)
        if torch.compiler.is_compiling():
            return result
        if func in _ANSWERS and script_is_asking():
            with torch._C.DisableTorchFunction():
                if args[0].is_cpu and False not in map(_is_on_gpu, _with_storage(args[0])):
                    return _ANSWERS[func]()
        if not isinstance(result, torch.Tensor | list | tuple):
            return result
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # the checker saw the call
            return _placed(func, args, device_argument(func, args, kwargs), result)


def _placed(func: Any, args: tuple[Any, ...], device: Any, result: Any) -> Any:
    """`result`, with its note. It is copied if the call moves it."""
    operands = {_is_on_gpu(tensor) for tensor in _with_storage(*args)}
    # A library that passes a `torch.device` of the CPU has it from the world, or from a tensor.
    to_gpu = names_a_gpu(device) or (device == _CPU and not script_is_asking())
    to_host = func is torch.Tensor.cpu or (not to_gpu and str(device) == "cpu")
    if args and result is args[0]:
        moves = False not in operands if to_host else names_a_gpu(device) and True not in operands
        if not (operands and moves):
            return result
        result = result.clone()
    elif to_gpu and not operands and func in (torch.as_tensor, torch.asarray):
        result = result.clone()  # it may share an array's memory
    if to_gpu or to_host:
        on_gpu = to_gpu
    elif not operands:
        on_gpu = any(getattr(mode, "names_a_gpu", False) for mode in _get_current_function_mode_stack())
    elif operands == {False} or True in operands:
        on_gpu = True in operands
    else:
        return result
    for tensor in _with_storage(result):
        vars(tensor.untyped_storage()).setdefault(_NOTE, on_gpu)
    return result


def install() -> None:
    _OnTheCpu(lambda device: _CPU).install()
    torch.serialization.register_package(0, lambda storage: None, _restore)


def _restore(storage: Any, location: str) -> Any:
    """For `torch.load`."""
    return storage if names_a_gpu(location) else None
