"""All-to-all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.all_to_all import tilewire_all_to_all
from tilewire.ops.config import Config
from tilewire.ops.core import AUTO, Plan, Shaped, dimension, dispatch, operators, register, same_as
from tilewire.ops.op import Algorithm, Op, Problem, Traffic, scattered
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank, flat
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, Launch, World


def all_to_all(
    x: Tensor,
    world: World,
    *,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Cut `x` into W equal slices along dimension 0; slice s of rank r's result is slice r of rank s's `x`.

    Any type. `out` may be `x`. The algorithm is "one_shot". With `async_op` it returns a `Work`.
    """
    return dispatch(OP, world, (x,), (), None if out is None else (out,), algorithm, config, async_op)


def infer(ranks: int, x: Shaped) -> Problem:
    dimension("all_to_all", 0, x, divisible_by=ranks)
    return Problem(OP, x.dtype, (x.shape,), (), (same_as(x),), token_multiple=ranks)


def reference(x: Sequence[Tensor], rank: int) -> Tensor:
    return torch.cat([sent.tensor_split(len(x))[rank] for sent in x])


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (operators.all_to_all(grad, ctx.world, *AUTO),)


def _one_shot(plan: Plan, x: Tensor, out: Tensor) -> None:
    x, out = (chunks.as_words(tensor, x.numel() // plan.size) for tensor in (plan.dense(x), out))
    count = len(x) // plan.size
    vector = chunks.vector(x, count)
    programs, message = chunks.partition(
        plan, x[:count], count, plan.config.comm_sms, vector, width=plan.size
    )
    # Peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if plan.same_start(x, out) else plan.offset_of(x)
    args = (x, out, plan.workspace(x.dtype), message, x_offset)
    plan.call(
        Launch(tilewire_all_to_all, programs, args, {"RANKS": plan.size, **chunks.constants(plan, vector)})
    )


def across_nodes(levels: Hierarchy, x: Tensor, out: Tensor) -> Stages:
    """First to the right local rank on this node, and then to the right node."""
    slices = levels.by_local_rank(by_rank(x, 0, levels.size))
    arrived = all_to_all(flat(slices), levels.node, config=levels.node_config)
    by_source = arrived.view(levels.node.size, levels.nodes, x.numel() // levels.size)
    parts = yield from levels.swap_with_nodes(by_source.transpose(0, 1).contiguous())
    out.copy_(parts.view(out.shape))


_TRAFFIC = Traffic(scattered, memory=lambda ranks: 2, staging=lambda ranks: 2 - 2 / ranks, barriers=2)

OP = register(
    Op(
        "all_to_all(Tensor x) -> Tensor",
        function=all_to_all,
        infer=infer,
        reference=reference,
        backward=backward,
        algorithms={"one_shot": Algorithm(_one_shot, _TRAFFIC, cost_model.collective)},
        multinode=lambda levels, x, out: [across_nodes(levels, x, out)],
        in_place=(0,),
        samples=lambda ranks: [{"x": (2 * ranks, 24)}, {"x": (ranks, 3, 7)}],
    )
)
