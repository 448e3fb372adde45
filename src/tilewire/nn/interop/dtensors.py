"""Turning a sharded model's parameters into DTensors, which torch's own tools understand, and back."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tilewire.nn.interop.state import made_whole
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.embedding import ParallelEmbedding
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.linear import ColumnParallelLinear, ParallelLinear
from tilewire.nn.layers.parameters import views_of
from tilewire.runtime import World


def distribute_parameters(model: nn.Module, world: World, mesh: DeviceMesh) -> None:
    """All of them, because an optimizer cannot take DTensors and plain tensors in one call."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        own = {n: p for n, p in module._parameters.items() if p is not None and not isinstance(p, DTensor)}
        layouts = module._layouts if isinstance(module, ParallelLayer) else {}
        if not own or any(len(layout.parts) > 1 for layout in layouts.values()):
            continue
        for name, parameter in own.items():
            if parameter not in made:
                values = parameter if parameter.is_meta else parameter.to(world.device)
                distributed = meshes.distribute(values, mesh, layouts.get(name))
                made[parameter] = nn.Parameter(distributed, parameter.requires_grad)
                for hook in (parameter._backward_hooks or {}).values():
                    made[parameter].register_hook(hook)
                for hook in (parameter._post_accumulate_grad_hooks or {}).values():
                    made[parameter].register_post_accumulate_grad_hook(hook)
            module._parameters[name] = made[parameter]
        _adapt(module, world, mesh)


def _adapt(module: nn.Module, world: World, mesh: DeviceMesh) -> None:
    if isinstance(module, ParallelLayer):
        module._mesh = mesh
    else:
        module.register_load_state_dict_pre_hook(_distribute_loaded)
        if hasattr(type(module), "reset_parameters"):
            vars(module)["reset_parameters"] = functools.partial(_reset_parameters, module)
    if isinstance(module, ParallelLinear):
        module._is_direct = module._is_plain = False
        if isinstance(module, ColumnParallelLinear) and module._exchanges and len(module.parts) > 1:
            module._packed_parts = module.parts
    elif type(module) is not ParallelEmbedding:
        views_of(module, world)


@torch.no_grad()
def _reset_parameters(module: Any, /, *args: Any, **options: Any) -> None:
    """On a GPU a DTensor advances the generator by another amount than a plain tensor does."""
    with made_whole(module):
        type(module).reset_parameters(module, *args, **options)


def _distribute_loaded(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A whole tensor loads into a DTensor, and a DTensor into a plain parameter."""
    for name, parameter in module._parameters.items():
        given = state_dict.get(prefix + name)
        if isinstance(parameter, DTensor) and isinstance(given, Tensor) and given.shape == parameter.shape:
            state_dict[prefix + name] = meshes.distribute_like(parameter, given)
        elif isinstance(given, DTensor) and not isinstance(parameter, DTensor):
            state_dict[prefix + name] = given.to_local()


def make_plain(model: nn.Module) -> None:
    """DDP may have begun this itself, and then has left a tied parameter's second name as it was."""
    made: dict[tuple[int, torch.Size], nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and (meshes.is_on_world(parameter) or hasattr(parameter, "_st_info")):
                own = meshes.local(parameter).detach()
                plain = made.setdefault(
                    (own.data_ptr(), own.shape), nn.Parameter(own, parameter.requires_grad)
                )
                module._parameters[name] = plain
