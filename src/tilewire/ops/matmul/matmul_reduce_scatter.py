"""GEMM + reduce-scatter: the row-parallel layer under sequence parallelism."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tilewire.ops.collectives import reduce_scatter
from tilewire.ops.config import Config
from tilewire.ops.core import AUTO, Plan, Shaped, dispatch, operators, register, shared
from tilewire.ops.matmul import common
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.local import multiply_then
from tilewire.ops.op import Algorithm, GemmShape, Op, Placement, Problem, Spec
from tilewire.ops.transport.copy_engine import Pipeline, capacity
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_batch_and_rank
from tilewire.ops.transport.ranges import ranges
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
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Tensor:
    """This rank's slice of the sum over ranks of `a @ b`: (..., M, K/W) and (K/W, N) give (..., M/W, N).

    `dim` is the dimension to split: any but the last. `bias` (N,) is added once: rank 0's. The algorithms
    are "unfused", "sequential", "overlapped" and "pipelined".
    """
    result: Tensor = dispatch(
        OP, world, (a, b, bias), (dim,), None if out is None else (out,), algorithm, config
    )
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


def _in_turn(plan: Plan, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, dim: int) -> None:
    common.multiply_and_communicate(plan, a, b, bias if plan.rank == 0 else None, out)


def _overlapped(plan: Plan, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, dim: int) -> None:
    segments, m, n, k = plan.gemm_shape
    gemm = Gemm(
        plan,
        plan.config,
        plan.reshape(a, segments, m, k),
        b,
        bias if plan.rank == 0 else None,
        shards=plan.size,
    )
    product = plan.scratch((segments, m, n), out.dtype)
    plan.call(
        gemm.producer(product), reduce_scatter.kernel_launch(plan, product, out, m * n, "sum", gemm.schedule)
    )


def _pipelined(plan: Plan, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, dim: int) -> None:
    (segments, m, n, k), ranks = plan.gemm_shape, plan.size
    if not (piece := capacity(plan, out) // (segments * n)):  # rows of each segment
        return _in_turn(plan, a, b, bias, out, dim)
    a, bias = plan.reshape(a, segments, m, k), bias if plan.rank == 0 else None
    room = plan.empty((segments * min(piece, m) * n,), out.dtype)
    for top, bottom in ranges(m, piece):
        gemm = Gemm(
            plan, plan.config, a[:, top:bottom], b, bias, shards=ranks, first_shard=(plan.rank + 1) % ranks
        )
        rows = out.view(-1, m * n)[:, top * n : bottom * n]
        product = room[: ranks * rows.numel()]
        line = Pipeline(plan, out.dtype, gemm.producer(product.view(segments, -1, n)), producer=gemm.schedule)
        reduce_scatter.by_copy_engine(line, product.view(len(rows), ranks, -1), rows, 0, rows.numel())
        line.finish(out)
    return None


def multinode(
    levels: Hierarchy, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, dim: int
) -> Iterator[Stages]:
    slices, out = by_batch_and_rank(a, dim, levels.size).movedim(1, 0), by_batch_and_rank(out, dim, 1)[:, 0]
    for rows in levels.row_chunks(out.shape[1], out.nbytes * levels.size):
        collective = partial(reduce_scatter.across_nodes, levels, out=out[:, rows])
        yield multiply_then(levels, slices[:, :, rows], b, bias if levels.rank == 0 else None, collective)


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
            "pipelined": _fused(_pipelined, reduce_scatter.PIPELINED),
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
