"""Experts on several machines. A rank stands in, on its node, for those with its local rank on all nodes.

So tokens are gathered from the nodes, and results summed over them. Each is the other's gradient.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.errors import TilewireError
from tilewire.ops import core
from tilewire.ops.collectives import reduction
from tilewire.ops.core import AUTO, Shaped, operators, register, resized
from tilewire.ops.op import Op, Problem, Spec
from tilewire.ops.transport.hierarchical import Hierarchy, flat
from tilewire.runtime import Transfer, World


def count(world: World) -> int:
    return world.size // world.node.size


def gather(x: Tensor, capacity: int, world: World, filler: int = 0) -> Tensor:
    """A run of `capacity` rows for each node."""
    if len(x) > capacity:
        raise world._control.fail(
            TilewireError(f"rank {world.rank} has {len(x)} tokens to dispatch, and max_tokens is {capacity}")
        )
    padded = pad(x, (0, 0, 0, capacity - len(x)), value=filler)
    gathered: Tensor = core.dispatch(_GATHER, world, (padded,), (count(world),), None, "auto", None)
    return gathered


def add_up(parts: Tensor, tokens: int, world: World) -> Tensor:
    """The sum of our run of each node's `parts`, in fp32 and in node order."""
    total: Tensor = core.dispatch(_SUM, world, (parts,), (count(world),), None, "auto", None)
    return total[:tokens]


def in_rank_order(places: Tensor, offsets: Tensor, nodes: int) -> Tensor:
    """A node orders an expert's rows by the rank that stands in for them. Put the nodes first."""
    by_node = places.unflatten(1, (nodes, -1)).transpose(0, 1)
    rows = torch.where(by_node < 0, 2**31 - 1, by_node).flatten()
    order = torch.bucketize(rows, offsets, right=True).argsort(stable=True)
    moved = rows.scatter(0, order, rows.sort().values).view(by_node.shape)
    return torch.where(by_node < 0, -1, moved).transpose(0, 1).flatten(1, 2)


def _problem(op: Op, x: Shaped, rows: int) -> Problem:
    return Problem(op, x.dtype, (x.shape,), (), (Spec(resized(x.shape, 0, rows), x.dtype),), None)


def _gathering(levels: Hierarchy, x: Tensor, out: Tensor) -> Iterator[Transfer]:
    yield Transfer("all_gather", flat(x), out)


def _summing(levels: Hierarchy, x: Tensor, out: Tensor) -> Iterator[Transfer]:
    parts = yield from levels.swap_with_nodes(flat(x))
    out.copy_(reduction.reduce(parts.unbind(), "sum").view(out.shape))


_GATHER: Op = register(
    Op(
        "moe_gather_nodes(Tensor x, SymInt nodes) -> Tensor",
        infer=lambda ranks, x, nodes: _problem(_GATHER, x, x.shape[0] * nodes),
        algorithms={},
        backward=lambda ctx, grad: (operators.moe_sum_nodes(grad, *ctx.options, ctx.world, *AUTO),),
        multinode=lambda levels, x, out: [_gathering(levels, x, out)],
    )
)
_SUM: Op = register(
    Op(
        "moe_sum_nodes(Tensor x, SymInt nodes) -> Tensor",
        infer=lambda ranks, x, nodes: _problem(_SUM, x, x.shape[0] // nodes),
        algorithms={},
        backward=lambda ctx, grad: (operators.moe_gather_nodes(grad, *ctx.options, ctx.world, *AUTO),),
        multinode=lambda levels, x, out: [_summing(levels, x, out)],
    )
)
