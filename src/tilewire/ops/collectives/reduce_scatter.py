"""Reduce-scatter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.gemm.schedule import TileSchedule
from tilewire.kernels.push import tilewire_reduce_scatter_push
from tilewire.kernels.reduce_scatter import tilewire_reduce_scatter
from tilewire.ops.collectives import compression, reduction
from tilewire.ops.config import Config
from tilewire.ops.core import AUTO, Plan, Shaped, dimension, dispatch, operators, register, resized
from tilewire.ops.op import Algorithm, Op, Problem, Spec, Traffic, scattered
from tilewire.ops.transport import chunks
from tilewire.ops.transport.copy_engine import COLLECT, RECEIVE, SEND, Inbox, Pipeline, capacity, count_chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank, flat
from tilewire.ops.transport.links import has_slow_link
from tilewire.ops.transport.ranges import even_ranges, ranges, rectangles
from tilewire.ops.tuning import cost_model
from tilewire.runtime import Launch, World


def reduce_scatter(
    x: Tensor,
    world: World,
    *,
    dim: int = 0,
    op: str = "sum",
    compress: torch.dtype | None = None,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce `x` over all ranks; rank r gets the r-th of W equal slices along `dim`.

    `op` is "sum", "avg", "min" or "max". The algorithms "one_shot", "push" and "pipelined" add in fp32 in
    rank order. `compress` is an fp8 type in which to send the terms of a sum or an average, by "one_shot":
    that is lossy. With `async_op` it returns a `Work`.
    """
    form, options = (OP, (dim, op)) if compress is None else (COMPRESSED, (dim, op, compress))
    return dispatch(form, world, (x,), options, None if out is None else (out,), algorithm, config, async_op)


def infer(ranks: int, x: Shaped, dim: int, op: str) -> Problem:
    reduction.require_reduction("reduce_scatter", x, op)
    dim = dimension("reduce_scatter", dim, x, divisible_by=ranks)
    share = Spec(resized(x.shape, dim, x.shape[dim] // ranks), x.dtype)
    tokens = (0, 1) if 0 < dim == x.ndim - 1 else (dim, ranks)
    return Problem(OP, x.dtype, (x.shape,), (("dim", dim), ("op", op)), (share,), *tokens)


def reference(x: Sequence[Tensor], rank: int, dim: int = 0, op: str = "sum") -> Tensor:
    return reduction.reduce([whole.tensor_split(len(x), dim)[rank] for whole in x], op)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (dim, op, *_), kept = ctx.options, ctx.saved_tensors
    grad, *result = (operators.all_gather(part, dim, ctx.world, *AUTO) for part in (grad, *kept[1:]))
    return (reduction.gradient(grad, op, ctx.world, *kept[:1], *result),)


def kernel_launch(
    plan: Plan, x: Tensor, out: Tensor, inner_size: int, op: str, producer: TileSchedule | None = None
) -> Launch:
    """`x` is [rows, ranks, inner_size] and `out` is [rows, inner_size]; both are dense."""
    vector, after_gemm = chunks.vector(x, inner_size), producer is not None
    programs, message = chunks.partition(
        plan, out, inner_size, plan.config.comm_sms, vector, width=plan.size, after_gemm=after_gemm
    )
    args = (x, out, plan.workspace(x.dtype), message, producer, plan.offset_of(x))
    constants = {"OP": reduction.kernel_op(op, x), "RANKS": plan.size}
    constants |= chunks.constants(plan, vector, beside_gemm=after_gemm)
    return Launch(tilewire_reduce_scatter, programs, args, constants, dependent=after_gemm)


def _one_shot(plan: Plan, x: Tensor, out: Tensor, dim: int, op: str) -> None:
    plan.call(kernel_launch(plan, plan.dense(x), out, math.prod(out.shape[dim:]), op))


def push_launch(plan: Plan, x: Tensor, out: Tensor, producer: TileSchedule | None = None) -> Launch:
    """`x` is [rows, ranks, inner_size] and `out` is [rows, inner_size]; both are dense."""
    inner_size, programs = out.shape[1], plan.config.comm_sms
    vector, after_gemm = chunks.vector(x, inner_size), producer is not None
    programs, message = chunks.partition(
        plan, out, inner_size, programs, vector, after_gemm=after_gemm or has_slow_link(plan)
    )
    nearby = plan.empty((plan.size - 1, out.numel()), x.dtype) if plan.link == "host" else None
    constants = {"RANKS": plan.size, **chunks.constants(plan, vector, beside_gemm=after_gemm)}
    args = (x, out, plan.workspace(x.dtype), nearby, message, producer)
    return Launch(tilewire_reduce_scatter_push, programs, args, constants, dependent=after_gemm)


def _push(plan: Plan, x: Tensor, out: Tensor, dim: int, op: str) -> None:
    fits = x.numel() <= capacity(plan, x)
    if fits:
        plan.call(push_launch(plan, plan.dense(x), out.view(-1, math.prod(out.shape[dim:]))))
    if not fits or plan.dry_run:  # which compiles for larger calls too
        _one_shot(plan, x, out, dim, op)


def _pipelined(plan: Plan, x: Tensor, out: Tensor, dim: int, op: str) -> None:
    inner_size = math.prod(out.shape[dim:])
    x, rows = plan.dense(x).view(-1, plan.size, inner_size), out.view(-1, inner_size)
    for first, last in ranges(out.numel(), capacity(plan, x) // plan.size // 16 * 16):
        line = Pipeline(plan, x.dtype)
        by_copy_engine(line, x, rows, first, last)
        line.finish(out)


def by_copy_engine(line: Pipeline, x: Tensor, out: Tensor, first: int, last: int) -> None:
    """Elements `first` to `last` of `out` [rows, inner_size], from `x` [rows, ranks, inner_size].

    Shards leave one after another, in the order that the GEMM makes them. Our own is its last.
    """
    me, ranks, count, inner_size = line.plan.rank, line.plan.size, last - first, out.shape[1]
    vector = chunks.vector(x, inner_size)
    inbox = Inbox(line, count, vector)
    pieces = count_chunks(line.plan, (ranks - 1) * count * x.element_size(), max(1, ranks - 1))
    cuts = even_ranges(count, pieces, vector)

    def swap(turn: int, start: int, stop: int) -> None:
        owner, sender, copies = line.others[turn], line.others[-1 - turn], []
        for rows, columns, at in rectangles(first + start, first + stop, inner_size):
            share = x[rows, owner, columns]
            copies.append((inbox.at(owner)[at - first :][: share.numel()].view(share.shape), share))
        line.after_tiles(SEND, turn * count + stop, inner_size)
        line.receive(RECEIVE, line.send(SEND, copies), inbox.fetching(sender, start, stop))

    for turn in range(ranks - 2):
        for start, stop in cuts:
            swap(turn, start, stop)
    for start, stop in cuts:
        if ranks > 1:
            swap(ranks - 2, start, stop)
        line.after(COLLECT, RECEIVE)
        line.after_tiles(COLLECT, (ranks - 1) * count + stop, inner_size)
        for rows, columns, at in rectangles(first + start, first + stop, inner_size):
            inbox.add(COLLECT, x[rows, me, columns], out[rows, columns], at - first)


def in_node(levels: Hierarchy, x: Tensor, op: str) -> Tensor:
    algorithm = levels.node_algorithm if op == "sum" else "auto"
    share: Tensor = reduce_scatter(x, levels.node, op=op, algorithm=algorithm, config=levels.node_config)
    return share


def _stages(
    levels: Hierarchy, slices: Tensor, out: Tensor, node_op: str, combine: Callable[[Tensor], Tensor]
) -> Stages:
    parts = yield from levels.swap_with_nodes(in_node(levels, flat(levels.by_local_rank(slices)), node_op))
    out.copy_(combine(parts).view(out.shape))


def across_nodes(levels: Hierarchy, slices: Tensor, out: Tensor, op: str = "sum") -> Stages:
    """`slices` is [ranks, *out.shape]."""
    return reduction.in_two_levels(levels, _stages, slices, out, op)


def _traffic(**how: Any) -> Traffic:
    return Traffic(scattered, memory=lambda ranks: 1 + 1 / ranks, staging=lambda ranks: 2 - 2 / ranks, **how)


ONE_SHOT = _traffic(barriers=2, pcie_efficiency=0.7)  # it does not keep both directions busy
PUSH = _traffic(barriers=2, pcie_efficiency=0.8, shard_by_shard=True)
PIPELINED = _traffic(barriers=4, copies=lambda ranks: max(1, ranks - 1))

OP = register(
    Op(
        "reduce_scatter(Tensor x, SymInt dim, str op) -> Tensor",
        function=reduce_scatter,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda result, x, dim, op: reduction.save_if_chosen(op, x, result),
        algorithms={
            "one_shot": Algorithm(_one_shot, ONE_SHOT, cost_model.collective),
            "push": Algorithm(_push, PUSH, cost_model.collective, reduction.needs_sum),
            "pipelined": Algorithm(_pipelined, PIPELINED, cost_model.collective, reduction.needs_sum),
        },
        multinode=lambda levels, x, out, dim, op: [
            across_nodes(levels, by_rank(x, dim, levels.size), out, op)
        ],
        samples=lambda ranks: [{"x": (3 * ranks, 24)}, {"x": (3, 2 * ranks, 7), "dim": 1}],
    )
)
COMPRESSED = compression.compressed_form(OP, "one_shot")
