"""Sends what a script puts on one device to another."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from tilewire.run.patching import enter_on_every_thread, wrap
from tilewire.runtime import World

# Where a device can be given by position.
_POSITIONS = {torch.Tensor.to: 1, torch.Tensor.cuda: 1, torch._C._nn._parse_to: 0}


def names_a_gpu(device: Any) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def index_of(device: Any) -> int | None:
    """The number in "cuda:1", or the like."""
    return device if device is None or type(device) is int else torch.device(device).index


def local_ranks(world_size: int | None = None) -> int:
    """The ranks on this machine, as far as this process knows them yet."""
    if world_size is None or world_size < 1:
        world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size))


def device_argument(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a call of torch's gives as its device, if anything. By position it may be a type or a tensor."""
    position = _POSITIONS.get(func, len(args))
    return args[position] if position < len(args) else kwargs.get("device")


class Redirection(TorchFunctionMode):
    """`place` takes a GPU that the script names, and gives the device to use for it."""

    def __init__(self, place: Callable[[Any], torch.device]) -> None:
        self._place = place

    def placed(self, device: Any) -> Any:
        return self._place(device) if names_a_gpu(device) else device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if names_a_gpu(device := device_argument(func, args, kwargs)):
            if "device" in kwargs:
                kwargs = kwargs | {"device": self._place(device)}
            else:
                position = _POSITIONS[func]
                args = (*args[:position], self._place(device), *args[position + 1 :])
        return func(*args, **kwargs)

    def install(self) -> None:
        """Enter the mode for good, and cover the places that it cannot see."""
        enter_on_every_thread(self)
        wrap(DeviceContext, "__enter__", self._set_default)
        wrap(torch.autograd, "_engine_run_backward", self._run_backward)
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", self._replicate)
        wrap(World, "_make", self._make_symmetric)

    def _set_default(self, enter: Callable[..., None], context: Any) -> None:
        """`torch.set_default_device` fills its device in below every other mode."""
        context.device, context.names_a_gpu = self.placed(context.device), names_a_gpu(context.device)
        enter(context)

    def _run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:  # torch leaves a mode while that mode handles a call, such as `backward()`
            return run(*args, **kwargs)

    def _replicate(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(init).bind(*args, **kwargs)
        if device_ids := call.arguments.get("device_ids"):
            device = self.placed(device_ids[0])
            call.arguments.update(device_ids=[device] if device.type == "cuda" else None, output_device=None)
        init(*call.args, **call.kwargs)

    def _make_symmetric(
        self, make: Callable[..., Any], world: World, name: str, args: Any, options: dict[str, Any], fill: Any
    ) -> Any:
        return make(world, name, args, options | {"device": self.placed(options.get("device"))}, fill)
