"""Keeping optimizers and loss scaling right for plain shards, which torch takes for whole tensors."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tilewire import ops
from tilewire.errors import TilewireError
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import all_parallel_layers
from tilewire.runtime import World

_KEY = "tilewire_shard"  # in a parameter group, with which it is saved and loaded
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")  # of torch and of transformers

# For each group that holds plain shards, their world.
_worlds = WeakKeyDictionary[Optimizer, list[World | None]]()


_torchs_unscale = GradScaler._unscale_grads_


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if is_dynamo_compiling():
        return
    for group, world in zip(optimizer.param_groups, _worlds_of(optimizer), strict=True):
        if world and (saved := tuple(group.setdefault(_KEY, own := (world.rank, world.size)))) != own:
            raise TilewireError(
                f"this optimizer has loaded the state of rank {saved[0]} of {saved[1]}, and this is rank "
                f"{world.rank} of {world.size}; save and load a file for each rank, and give each rank's "
                "transformers.Trainer an output_dir of its own"
            )


def _worlds_of(optimizer: Optimizer) -> list[World | None]:
    if len(_worlds.get(optimizer, ())) != len(optimizer.param_groups):
        _worlds[optimizer] = _find_worlds(optimizer)
    return _worlds[optimizer]


def _find_worlds(optimizer: Optimizer) -> list[World | None]:
    groups = [group["params"] for group in optimizer.param_groups]
    layers = {
        id(shard): layer
        for layer in all_parallel_layers()
        for _, shard, _ in layer._shards()
        if not meshes.is_on_world(shard)
    }
    is_left_behind = all(p.grad is None and meshes.is_on_world(p) for group in groups for p in group)
    if is_left_behind and any(layer._mesh for layer in layers.values()):
        raise TilewireError(
            "none of this optimizer's parameters has a gradient; DistributedDataParallel replaces those of "
            "a sharded model, so make the optimizer after it"
        )
    for group in optimizer.param_groups:
        _allow_for_a_mix(group)
    held = [[p for p in group if id(p) in layers] for group in groups]
    trains_shards = any(p.requires_grad and layers[id(p)].world.size > 1 for group in held for p in group)
    if trains_shards and (name := type(optimizer).__name__) in _NOT_ELEMENTWISE:
        raise TilewireError(
            f"{name} would take each rank's shard for a whole tensor; use an optimizer that works element by "
            "element, such as AdamW. Muon also works if torch.distributed is initialised before sharding"
        )
    return [layers[id(group[0])].world if group else None for group in held]


def _allow_for_a_mix(group: dict[str, Any]) -> None:
    """What is added after sharding, such as LoRA, is plain. On a GPU torch chooses `foreach` even so."""
    trained = [p for p in group["params"] if p.requires_grad]
    if any(map(meshes.is_on_world, trained)) and not all(isinstance(p, DTensor) for p in trained):
        if group.get("fused"):
            raise TilewireError(
                "a fused optimizer cannot take DTensors together with plain parameters; leave out "
                "fused=True, or add those parameters, such as LoRA's, before tw.nn.parallelize"
            )
        if "foreach" in group:
            group["foreach"] = False


@functools.wraps(_torchs_unscale)
def _unscale(scaler: GradScaler, optimizer: Optimizer, *args: Any) -> dict[torch.device, Tensor]:
    """If one rank's shard of a gradient has overflowed, all ranks skip the step."""
    found = _torchs_unscale(scaler, optimizer, *args)
    for world in dict.fromkeys(filter(None, _worlds_of(optimizer))):
        for flag in found.values():
            flag.copy_(ops.all_reduce(flag.to(world.device), world, op="max"))
    return found


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    GradScaler._unscale_grads_ = _unscale  # type: ignore[assignment]
