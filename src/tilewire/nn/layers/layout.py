"""Which part of a tensor each rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewire import ops
from tilewire.runtime import World

Ranges = list[tuple[int, int]]  # starts and lengths


def select(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    pieces = [tensor.narrow(dim, start, length) for start, length in ranges]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def pad(tensor: Tensor, dim: int, count: int) -> Tensor:
    """With `count` zeros at the end of `dim`."""
    if not count:
        return tensor
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim % tensor.ndim) + (0, count))


class Layout(NamedTuple):
    """Along `dim` a tensor consists of `parts`, and each rank holds a slice of each.

    A single part may have any length. It is then cut as DTensor cuts it: the last slices are shorter.
    """

    dim: int
    parts: tuple[int, ...]

    def ranges(self, rank: int, ranks: int) -> Ranges:
        ranges, offset = [], 0
        for part in self.parts:
            length = -(-part // ranks)
            start = min(rank * length, part)
            ranges.append((offset + start, min(length, part - start)))
            offset += part
        return ranges

    def whole_shape(self, shard: Tensor) -> torch.Size:
        return torch.Size(sum(self.parts) if d == self.dim else n for d, n in enumerate(shard.shape))

    def take(self, whole: Tensor, world: World) -> Tensor:
        """This rank's shard, as a view where it can be one."""
        return select(whole, self.dim, self.ranges(world.rank, world.size))

    def join_weights(self, shard: Tensor, world: World) -> Tensor:
        """`join`, with no gradient. The interpreter would take minutes over the weights of a real model."""
        if world.mode != "cpu" or shard.is_meta:
            return self.join(shard.detach(), world)
        if shard.is_floating_point() and shard.itemsize == 1:  # torch cannot unpickle fp8
            return self.join_weights(shard.view(torch.uint8), world).view(shard.dtype)
        whole = shard.new_empty(self.whole_shape(shard))
        for rank, theirs in enumerate(world._exchange("gathering weights", shard.detach().clone())):
            ranges = self.ranges(rank, world.size)
            for (start, length), piece in zip(
                ranges, theirs.split([n for _, n in ranges], self.dim), strict=True
            ):
                whole.narrow(self.dim, start, length).copy_(piece)
        return whole

    def join(self, shard: Tensor, world: World) -> Tensor:
        """The whole tensor. Collective."""
        dim = self.dim
        if len(self.parts) > 1:
            pieces = shard.split([part // world.size for part in self.parts], dim)
            return torch.cat([ops.all_gather(piece, world, dim=dim) for piece in pieces], dim)
        length = self.parts[0]
        whole: Tensor = ops.all_gather(
            pad(shard, dim, -(-length // world.size) - shard.shape[dim]), world, dim=dim
        )
        return whole.narrow(dim, 0, length).contiguous() if length % world.size else whole
