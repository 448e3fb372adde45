"""The edges of sequence parallelism: where activations are split or gathered."""

import functools
import inspect
from typing import Any, cast

from torch import Tensor, nn

from tilewire import ops
from tilewire.nn._linear import SEQUENCE
from tilewire.nn._operators import all_gather_for_shards
from tilewire.nn._partial import for_shards
from tilewire.ops.core import own_slice
from tilewire.runtime import World

# What a layer calls the other sequence of its cross-attention, which stays whole.
_MEMORIES = ("encoder_hidden_states", "key_value_states", "encoder_out", "memory", "context")


def layers_of(model: nn.Module, name: str) -> list[nn.Module]:
    """What is called in turn: a container's items, since a model may loop over it, or else the module."""
    region = model.get_submodule(name)
    if type(region).forward is not nn.Sequential.forward:
        return _callable_within(region)
    items = [layer for item in cast(nn.Sequential, region) for layer in _callable_within(item)]
    everything = [module for _, module in model.named_modules(remove_duplicate=False)]
    return items if has_distinct_ends(items, everything) else [region]


def _callable_within(module: nn.Module) -> list[nn.Module]:
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [
        layer for item in module._modules.values() if item is not None for layer in _callable_within(item)
    ]


def has_distinct_ends(layers: list[nn.Module], among: list[nn.Module]) -> bool:
    return bool(layers) and among.count(layers[0]) == among.count(layers[-1]) == 1


def split_within(model: nn.Module, name: str, world: World) -> None:
    """The region of that name takes and gives whole sequences, and works on slices."""
    region, layers = vars(model.get_submodule(name)), layers_of(model, name)
    if "_works_on_slices" in region:
        return
    region["_works_on_slices"] = True
    layers[0].register_forward_pre_hook(
        functools.partial(_on_input, _split, world), with_kwargs=True, prepend=True
    )
    layers[-1].register_forward_hook(functools.partial(_gather_output, world))
    for layer in dict.fromkeys(layers):
        names = list(inspect.signature(layer.forward).parameters)
        if memories := {memory: names.index(memory) for memory in names[1:] if memory in _MEMORIES}:
            layer.register_forward_pre_hook(functools.partial(_share, memories, world), with_kwargs=True)


def gather_input(attention: nn.Module, world: World) -> None:
    """Attention reads the sequence's length from its input, so it must be given the whole sequence."""
    attention.register_forward_pre_hook(functools.partial(_on_input, _gather, world), with_kwargs=True)


def _split(x: Tensor, world: World) -> Any:
    if x.shape[SEQUENCE] % world.size:
        raise ValueError(
            f"sequence parallelism cannot divide {x.shape[SEQUENCE]} tokens among {world.size} ranks; pad "
            "the sequence, and to generate token by token shard the model without sequence_parallel"
        )
    return own_slice(x, SEQUENCE, world._name)


def _gather(x: Tensor, world: World) -> Any:
    return all_gather_for_shards(x, SEQUENCE, world._name)


def _on_input(
    change: Any, world: World, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Change the first argument, wherever it appears: self-attention may be given it three times."""
    x = args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values())))
    changed = change(x, world)
    return (
        tuple(changed if value is x else value for value in args),
        {name: changed if value is x else value for name, value in kwargs.items()},
    )


def _share(
    positions: dict[str, int], world: World, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (
        tuple(for_shards(value, world) if i in positions.values() else value for i, value in enumerate(args)),
        {name: for_shards(value, world) if name in positions else value for name, value in kwargs.items()},
    )


def _gather_output(world: World, module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return ops.all_gather(output[0], world, dim=SEQUENCE), *output[1:]
    return ops.all_gather(output, world, dim=SEQUENCE)
