"""The edges of sequence parallelism: where activations are split or gathered, and gradients summed."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from tilewire import ops
from tilewire.nn._linear import SEQUENCE
from tilewire.ops import _operators as operators
from tilewire.runtime import World


def split_within(region: nn.Module, world: World) -> None:
    """`region`, a module or a list of layers, takes and gives whole sequences and works on slices."""
    first, last = (region[0], region[-1]) if isinstance(region, nn.ModuleList) else (region, region)
    first.register_forward_pre_hook(functools.partial(_on_input, _split, world), with_kwargs=True)
    last.register_forward_hook(functools.partial(_gather_output, world))


def gather_input(attention: nn.Module, world: World) -> None:
    """Attention reads the sequence's length from its input, so it must be given the whole sequence."""
    attention.register_forward_pre_hook(functools.partial(_on_input, _gather, world), with_kwargs=True)


def sum_gradients(parameters: Iterable[nn.Parameter], world: World) -> None:
    """For parameters that all ranks hold, and that each applies only to its own tokens or heads."""
    for parameter in parameters:
        if parameter.is_floating_point():
            trains = parameter.requires_grad  # a frozen parameter takes no hook, but may be thawed later
            parameter.requires_grad_().register_hook(functools.partial(ops.all_reduce, world=world))
            parameter.requires_grad_(trains)


def _split(x: Tensor, world: World) -> Any:
    return operators.own_slice(x, SEQUENCE, world._name)


def _gather(x: Tensor, world: World) -> Any:
    return operators.all_gather_for_shards(x, SEQUENCE, world._name)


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


def _gather_output(world: World, module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return ops.all_gather(output[0], world, dim=SEQUENCE), *output[1:]
    return ops.all_gather(output, world, dim=SEQUENCE)
