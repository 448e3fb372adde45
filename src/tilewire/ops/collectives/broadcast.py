"""Broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.broadcast import tilewire_broadcast
from tilewire.ops.collectives import all_gather
from tilewire.ops.config import Config
from tilewire.ops.core import Plan, Shaped, dispatch, own_slice, register, same_as, shared
from tilewire.ops.op import Algorithm, Op, Problem, Traffic, scattered
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank
from tilewire.ops.tuning import cost_model
from tilewire.runtime import Launch, Transfer, World, whole_number, world_named


def broadcast(
    x: Tensor,
    world: World,
    *,
    src: int = 0,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Give every rank the `x` of rank `src`. On the other ranks `x` gives only the shape and type.

    Any shape and type. `out` may be `x`. The algorithm is "one_shot". With `async_op` it returns a `Work`.
    """
    return dispatch(OP, world, (x,), (src,), None if out is None else (out,), algorithm, config, async_op)


def infer(ranks: int, x: Shaped, src: int) -> Problem:
    src = whole_number("broadcast: src", src, 0, ranks - 1)
    return Problem(OP, x.dtype, (x.shape,), (("src", src),), (same_as(x),))


def reference(x: Sequence[Tensor], src: int = 0) -> Tensor:
    return x[src].clone()


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    rank = own_slice(torch.arange(world_named(ctx.world).size, device=grad.device), 0, ctx.world)[0]
    return (torch.where(rank == ctx.options[0], shared(grad, ctx.world), 0),)


def _one_shot(plan: Plan, x: Tensor, out: Tensor, src: int) -> None:
    x, out = (chunks.as_words(tensor, x.numel()) for tensor in (plan.dense(x), out))
    vector = chunks.vector(x, len(x))
    programs, message = chunks.partition(plan, x, len(x), plan.config.comm_sms, vector)
    args = (x, out, plan.workspace(x.dtype), message, plan.offset_of(x), src)
    plan.call(Launch(tilewire_broadcast, programs, args, chunks.constants(plan, vector)))


def across_nodes(levels: Hierarchy, x: Tensor, out: Tensor, src: int) -> Stages:
    node, (home, local_rank) = levels.node, divmod(src, levels.node.size)
    whole = broadcast(levels.padded(x), node, src=local_rank, config=levels.node_config)
    share = by_rank(whole, 0, node.size)[node.rank]
    yield Transfer("broadcast", share, share, home)
    all_gather.in_node(levels, share, out)


_TRAFFIC = Traffic(scattered, memory=lambda ranks: 2, staging=lambda ranks: 2 / ranks, barriers=2)

OP = register(
    Op(
        "broadcast(Tensor x, SymInt src) -> Tensor",
        function=broadcast,
        infer=infer,
        reference=reference,
        backward=backward,
        algorithms={"one_shot": Algorithm(_one_shot, _TRAFFIC, cost_model.collective)},
        multinode=lambda levels, x, out, src: [across_nodes(levels, x, out, src)],
        in_place=(0,),
        samples=lambda ranks: [{"x": (5, 24)}, {"x": (3, 2, 7), "src": ranks - 1}],
    )
)
