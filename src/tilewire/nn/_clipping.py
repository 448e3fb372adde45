"""Clipping the gradients of a sharded model."""

import torch
from torch import Tensor, nn

from tilewire import ops
from tilewire.nn._linear import parallel_layers


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` of the unsharded model's parameters; returns their norm, a scalar.

    Collective. torch's own would see only this rank's shards, and so scale each rank differently.
    """
    worlds = {shard: layer.world for layer in parallel_layers(model) for shard in layer._shards()}
    gradients = [(p.grad, worlds.get(p)) for p in model.parameters() if p.grad is not None]
    norms = []
    for world in dict.fromkeys(world for _, world in gradients):
        own = nn.utils.get_total_norm([grad for grad, its in gradients if its is world], norm_type).float()
        norms.append(own if world is None else ops.all_gather(own[None], world))
    total = nn.utils.get_total_norm(norms, norm_type)
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, total)
    return total
