"""peft's LoRA around a sharded layer.

An adapter is small, so its weights stay whole and peft saves and loads them as ever. Each rank multiplies by
the rows or columns that belong to its features.
"""

from typing import Any

from torch import nn

from tilewire.errors import TilewireError
from tilewire.nn.layers.experts import ParallelExperts
from tilewire.nn.layers.linear import ColumnParallelLinear, RowParallelLinear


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
        if isinstance(base, ColumnParallelLinear) and not base.gather_output:
            for name, up in _plain(adapted.lora_B):
                layer = ColumnParallelLinear._of(up, base.world, config=base.config, stays_whole=True)
                adapted.lora_B._modules[name], layer._ranges = layer, base._ranges
        elif isinstance(base, RowParallelLinear) and not base._splits_input:
            for name, down in _plain(adapted.lora_A):
                row = RowParallelLinear._of(down, base.world, config=base.config, stays_whole=True)
                adapted.lora_A._modules[name] = row


def _plain(adapters: nn.ModuleDict) -> list[tuple[str, nn.Linear]]:
    return [
        (name, layer)
        for name, layer in adapters.items()
        if isinstance(layer, nn.Linear) and not isinstance(layer, (ColumnParallelLinear, RowParallelLinear))
    ]
