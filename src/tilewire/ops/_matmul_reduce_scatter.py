"""GEMM + reduce-scatter: the row-parallel layer under sequence parallelism."""

import math
from collections.abc import Sequence

import torch

from tilewire.ops import _reduce_scatter as reduce_scatter
from tilewire.ops import _rounds as rounds
from tilewire.ops._algorithms import ONE_AFTER_THE_OTHER
from tilewire.ops._arguments import Output, enter, resized
from tilewire.ops._config import Config
from tilewire.ops._gemm import (
    PRODUCER,
    Gemm,
    check_operands,
    gemm_options,
    given,
    on_its_own,
    row_dimension,
)
from tilewire.ops._matmul_all_reduce import partial_products
from tilewire.ops._pipeline import Pipeline, ranges
from tilewire.ops._plan import Plan, plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import Calls, run
from tilewire.runtime import Launcher, World

_NAME = "matmul_reduce_scatter"


def matmul_reduce_scatter(
    a: torch.Tensor,
    b: torch.Tensor,
    world: World,
    *,
    dim: int = -2,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> torch.Tensor:
    """This rank's slice of the sum over ranks of `a @ b`: (..., M, K/W) and (K/W, N) give (..., M/W, N).

    `dim` is the dimension to split: any but the last. `bias` (N,) is added once: rank 0's. The algorithms
    are "unfused", "sequential", "overlapped" and "pipelined".
    """
    launcher = enter(_NAME, world, a=a, b=b, **given(bias=bias))
    check_operands(_NAME, a, b, bias)
    dim = row_dimension(_NAME, dim, a, divisible_by=launcher.size)
    (k, n), batches, m = b.shape, math.prod(a.shape[:dim]), math.prod(a.shape[dim:-1]) // launcher.size
    options = (("dim", dim), *gemm_options(a, bias))
    problem = Problem(_NAME, a.dtype, (a.shape, b.shape), options, batches * launcher.size, m, n, k)
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (a, dim),
        lambda w, y: matmul_reduce_scatter(y, b, w, dim=dim, bias=bias, algorithm=algorithm, config=config),
    )
    shape = resized((*a.shape[:-1], n), dim, a.shape[dim] // launcher.size)
    output = Output(launcher, _NAME, out, shape, a, a, b, bias)
    segments, result = a.detach().reshape(problem.segments, m, k), output.target.detach().view(batches, m, n)
    run(launcher, plan, _calls(launcher, plan, segments, b, bias if launcher.rank == 0 else None, result))
    return output.result()


def reference(
    a_shards: Sequence[torch.Tensor],
    b_shards: Sequence[torch.Tensor],
    rank: int,
    dim: int = -2,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """What `rank` gets: each partial product rounded to the output type, then added in fp32."""
    return reduce_scatter.reference(partial_products(a_shards, b_shards, bias), rank, dim)


def _calls(
    launcher: Launcher,
    plan: Plan,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Calls:
    (batches, m, n), ranks, tuning, algorithm = out.shape, launcher.size, plan.tuning, plan.algorithm
    piece = Pipeline.capacity(launcher, out) // max(batches * ranks * n, 1)  # rows of each segment
    cannot_fuse = ranks == 1 or 0 in (*a.shape, n) or (piece == 0 and algorithm == "pipelined")
    if algorithm in ONE_AFTER_THE_OTHER or cannot_fuse:
        product = out if ranks == 1 else rounds.scratch(launcher, out, ranks * out.numel(), plan.collective)
        yield from on_its_own(launcher, plan, a, b, bias, product)
        if ranks > 1:
            yield from reduce_scatter.calls(
                launcher, product, out, m * n, "sum", plan.collective, tuning.comm_sms
            )
    elif algorithm == "pipelined":
        for top, bottom in ranges(m, piece):
            gemm, rows = (
                Gemm(launcher, tuning, a[:, top:bottom], b, bias, ranks),
                out[:, top:bottom].flatten(1),
            )
            product = out.new_empty(batches, ranks, rows.shape[1])
            launch = gemm.launch(product.view(-1), PRODUCER, in_turn=True)
            yield reduce_scatter.pipeline(
                launcher, product, rows, 0, rows.numel(), out, launch, gate=gemm.gate
            )
    else:
        gemm = Gemm(launcher, tuning, a, b, bias, ranks)
        product = rounds.scratch(launcher, out, ranks * out.numel())
        reduce = reduce_scatter.one_shot(launcher, product, out, m * n, "sum", tuning.comm_sms, gemm.gate)
        yield [gemm.launch(product, PRODUCER), reduce]
