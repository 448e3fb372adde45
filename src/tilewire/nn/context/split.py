"""Which tokens of a sequence of any length this rank works on."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewire.ops.attention import join_sequence, split_sequence
from tilewire.ops.attention.layouts import chunks_of
from tilewire.runtime import World


class Split(NamedTuple):
    """The sequence is padded at its end, where causal attention shows the padding to no token."""

    world: World
    layout: str
    length: int

    def take(self, x: Tensor, dim: int, fill: int | None = None) -> Tensor:
        """Without `fill` the padding repeats the last token, so that no layer makes a NaN of it."""
        chunks = self.world.size * len(chunks_of(0, self.world.size, self.layout))
        if padding := -self.length % chunks:
            last = x.narrow(dim, -1, 1)
            x = torch.cat([x, *[last if fill is None else torch.full_like(last, fill)] * padding], dim)
        return split_sequence(x, self.world, dim=dim, layout=self.layout)

    def join(self, x: Tensor, dim: int) -> Tensor:
        return join_sequence(x, self.world, dim=dim, layout=self.layout).narrow(dim, 0, self.length)

    def own_indices(self) -> Tensor:
        return self.take(torch.arange(self.length, device=self.world.device), 0)
