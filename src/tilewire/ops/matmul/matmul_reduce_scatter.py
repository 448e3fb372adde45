"""GEMM + reduce-scatter: the row-parallel layer under sequence parallelism."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.collectives import reduce_scatter
from tilewire.ops.config import Config
from tilewire.ops.core import AUTO, Plan, Shaped, dispatch, operators, register, shared
from tilewire.ops.core.memory import is_dense
from tilewire.ops.matmul import common
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.local import multiply_then
from tilewire.ops.matmul.operands import Operand, map_rows, reshape_rows
from tilewire.ops.matmul.scaled import add_scaled_form, scaled_call
from tilewire.ops.op import Algorithm, GemmShape, Op, Placement, Problem, Spec
from tilewire.ops.transport.copy_engine import Pipeline, capacity
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_batch_and_rank
from tilewire.ops.transport.ranges import aligned_ranges
from tilewire.ops.tuning.cost_model import overlapping
from tilewire.runtime import World

_NAME = "matmul_reduce_scatter"


def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor,
    world: World,
    *,
    dim: int = -2,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Tensor:
    """This rank's slice of the sum over ranks of `a @ b`: (..., M, K/W) and (K/W, N) give (..., M/W, N).

    `dim` is the dimension to split: any but the last. `bias` (N,) is added once: rank 0's. The algorithms
    are "unfused", "sequential", "overlapped", "push" and "pipelined".

    fp8 operands need `a_scale` and `b_scale`, and give `out_dtype`, which is bf16 by default.
    """
    op, inputs, options = OP, (a, b, bias), (dim,)
    if a_scale is not None or b_scale is not None or out_dtype is not None:
        op, inputs, options = scaled_call(OP, inputs, options, a_scale, b_scale, out_dtype, fast_accum, out)
    result: Tensor = dispatch(op, world, inputs, options, None if out is None else (out,), algorithm, config)
    return result


def infer(ranks: int, a: Shaped, b: Shaped, bias: Shaped | None, dim: int) -> Problem:
    common.check_operands(_NAME, a, b, bias)
    (k, n), dim = b.shape, common.row_dimension(_NAME, dim, a, divisible_by=ranks)
    gemm = GemmShape(math.prod(a.shape[:dim]) * ranks, math.prod(a.shape[dim:-1]) // ranks, n, k)
    collective = reduce_scatter.infer(ranks, Spec((*a.shape[:-1], n), a.dtype), dim, "sum")
    options = (("dim", dim), *common.gemm_options(a, bias is not None))
    return Problem(OP, a.dtype, (a.shape, b.shape), options, collective.outputs, dim, ranks, gemm, collective)


def reference(
    a: Sequence[Tensor], b: Sequence[Tensor], rank: int, dim: int = -2, bias: Tensor | None = None
) -> Tensor:
    """Each partial product is rounded to the output type, and then added in fp32."""
    return reduce_scatter.reference(common.partial_products(a, b, bias), rank, dim)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (for_a, for_b, for_bias, *_), (dim,) = ctx.saved_tensors, ctx.needs_input_grad, ctx.options
    if for_a:
        grad_a, *whole = operators.all_gather_matmul(
            grad, [b.T], [], dim, for_b or for_bias, ctx.world, *AUTO
        )
    else:
        grad_a, whole = None, [operators.all_gather(grad, dim, ctx.world, *AUTO)]
    return (
        grad_a,
        common.weight_grad(a, shared(whole[0], ctx.world)) if for_b else None,
        common.bias_grad(whole[0]) if for_bias else None,
    )


def _in_turn(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor, dim: int) -> None:
    common.multiply_and_communicate(plan, a, b, bias if plan.rank == 0 else None, out)


def _overlapped(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor, dim: int) -> None:
    segments, m, n, _ = plan.gemm_shape
    gemm = Gemm(
        plan,
        plan.config,
        reshape_rows(plan, a, segments, m),
        b,
        bias if plan.rank == 0 else None,
        shards=plan.size,
    )
    product = plan.scratch((segments, m, n), out.dtype)
    plan.call(
        gemm.producer(product), reduce_scatter.kernel_launch(plan, product, out, m * n, "sum", gemm.schedule)
    )


_Send = Callable[[Plan, Gemm, Tensor, Tensor, Tensor], None]


def _shard_by_shard(
    send: _Send, plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor, dim: int
) -> None:
    """The next rank's shard is made first, and ours last: as many rows at a time as the workspace holds."""
    (segments, m, n, _), ranks = plan.gemm_shape, plan.size
    if not (piece := capacity(plan, out) // (segments * n)):  # rows of each segment
        return _in_turn(plan, a, b, bias, out, dim)
    a, bias = reshape_rows(plan, a, segments, m), bias if plan.rank == 0 else None
    room = plan.empty((segments * min(piece, m) * n,), out.dtype)
    for top, bottom in aligned_ranges(m, piece):
        gemm = Gemm(
            plan, plan.config, a[:, top:bottom], b, bias, shards=ranks, first_shard=(plan.rank + 1) % ranks
        )
        rows = out.view(-1, m * n)[:, top * n : bottom * n]
        send(plan, gemm, room[: ranks * rows.numel()].view(segments, -1, n), rows, out)
    return None


def _pipelined(plan: Plan, gemm: Gemm, product: Tensor, rows: Tensor, out: Tensor) -> None:
    line = Pipeline(plan, out.dtype, gemm.producer(product), producer=gemm.schedule)
    reduce_scatter.by_copy_engine(line, product.view(len(rows), plan.size, -1), rows, 0, rows.numel())
    line.finish(out)


def _push(plan: Plan, gemm: Gemm, product: Tensor, rows: Tensor, out: Tensor) -> None:
    sums = rows if is_dense(rows) else plan.empty(rows.shape, rows.dtype)
    plan.call(gemm.producer(product), reduce_scatter.push_launch(plan, product, sums, gemm.schedule))
    if sums is not rows:
        plan.copy(rows, sums)


def multinode(
    levels: Hierarchy, a: Operand, b: Operand, bias: Tensor | None, out: Tensor, dim: int
) -> Iterator[Stages]:
    slices = map_rows(lambda x: by_batch_and_rank(x, dim, levels.size).movedim(1, 0), a)
    out = by_batch_and_rank(out, dim, 1)[:, 0]
    for rows in levels.row_chunks(out.shape[1], out.nbytes * levels.size):
        collective = partial(reduce_scatter.across_nodes, levels, out=out[:, rows])
        yield multiply_then(
            levels, slices[:, :, rows], b, bias if levels.rank == 0 else None, collective, out
        )


_fused = partial(Algorithm, cost=overlapping, placement=Placement.SHARED_SMS)

OP = register(
    Op(
        f"{_NAME}(Tensor a, Tensor b, Tensor? bias, SymInt dim) -> Tensor",
        function=matmul_reduce_scatter,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda result, a, b, bias, dim: (a, b),
        algorithms={
            **common.in_turn(_in_turn, reduce_scatter.ONE_SHOT),
            "overlapped": _fused(_overlapped, reduce_scatter.ONE_SHOT),
            "push": _fused(partial(_shard_by_shard, _push), reduce_scatter.PUSH),
            "pipelined": _fused(partial(_shard_by_shard, _pipelined), reduce_scatter.PIPELINED),
        },
        degenerate=_in_turn,
        multinode=multinode,
        autocast=True,
        settings=precision,
        samples=lambda ranks: [
            {"a": (35 * ranks, 40), "b": (40, 72)},
            {"a": (2, 3 * ranks, 9), "b": (9, 7), "bias": (7,)},
        ],
    )
)
add_scaled_form(OP)
