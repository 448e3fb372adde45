"""Gradients of which each rank has only a part: those of what all hold, and each uses for its own share."""

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from tilewire import ops
from tilewire.ops.core import shared
from tilewire.runtime import World

_SUMMED = "_summed_by_tilewire"


def sum_gradients(model: nn.Module, parameters: Collection[nn.Parameter], world: World) -> None:
    """Each owner sees to its parameters before it runs, as loading, copying and FSDP replace them."""
    for module in model.modules():
        own = module.named_parameters(recurse=False)
        if names := tuple(name for name, p in own if p in parameters and p.is_floating_point()):
            _hook_parameters(names, world, module)
            module.register_forward_pre_hook(functools.partial(_hook_parameters, names, world))


def sum_gradients_at_width(module: nn.Module, width: int, world: World) -> None:
    """For a module that may or may not act on this rank's `width` features: its input tells."""
    module.register_forward_pre_hook(functools.partial(_hook_at_width, width, world))


def _hook_at_width(width: int, world: World, module: nn.Module, args: tuple[Any, ...]) -> None:
    if args and args[0].shape[-1] == width:
        _hook_parameters(tuple(name for name, _ in module.named_parameters(recurse=False)), world, module)


def _hook_parameters(names: tuple[str, ...], world: World, module: nn.Module, *_: Any) -> None:
    for name in names:
        parameter = getattr(module, name)
        if isinstance(parameter, nn.Parameter) and not hasattr(parameter, _SUMMED):
            frozen = not parameter.requires_grad  # then it takes no hook, but it may be thawed later
            if frozen:
                parameter.requires_grad_(True)
            parameter.register_hook(functools.partial(ops.all_reduce, world=world))
            setattr(parameter, _SUMMED, True)
            if frozen:
                parameter.requires_grad_(False)


def for_shards(x: Any, world: World) -> Any:
    """`x`, with its gradient summed over the ranks."""
    return shared(x, world._name) if isinstance(x, Tensor) else x


def sum_output_gradient(module: nn.Module, world: World) -> None:
    module.register_forward_hook(functools.partial(_output_for_shards, world))


def _output_for_shards(world: World, module: nn.Module, args: Any, output: Tensor) -> Any:
    return for_shards(output, world)
