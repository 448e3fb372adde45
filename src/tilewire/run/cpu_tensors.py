"""A GPU's tensors, in the host's memory.

A program counts on a move between host and GPU being a copy, and on `cuda()` leaving a GPU's tensor as it
is. So the storages that a GPU would hold carry a mark, which results inherit from their operands.
"""

from collections.abc import Iterator
from typing import Any

import torch

from tilewire import interpreter
from tilewire.interpreter import tensors_in
from tilewire.run.devices import Redirection, device_argument, names_a_gpu
from tilewire.run.patching import script_is_asking

_CPU = torch.device("cpu")
_MARK = "_tilewire_on_gpu"


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor.untyped_storage()) or interpreter.is_symmetric(tensor)


def _with_storage(*values: Any) -> Iterator[torch.Tensor]:
    return filter(torch._C._has_storage, tensors_in(*values))


class _OnTheCpu(Redirection):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func is torch.Tensor.record_stream:
            return None
        if func is torch.Tensor.cuda:
            layout = kwargs.get("memory_format", torch.preserve_format)
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), {"memory_format": layout}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        result = super().__torch_function__(func, types, args, kwargs)
        if torch.compiler.is_compiling() or not isinstance(result, torch.Tensor | list | tuple):
            return result
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # the checker saw the call
            return _placed(func, args, device_argument(func, args, kwargs), result)


def _placed(func: Any, args: tuple[Any, ...], device: Any, result: Any) -> Any:
    """`result`, copied if the call moves it, and marked if a GPU would hold it."""
    was_on_gpu = any(map(_is_on_gpu, _with_storage(*args)))
    # A `torch.device` that says "cpu" is likely some tensor's own, or the world's, which stand for a GPU.
    to_host = func is torch.Tensor.cpu or (isinstance(device, str) and device == "cpu")
    to_gpu = names_a_gpu(device)
    is_unmoved = bool(args) and result is args[0]
    if is_unmoved and any(True for _ in _with_storage(result)) and (to_host or (to_gpu and not was_on_gpu)):
        result = result.clone()
    elif is_unmoved:
        return result
    if to_gpu or device == _CPU or (was_on_gpu and not to_host):
        for tensor in _with_storage(result):
            vars(tensor.untyped_storage())[_MARK] = True
    return result


def install() -> None:
    _OnTheCpu(lambda device: _CPU).install()
    torch.Tensor.is_cuda = property(lambda tensor: script_is_asking() and tensor.is_cpu)  # type: ignore[assignment]
