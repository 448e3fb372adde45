"""Which tokens of a sequence each rank holds."""

import torch
from torch import Tensor

from tilewire.ops.collectives.all_gather import all_gather
from tilewire.ops.core import dimension, own_slice
from tilewire.runtime import World, one_of, require_world

LAYOUTS = ("contiguous", "zigzag")


def split_sequence(x: Tensor, world: World, *, dim: int, layout: str = "contiguous") -> Tensor:
    """This rank's tokens of `x`, which holds the whole sequence along `dim` and is the same on all ranks.

    With "contiguous", rank r gets the r-th of W equal chunks. With "zigzag" it gets chunks r and 2W - 1 - r
    of 2W, which gives all ranks the same work in causal attention.
    """
    dim = _require_sequence("split_sequence", x, world, dim, layout)
    if x.shape[dim] % (count := world.size * len(chunks_of(0, world.size, layout))):
        raise ValueError(
            f"split_sequence: layout={layout!r} cuts the sequence into {count} chunks, "
            f"and it has {x.shape[dim]} tokens; pad it to a multiple of {count}"
        )
    own: Tensor = own_slice(in_rank_order(x, dim, world.size, layout), dim, world._name)
    return own


def join_sequence(x: Tensor, world: World, *, dim: int, layout: str = "contiguous") -> Tensor:
    """The whole sequence along `dim`, on every rank, from each rank's tokens: it undoes `split_sequence`."""
    dim = _require_sequence("join_sequence", x, world, dim, layout)
    require_whole_chunks("join_sequence", x.shape[dim], layout)
    return in_sequence_order(all_gather(x, world, dim=dim), dim, world.size, layout)


def _require_sequence(caller: str, x: Tensor, world: World, dim: int, layout: str) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"{caller}: x must be a tensor; got {type(x)}")
    require_world(world)
    one_of(f"{caller}: layout", layout, LAYOUTS)
    return dimension(caller, dim, x)


def require_whole_chunks(caller: str, tokens: int, layout: str) -> None:
    if layout == "zigzag" and tokens % 2:
        raise ValueError(
            f"{caller}: in layout='zigzag' a rank holds two equal chunks, and this one has {tokens} tokens"
        )


def chunks_of(rank: int, ranks: int, layout: str) -> list[int]:
    """Which of the sequence's equal chunks a rank holds, in order."""
    return [rank, 2 * ranks - 1 - rank] if layout == "zigzag" else [rank]


def _zigzag_chunks(x: Tensor, dim: int, ranks: int) -> tuple[Tensor, ...]:
    return torch.unflatten(x, dim, (2 * ranks, x.shape[dim] // (2 * ranks))).unbind(dim)


def in_rank_order(x: Tensor, dim: int, ranks: int, layout: str) -> Tensor:
    """A whole sequence, with rank 0's tokens first, and so on."""
    if layout == "contiguous":
        return x
    chunks = _zigzag_chunks(x, dim, ranks)
    return torch.cat([chunk for rank in range(ranks) for chunk in (chunks[rank], chunks[-1 - rank])], dim)


def in_sequence_order(x: Tensor, dim: int, ranks: int, layout: str) -> Tensor:
    if layout == "contiguous":
        return x
    chunks = _zigzag_chunks(x, dim, ranks)
    return torch.cat(chunks[::2] + chunks[::-2], dim)
