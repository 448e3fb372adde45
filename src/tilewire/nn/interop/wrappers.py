"""Noticing what torch or peft put around, or into, a sharded model."""

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from tilewire.nn.check.checker import Checker
from tilewire.nn.interop import dtensors, transformers
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer, parallel_layers
from tilewire.nn.plan import adapters
from tilewire.nn.step.scope import scope_of


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, DistributedDataParallel):
        _prepare_for_ddp(parent, child)
    elif transformers.is_peft_model(parent) and (layers := parallel_layers(child)):
        transformers.save_whole(parent, layers[0].world)
    elif name == "base_layer" and isinstance(child, ParallelLayer):
        adapters.merge_into_shards(parent)
        adapters.explain_failures(parent)
    elif name == "base_layer" and any(map(meshes.is_on_world, child.parameters())):
        adapters.explain_failures(parent)
    if (scope := scope_of(parent)) and isinstance(scope.checker, Checker):
        scope.checker.forget_steps()


def _prepare_for_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """This runs before DDP copies its first rank's parameters over the others'."""
    worlds = {layer.world: None for layer in parallel_layers(model)}
    for world in worlds:
        common = set(meshes.global_ranks(world)) & set(dist.get_process_group_ranks(ddp.process_group))
        if len(common) > 1:
            raise ValueError(
                f"DistributedDataParallel would copy one rank's shards over the others', because ranks "
                f"{sorted(common)} share both its group and the model's world. Give it a group across "
                "worlds, such as device_mesh=mesh['dp'], or train without it. transformers.Trainer adds it "
                "by itself under torchrun: write the training loop, or start the ranks with tw.spawn"
            )
    if any(meshes.is_on_world(p) or hasattr(p, "_st_info") for p in model.parameters()) and worlds:
        dtensors.make_plain(model)  # DDP's buckets take no DTensors


def install() -> None:
    register_module_module_registration_hook(_on_new_child)
