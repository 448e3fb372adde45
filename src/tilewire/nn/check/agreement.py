"""What must be the same on all ranks when a step begins, and what must not."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewire.nn.check.probes import is_close
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import parallel_layers
from tilewire.nn.layers.replicas import fingerprint
from tilewire.nn.layers.trees import Path, tensors_in
from tilewire.runtime import World

_SAMPLE = 256  # elements of a tensor


def differing_inputs(arguments: Any, world: World) -> list[Path]:
    """Collective."""
    summaries = {path: _summary(x.detach()) for path, x in tensors_in(arguments).items()}
    first, *others = world._exchange("checking a step's inputs", summaries)
    return [path for path in summaries if not all(_are_alike(first.get(path), s.get(path)) for s in others)]


@torch.no_grad()
def has_equal_shards(model: nn.Module, world: World) -> bool:
    """Collective. Constant shards do not count, since a model may start with zeros."""
    shards = [meshes.local(shard) for layer in parallel_layers(model) for _, shard, _ in layer._shards()]
    samples = [shard.flatten()[:_SAMPLE] for shard in shards if shard.numel()]
    own = [fingerprint(sample) for sample in samples if sample.float().min() < sample.float().max()]
    first, *others = world._exchange("checking a step's shards", own)
    return bool(first) and all(theirs == first for theirs in others)


def _summary(x: Tensor) -> Any:
    """Floats may differ in their last bits, where a kernel that made them is not deterministic."""
    if not x.is_floating_point():
        return fingerprint(x)
    flat = x.flatten()
    return flat[:: max(len(flat) // _SAMPLE, 1)].nan_to_num(0, 0, 0).cpu().clone()


def _are_alike(one: Any, other: Any) -> bool:
    return (
        is_close(one, other) if isinstance(one, Tensor) and isinstance(other, Tensor) else bool(one == other)
    )
