"""What must be the same on all ranks when a step begins, and what must not."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewire.nn import _mesh as meshes
from tilewire.nn._layer import parallel_layers
from tilewire.nn._rehearsal import is_close
from tilewire.nn._replicas import fingerprint
from tilewire.nn._trees import tensors_in
from tilewire.runtime import World

_SAMPLE = 256  # elements of a tensor


@torch.no_grad()
def find_disagreement(model: nn.Module, inputs: Any, world: World) -> str | None:
    """What is wrong, if anything. Collective."""
    samples = [
        meshes.local(shard).flatten()[:_SAMPLE]
        for layer in parallel_layers(model)
        for _, shard, _ in layer._shards()
    ]
    shards = [fingerprint(sample) for sample in samples if len(sample) and sample.min() < sample.max()]
    summaries = [_summary(x) for x in tensors_in(inputs).values()]
    (first_shards, first), *others = world._exchange("checking a step", (shards, summaries))
    if first_shards and all(theirs == first_shards for theirs, _ in others):
        return (
            "all ranks hold the same shards, so one rank's have been loaded or copied over the others', or "
            "all have drawn the same numbers; load each rank's own file or the whole model's state dict, "
            "or initialise with reset_parameters()"
        )
    for rank, (_, theirs) in enumerate(others, 1):
        if len(theirs) != len(first) or not all(map(_are_alike, first, theirs)):
            return (
                f"ranks 0 and {rank} were given different inputs, and the ranks of one world must all be "
                "given the same batch; take a data sampler's rank from the data-parallel group alone"
            )
    return None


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
