"""The parts of a model that sequence parallelism covers."""

import inspect
from typing import Any

import torch
from torch import nn

from tilewire.nn.layers.tokens import token_dim
from tilewire.nn.layers.trees import Path, map_tensors, tensors_in

# What a layer calls the other sequence of its cross-attention, which stays whole.
_MEMORIES = ("encoder_hidden_states", "key_value_states", "encoder_out", "memory", "context")


def callable_within(module: nn.Module) -> list[nn.Module]:
    """The module, or if it is a container that cannot be called, its items."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [
        item for child in module._modules.values() if child is not None for item in callable_within(child)
    ]


def regions_of(model: nn.Module, names: list[str]) -> set[nn.Module]:
    """The modules that have the style "sequence". A model may call a `Sequential`, or loop over it."""
    regions = set[nn.Module]()
    for name in names:
        if inner := next((other for other in names if other.startswith(f"{name}.")), None):
            raise ValueError(f"{inner} lies within {name}; give only one of them the style 'sequence'")
        marked = model.get_submodule(name)
        layers = callable_within(marked)
        if not layers or layers.count(layers[0]) > 1 or layers.count(layers[-1]) > 1:
            raise ValueError(
                f"{name} is empty, or repeats its first or last layer; give the style 'sequence' to a module "
                "that is called once"
            )
        regions.update(layers)
        if isinstance(marked, nn.Sequential):
            regions.update(layer for item in marked for layer in callable_within(item))
    return regions


def as_whole_sequence(forward: Any, arguments: Any, ranks: int) -> tuple[Any, list[Path]]:
    """The arguments with this rank's tokens repeated to the whole length, and the paths of those."""
    tensors = tensors_in(arguments)
    first = tensors.get((1, "hidden_states"), next(iter(tensors.values()), None))
    if first is None or first.ndim < -token_dim(first):
        return arguments, []
    dim = first.ndim + token_dim(first)
    names = dict(enumerate(inspect.signature(forward).parameters))
    paths = [
        path
        for path, x in tensors.items()
        if x is first
        or (x.shape[: dim + 1] == first.shape[: dim + 1] and names.get(path[1], path[1]) not in _MEMORIES)  # type: ignore[arg-type]
    ]
    repeated = {id(tensors[path]): torch.cat([tensors[path].detach()] * ranks, dim) for path in paths}
    return map_tensors(lambda _, x: repeated.get(id(x), x), arguments), paths
