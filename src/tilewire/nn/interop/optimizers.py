"""Noticing an optimizer that does not belong to this rank's shards."""

from typing import Any
from weakref import WeakKeyDictionary

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tilewire.errors import TilewireError
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import all_parallel_layers

_KEY = "tilewire_shard"  # in a parameter group, with which it is saved and loaded

# For each group that holds plain shards, the rank and the number of ranks.
_owners = WeakKeyDictionary[Optimizer, list[tuple[int, int] | None]]()


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if is_dynamo_compiling():
        return
    groups = optimizer.param_groups
    if len(_owners.get(optimizer, ())) != len(groups):
        _owners[optimizer] = _find_owners(optimizer)
    for group, owner in zip(groups, _owners[optimizer], strict=True):
        if owner and (saved := tuple(group.setdefault(_KEY, owner))) != owner:
            raise TilewireError(
                f"this optimizer has loaded the state of rank {saved[0]} of {saved[1]}, and this is rank "
                f"{owner[0]} of {owner[1]}; save and load a file for each rank, and give each rank's "
                "transformers.Trainer an output_dir of its own"
            )


def _find_owners(optimizer: Optimizer) -> list[tuple[int, int] | None]:
    layers = all_parallel_layers()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    is_left_behind = all(p.grad is None and meshes.is_on_world(p) for p in parameters)
    owners = {
        id(shard): (layer.world.rank, layer.world.size)
        for layer in layers
        for _, shard, _ in layer._shards()
        if not meshes.is_on_world(shard)
    }
    were_made_plain = (
        id(shard) in owners for layer in layers if layer._mesh for _, shard, _ in layer._shards()
    )
    if is_left_behind and any(were_made_plain):
        raise TilewireError(
            "none of this optimizer's parameters has a gradient; DistributedDataParallel replaces those of "
            "a sharded model, so make the optimizer after it"
        )
    return [
        next((owners[id(p)] for p in g["params"] if id(p) in owners), None) for g in optimizer.param_groups
    ]


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
