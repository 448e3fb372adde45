"""peft's LoRA around a sharded layer.

An adapter is small, so its weights stay whole and peft saves and loads them as ever. Each rank multiplies by
the rows or columns that belong to its features.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tilewire.errors import TilewireError
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.experts import ParallelExperts
from tilewire.nn.layers.linear import ColumnParallelLinear, ParallelLinear, RowParallelLinear
from tilewire.nn.layers.replicas import require_same_weights
from tilewire.nn.plan import hooks

_SEEN = "_tilewire_adapters"  # the names of those that were checked


def is_adapted(module: nn.Module) -> bool:
    return isinstance(module._modules.get("base_layer"), nn.Module) and hasattr(module, "lora_A")


def shard_new(model: nn.Module) -> None:
    """Adapters may be added before the model is sharded, or at any time after."""
    for module in list(filter(is_adapted, model.modules())):
        adapted: Any = module
        base = adapted.base_layer
        if isinstance(base, ParallelExperts):
            raise TilewireError(
                "LoRA on sharded experts would adapt, and save, only this rank's; apply it before "
                "tw.nn.parallelize, which then leaves those experts whole"
            )
        if isinstance(base, ParallelLinear) and vars(adapted).get(_SEEN) != list(adapted.lora_A):
            _require_whole_and_alike(adapted, base)
            vars(adapted)[_SEEN] = list(adapted.lora_A)
        if isinstance(base, ColumnParallelLinear) and not base.gather_output:
            for name, up in _plain(adapted.lora_B):
                layer = ColumnParallelLinear._of(up, base.world, config=base.config, stays_whole=True)
                hooks.carry_over(up, layer)
                adapted.lora_B._modules[name], layer._ranges = layer, base._ranges
        elif isinstance(base, RowParallelLinear) and not base._splits_input:
            for name, down in _plain(adapted.lora_A):
                row = RowParallelLinear._of(down, base.world, config=base.config, stays_whole=True)
                hooks.carry_over(down, row)
                adapted.lora_A._modules[name] = row


def _require_whole_and_alike(adapted: Any, base: ParallelLinear) -> None:
    """Collective."""
    widths = [(down.weight.shape[1], len(adapted.lora_B[n].weight)) for n, down in adapted.lora_A.items()]
    if any(pair != (base.in_features, base.out_features) for pair in widths):
        raise TilewireError(
            f"the LoRA of {base._name} was initialised from this rank's shard, as by PiSSA; apply it before "
            "tw.nn.parallelize"
        )
    weights = [(f"{base._name}.{name}", p) for name, p in adapted.named_parameters() if "lora_" in name]
    require_same_weights("LoRA", weights, base.world)


def require_no_dora(model: nn.Module, sharded: Iterable[str]) -> None:
    for name in sharded:
        parent, _, own = name.rpartition(".")
        if own == "base_layer" and getattr(model.get_submodule(parent), "lora_magnitude_vector", None):
            raise ValueError(
                f"{parent} has DoRA, which reads its whole weight; give a plan that leaves it out"
            )


def explain_failures(adapted: nn.Module) -> None:
    """peft makes each adapter in `update_layer`, where some kinds read the weight."""
    if hasattr(type(adapted), "update_layer"):
        vars(adapted)["update_layer"] = functools.partial(_update_layer, adapted)


def _update_layer(adapted: Any, /, *args: Any, **options: Any) -> Any:
    try:
        return type(adapted).update_layer(adapted, *args, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TilewireError(
            f"peft cannot adapt {getattr(adapted.base_layer, '_name', 'a layer')} in a sharded model: "
            f"{str(error).rstrip('.!')}. Apply what reads a layer's weight, such as DoRA or PiSSA, before "
            "tw.nn.parallelize, and for DoRA give a plan that leaves its layers out"
        ) from error


def merge_into_shards(adapted: nn.Module) -> None:
    """peft adds the adapter's whole product to the weight."""
    if type(adapted).__module__ == "peft.tuners.lora.layer":
        vars(adapted)["get_delta_weight"] = functools.partial(_own_delta, adapted)


def _own_delta(adapted: Any, *args: Any, **options: Any) -> Tensor:
    delta: Tensor = type(adapted).get_delta_weight(adapted, *args, **options)
    base: ParallelLinear = adapted.base_layer
    if isinstance(base.weight, DTensor):
        return meshes.distribute_like(base.weight, delta)
    return base._layouts["weight"].take(delta, base.world)


def _plain(adapters: nn.ModuleDict) -> list[tuple[str, nn.Linear]]:
    return [
        (name, layer)
        for name, layer in adapters.items()
        if isinstance(layer, nn.Linear) and not isinstance(layer, (ColumnParallelLinear, RowParallelLinear))
    ]
