"""An embedding whose table is divided among the ranks."""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from tilewire import ops
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.layout import Layout
from tilewire.runtime import World

VOCABULARY, FEATURES = 0, 1


class ParallelEmbedding(nn.Embedding, ParallelLayer):
    """Each rank holds some of the table's rows, or some of its columns. All get the whole result."""

    def _shard(self, embedding: nn.Embedding, world: World, dim: int) -> None:
        if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
            raise ValueError(
                "an embedding with max_norm, scale_grad_by_freq or sparse cannot be sharded; leave it out of "
                "the plan"
            )
        self._adopt_as_it_is(embedding, world)  # a subclass may have more, such as a scale
        self._own("weight", embedding.weight, Layout(dim, (embedding.weight.shape[dim],)))

    def _new_whole(self) -> nn.Module:
        like = meshes.local(self.weight)
        return nn.Embedding(
            self.num_embeddings, self.embedding_dim, self.padding_idx, device=like.device, dtype=like.dtype
        )

    reset_parameters = ParallelLayer.reset_parameters

    def forward(self, input: Tensor) -> Tensor:
        return self._compute(input)

    def _compute(self, x: Tensor) -> Tensor:
        world, layout, weight = self.world, self._layouts["weight"], meshes.local(self.weight)
        if layout.dim == FEATURES or world.size == 1:
            own = nn.functional.embedding(x, weight, self.padding_idx)
            return own if world.size == 1 else Layout(-1, layout.parts).join(own, world)
        # No rank would find such a token, and it would become zeros.
        torch._assert_async(
            ((x >= 0) & (x < self.num_embeddings)).all(), "a token id is not in the vocabulary"
        )
        [(start, count)] = layout.ranges(world.rank, world.size)
        if not count:
            weight = nn.functional.pad(weight, (0, 0, 0, 1))
        padding = None if self.padding_idx is None else self.padding_idx - start
        elsewhere = (x < start) | (x >= start + count)
        own = nn.functional.embedding(
            (x - start).masked_fill(elsewhere, 0), weight, padding if padding in range(count) else None
        )
        result: Tensor = ops.all_reduce(own.masked_fill(elsewhere[..., None], 0), world)
        return result


@functools.cache
def _parallel_type(whole: type[nn.Embedding]) -> Any:
    """A subclass keeps its own `forward`, and reaches ours where it calls `super().forward`."""
    if whole is nn.Embedding:
        return ParallelEmbedding
    methods = {"reset_parameters": ParallelLayer.reset_parameters}
    return type(f"Parallel{whole.__name__}", (whole, ParallelEmbedding), methods)


def shard_embedding(embedding: nn.Embedding, world: World, dim: int) -> ParallelEmbedding:
    layer: ParallelEmbedding = _parallel_type(cast(Any, type(embedding)))._of(embedding, world, dim)
    return layer
