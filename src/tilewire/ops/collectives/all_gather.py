"""All-gather."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.all_gather import tilewire_all_gather
from tilewire.kernels.gemm.schedule import TileSchedule
from tilewire.ops.config import Config
from tilewire.ops.core import Plan, Shaped, dimension, dispatch, own_slice, register, resized
from tilewire.ops.op import Algorithm, Op, Problem, Spec, Traffic, to_everyone
from tilewire.ops.transport import chunks
from tilewire.ops.transport.copy_engine import COLLECT, RECEIVE, SEND, Pipeline, capacity, count_chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank, flat
from tilewire.ops.transport.ranges import even_ranges, ranges, wave_ranges
from tilewire.ops.tuning import cost_model
from tilewire.runtime import Launch, World


def all_gather(
    x: Tensor,
    world: World,
    *,
    dim: int = 0,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Join all ranks' `x` along `dim`, in rank order: the result is W times as long there.

    Any type; a scalar counts as shape (1,). `x` may be this rank's slice of `out`. The algorithms are
    "one_shot" and "pipelined". With `async_op` it returns a `Work`.
    """
    return dispatch(OP, world, (x,), (dim,), None if out is None else (out,), algorithm, config, async_op)


def infer(ranks: int, x: Shaped, dim: int) -> Problem:
    shard = Spec(tuple(x.shape) or (1,), x.dtype)
    dim = dimension("all_gather", dim, shard)
    whole = Spec(resized(shard.shape, dim, shard.shape[dim] * ranks), x.dtype)
    return Problem(OP, x.dtype, (shard.shape,), (("dim", dim),), (whole,), dim if dim < shard.ndim - 1 else 0)


def reference(x: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([torch.atleast_1d(shard) for shard in x], dim)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (own_slice(grad, *ctx.options, ctx.world),)


def kernel_launch(
    plan: Plan, x: Tensor, out: Tensor, inner_size: int, producer: TileSchedule | None = None
) -> Launch:
    """`x` is [rows, inner_size] and `out` is [rows, ranks, inner_size]; both are dense."""
    vector, after_gemm = chunks.vector(x, inner_size), producer is not None
    programs, message = chunks.partition(
        plan, x, inner_size, plan.config.comm_sms, vector, width=plan.size, after_gemm=after_gemm
    )
    args = (x, out, plan.workspace(x.dtype), message, producer, plan.offset_of(x))
    constants = {"RANKS": plan.size, **chunks.constants(plan, vector, beside_gemm=after_gemm)}
    return Launch(tilewire_all_gather, programs, args, constants, dependent=after_gemm)


def _as_rows(plan: Plan, x: Tensor, out: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    inner_size = math.prod(x.shape[dim:])
    rows = x.numel() // inner_size
    shard, whole = (chunks.as_words(tensor, inner_size) for tensor in (plan.dense(x), out))
    return shard.view(rows, -1), whole.view(rows, plan.size, -1)


def _one_shot(plan: Plan, x: Tensor, out: Tensor, dim: int) -> None:
    x, out = _as_rows(plan, x, out, dim)
    plan.call(kernel_launch(plan, x, out, x.shape[1]))


def _pipelined(plan: Plan, x: Tensor, out: Tensor, dim: int) -> None:
    x, out = _as_rows(plan, x, out, dim)
    (rows, inner_size), most = x.shape, capacity(plan, x)
    for top, bottom in ranges(rows, max(1, most // inner_size)):
        for left, right in ranges(inner_size, most):
            line = Pipeline(plan, x.dtype)
            by_copy_engine(line, x[top:bottom, left:right], out[top:bottom, :, left:right])
            line.finish(out)


def by_copy_engine(line: Pipeline, x: Tensor, out: Tensor) -> None:
    """`x` [rows, inner_size] into `out` [rows, ranks, inner_size]."""
    plan, (rows, inner_size) = line.plan, x.shape
    count = count_chunks(plan, x.numel() * x.element_size(), plan.size)
    if rows == 1:
        blocks = [(slice(1), slice(*cut)) for cut in even_ranges(inner_size, count, 16)]
    else:
        cuts = wave_ranges(rows * inner_size, count, inner_size, line.producer)
        blocks = [(slice(start // inner_size, stop // inner_size), slice(inner_size)) for start, stop in cuts]
    in_place = plan.same_start(x, out[:, plan.rank])
    for down, across in blocks:
        chunk, places = x[down, across], out[down, :, across].unbind(1)
        outbox = line.room(*chunk.shape)
        line.after_tiles(SEND, (down.stop - 1) * inner_size + across.stop, rows * inner_size)
        if not in_place:
            line.after(COLLECT, SEND)
            line.copy(COLLECT, [(places[plan.rank], chunk)])
        sent = line.send(SEND, [(outbox, chunk)])
        line.receive(RECEIVE, sent, [(places[peer], plan.on_peer(outbox, peer)) for peer in line.others])


def in_node(levels: Hierarchy, share: Tensor, out: Tensor) -> None:
    """Fill the contiguous `out` from the start of the node's shares, which may be padded."""
    fits = out.numel() == share.numel() * levels.node.size
    how: dict[str, Any] = {"algorithm": levels.node_algorithm, "config": levels.node_config}
    whole = all_gather(share.view(-1), levels.node, out=out.view(-1) if fits else None, **how)
    if not fits:
        out.view(-1).copy_(whole[: out.numel()])


def across_nodes(levels: Hierarchy, x: Tensor, slices: Tensor) -> Stages:
    """`slices` is [ranks, *x.shape]."""
    parts = yield from levels.gather_from_nodes(flat(x))
    places = levels.by_local_rank(slices)
    gathered = places.new_empty(places.shape)
    in_node(levels, parts, gathered)
    places.copy_(gathered)


def _traffic(**how: Any) -> Traffic:
    return Traffic(
        to_everyone, memory=lambda ranks: 2 * ranks, staging=lambda ranks: 1, mostly_reads=True, **how
    )


ONE_SHOT = _traffic(barriers=2, pcie_efficiency=0.8)
PIPELINED = _traffic(barriers=4, copies=lambda ranks: ranks)

OP = register(
    Op(
        "all_gather(Tensor x, SymInt dim) -> Tensor",
        function=all_gather,
        infer=infer,
        reference=reference,
        backward=backward,
        algorithms={
            "one_shot": Algorithm(_one_shot, ONE_SHOT, cost_model.collective),
            "pipelined": Algorithm(_pipelined, PIPELINED, cost_model.collective),
        },
        multinode=lambda levels, x, out, dim: [across_nodes(levels, x, by_rank(out, dim, levels.size))],
        samples=lambda ranks: [{"x": (5, 24)}, {"x": (3, 2, 7), "dim": 1}],
    )
)
