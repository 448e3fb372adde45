"""What a module's `forward` sees in place of its parameters.

A model's own code mixes its parameters with plain activations, so it must be given a DTensor's local tensor.
Where ranks use a whole parameter differently, it is given one whose gradient is summed. Outside a forward
pass, and in `parameters()` and `state_dict()`, the parameters are themselves.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.operators import summed
from tilewire.ops.core import OperatorMode
from tilewire.runtime import World


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_in_step = False  # a module of a sharded model is running
        self.step: Any = None  # the outermost one's scope and arguments
        self.in_slices = False  # a region has left the sequence in slices for the next
        self.is_rehearsing = False


thread = _Thread()


@dataclass
class Views:
    """How a module's parameters appear in its forward pass."""

    world: World
    summed: frozenset[str] = frozenset()
    cut: set[str] = field(default_factory=set)  # those with a row for each head: a rank sees its own rows


def views_of(module: nn.Module, world: World) -> Views:
    if "_tilewire_views" not in vars(module):
        vars(module)["_tilewire_views"] = Views(world)
        names = tuple(name for name, parameter in module._parameters.items() if parameter is not None)
        module.__class__ = _with_views(cast(Any, type(module)), names)
    views: Views = vars(module)["_tilewire_views"]
    return views


def original_type(module: nn.Module) -> type[nn.Module]:
    return cast(type[nn.Module], vars(type(module)).get("_without_views", type(module)))


@functools.cache
def _with_views(cls: type, names: tuple[str, ...]) -> Any:
    attributes = {name: _view(name) for name in names}
    # Libraries recognise a module by these.
    identity = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_without_views": cls}
    return type(cls.__name__, (cls,), attributes | identity)


def _view(name: str) -> property:
    def get(module: Any) -> Any:
        if name not in module._parameters:  # something has taken it over, such as pruning
            return _attribute(module, name)
        parameter, views = module._parameters[name], module._tilewire_views
        if parameter is None:
            return None
        if is_dynamo_compiling():
            tensor = meshes.local(parameter)
        elif thread.is_rehearsing:
            tensor = parameter._local_tensor if isinstance(parameter, DTensor) else parameter
        elif not thread.is_in_step and not is_recomputing():
            return parameter
        else:
            tensor = meshes.local(parameter)
            if parameter._backward_hooks and name in views.summed:
                take_over_sums(parameter, views.world)
        if name in views.summed:
            tensor = summed(tensor, views.world)
        return tensor.chunk(views.world.size)[views.world.rank] if name in views.cut else tensor

    return property(get, lambda module, value: vars(module).update({name: value}))


def _attribute(module: nn.Module, name: str) -> Any:
    if name not in vars(module):
        raise AttributeError(name)
    return vars(module)[name]


def is_recomputing() -> bool:
    """Whether a checkpoint is running a forward pass again, from within the backward pass."""
    return torch.is_grad_enabled() and torch._C._current_autograd_node() is not None


def take_over_sums(parameter: Tensor, world: World) -> None:
    """A user's hook that all-reduces this gradient would sum it a second time."""
    hooks = parameter._backward_hooks or {}
    for key, hook in hooks.items():
        if getattr(hook, "func", None) is not _without_sum:
            hooks[key] = functools.partial(_without_sum, hook, world._name)


def _without_sum(hook: Callable[[Tensor], Any], world: str, grad: Tensor) -> Any:
    with _AlreadySummed(world):
        return hook(grad)


class _AlreadySummed(OperatorMode):
    def __init__(self, world: str) -> None:
        super().__init__()
        self._world = world

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.tilewire.all_reduce.default and args[1:3] == ("sum", self._world):
            return args[0].clone()
        return func(*args, **(kwargs or {}))
