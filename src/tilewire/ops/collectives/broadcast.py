"""Broadcast."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.broadcast import tilewire_broadcast, tilewire_broadcast_two_shot
from tilewire.ops.collectives import all_gather
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import Plan, Shaped, dispatch, own_slice, register, same_as, shared
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Traffic, scattered, to_everyone
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank
from tilewire.ops.transport.links import spans_cards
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

    Any shape and type. `out` may be `x`. The algorithms are "one_shot" and "two_shot". With `async_op` it
    returns a `Work`.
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


def _in_chunks(plan: Plan, x: Tensor, out: Tensor) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    """The programs, first arguments and constants of either kernel."""
    x, out = (chunks.as_words(tensor, x.numel()) for tensor in (plan.dense(x), out))
    vector = chunks.vector(x, len(x))
    programs, message = chunks.partition(plan, x, len(x), plan.config.comm_sms, vector)
    return programs, (x, out, plan.workspace(x.dtype), message), chunks.constants(plan, vector)


def _one_shot(plan: Plan, x: Tensor, out: Tensor, src: int) -> None:
    programs, args, constants = _in_chunks(plan, x, out)
    plan.call(Launch(tilewire_broadcast, programs, (*args, plan.offset_of(args[0]), src), constants))


def _two_shot(plan: Plan, x: Tensor, out: Tensor, src: int) -> None:
    if plan.size == 1:
        _one_shot(plan, x, out, src)
        return
    programs, args, constants = _in_chunks(plan, x, out)
    plan.call(Launch(tilewire_broadcast_two_shot, programs, (*args, src), {"RANKS": plan.size, **constants}))


def _cost(root_sends: Callable[[int], Fraction]) -> Callable[..., float]:
    """Between GPUs the root's link is the limit. Host memory, or one card's, serves all ranks alike."""

    def cost(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
        if machine.link == "device" and spans_cards(machine):
            algorithm = replace(algorithm, traffic=replace(algorithm.traffic, link=root_sends))
        return cost_model.collective(problem, algorithm, config, machine)

    return cost


def across_nodes(levels: Hierarchy, x: Tensor, out: Tensor, src: int) -> Stages:
    node, (home, local_rank) = levels.node, divmod(src, levels.node.size)
    whole = broadcast(levels.padded(x), node, src=local_rank, config=levels.node_config)
    share = by_rank(whole, 0, node.size)[node.rank]
    yield Transfer("broadcast", share, share, home)
    all_gather.in_node(levels, share, out)


_ONE_SHOT = Traffic(scattered, memory=lambda ranks: 2, staging=lambda ranks: 2 / ranks, barriers=2)
_TWO_SHOT = Traffic(scattered, memory=lambda ranks: 2 + 2 / ranks, staging=lambda ranks: 0, barriers=3)

OP = register(
    Op(
        "broadcast(Tensor x, SymInt src) -> Tensor",
        function=broadcast,
        infer=infer,
        reference=reference,
        backward=backward,
        algorithms={
            "one_shot": Algorithm(_one_shot, _ONE_SHOT, _cost(root_sends=to_everyone)),
            "two_shot": Algorithm(_two_shot, _TWO_SHOT, _cost(root_sends=lambda ranks: Fraction(1))),
        },
        multinode=lambda levels, x, out, src: [across_nodes(levels, x, out, src)],
        in_place=(0,),
        samples=lambda ranks: [{"x": (5, 24)}, {"x": (3, 2, 7), "src": ranks - 1}],
    )
)
