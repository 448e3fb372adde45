"""Clipping the gradients of a sharded model."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from tilewire import ops
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer, all_parallel_layers, parallel_layers
from tilewire.runtime import World

_torchs_total_norm = clip_grad._get_total_norm


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` of the unsharded model's parameters; returns their norm, a scalar.

    Collective. It takes plain shards, DTensors and those of FSDP2, in any mix.
    """
    worlds = _worlds_of_gradients(parallel_layers(model))
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    total = _total_norm(gradients, worlds, float(norm_type))
    if gradients:
        scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_([meshes.local(grad) for grad in gradients], scale.to(gradients[0].device))
    return total


def _worlds_of_gradients(layers: list[ParallelLayer]) -> dict[int, World]:
    """By `id`, for the gradients of shards."""
    shards = [(shard, layer.world) for layer in layers for _, shard, _ in layer._shards()]
    return {id(shard.grad): world for shard, world in shards if shard.is_leaf and shard.grad is not None}


def _total_norm(gradients: list[Tensor], worlds: dict[int, World], norm_type: float) -> Tensor:
    alike: dict[tuple[World | None, tuple[Any, ...]], list[Tensor]] = defaultdict(list)
    for grad in gradients:
        alike[worlds.get(id(grad)), _data_parallel_groups(grad)].append(meshes.local(grad))
    norms = []
    for (world, groups), pieces in alike.items():
        held = [piece for piece in pieces if piece.numel()]
        norm = _torchs_total_norm(held, norm_type).to(pieces[0].device, torch.float32)[None]
        for group in groups:
            own, norm = norm, norm.new_empty(group.size() * len(norm))
            dist.all_gather(list(norm.chunk(group.size())), own, group)
        norms.append(norm if world is None else ops.all_gather(norm, world))
    return _torchs_total_norm(norms, norm_type)


def _data_parallel_groups(grad: Tensor) -> tuple[Any, ...]:
    """Those among which FSDP2 has divided it."""
    if not isinstance(grad, DTensor):
        return ()
    dims = range(grad.device_mesh.ndim - meshes.is_on_world(grad))
    return tuple(grad.device_mesh.get_group(dim) for dim in dims if not grad.placements[dim].is_replicate())


@functools.wraps(_torchs_total_norm)
def _total_norm_over_ranks(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Tensor:
    gradients = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    worlds = {} if torch.compiler.is_dynamo_compiling() else _worlds_of_gradients(all_parallel_layers())
    if not any(id(grad) in worlds and not meshes.is_on_world(grad) for grad in gradients):
        return _torchs_total_norm(gradients, norm_type, error_if_nonfinite, foreach)
    with torch.no_grad():
        total = _total_norm(gradients, worlds, float(norm_type))
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"the total norm of order {norm_type} of the gradients is non-finite")
    return total


def install() -> None:
    """A plain shard cannot tell torch's `clip_grad_norm_` what it is, so each rank would use its own norm."""
    clip_grad._get_total_norm = nn.utils.get_total_norm = _total_norm_over_ranks
