"""GEMM + all-reduce: the row-parallel layer."""

import math
from collections.abc import Sequence

import torch

from tilewire.kernels.gemm.variants import tilewire_fused_gemm_atomic
from tilewire.ops import _all_reduce as all_reduce
from tilewire.ops import _rounds as rounds
from tilewire.ops._algorithms import ONE_AFTER_THE_OTHER
from tilewire.ops._arguments import Output, enter
from tilewire.ops._config import Config
from tilewire.ops._gemm import PRODUCER, Gemm, check_operands, gemm_options, given, on_its_own, product
from tilewire.ops._pipeline import Pipeline, ranges
from tilewire.ops._plan import Plan, plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import Calls, run
from tilewire.runtime import NOT_SYMMETRIC, Launcher, World

_NAME = "matmul_all_reduce"


def matmul_all_reduce(
    a: torch.Tensor,
    b: torch.Tensor,
    world: World,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> torch.Tensor:
    """The sum over ranks of `a @ b`, on every rank: (..., M, K/W) and (K/W, N) give (..., M, N).

    `bias` (N,) is added once: rank 0's. The algorithms are "unfused", "sequential", "one_shot", "two_shot",
    "pipelined" and "atomic", whose rounding depends on timing.
    """
    launcher = enter(_NAME, world, a=a, b=b, **given(bias=bias))
    check_operands(_NAME, a, b, bias)
    (k, n), m = b.shape, math.prod(a.shape[:-1])
    problem = Problem(_NAME, a.dtype, (a.shape, b.shape), gemm_options(a, bias), 1, m, n, k)
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (a, a.ndim - 2),
        lambda w, y: matmul_all_reduce(y, b, w, bias=bias, algorithm=algorithm, config=config),
    )
    output = Output(launcher, _NAME, out, (*a.shape[:-1], n), a, a, b, bias)
    rows, result = a.detach().reshape(m, k), output.target.detach().view(m, n)
    run(launcher, plan, _calls(launcher, plan, rows, b, bias if launcher.rank == 0 else None, result))
    return output.result()


def reference(
    a_shards: Sequence[torch.Tensor], b_shards: Sequence[torch.Tensor], bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What every rank gets: each partial product rounded to the output type, then added in fp32."""
    return all_reduce.reference(partial_products(a_shards, b_shards, bias))


def partial_products(
    a_shards: Sequence[torch.Tensor], b_shards: Sequence[torch.Tensor], bias: torch.Tensor | None
) -> list[torch.Tensor]:
    shards = enumerate(zip(a_shards, b_shards, strict=True))
    return [product(a, b, bias if rank == 0 else None) for rank, (a, b) in shards]


def _sums_in_place(launcher: Launcher, algorithm: str, out: torch.Tensor) -> bool:
    """A sum that replaces its parts in the L2 cache spares them the way to memory.

    Only a follower can wait for the GEMM after a fault, and so poison `out` after the GEMM's last write.
    """
    on_heap = launcher.link == "device" and launcher.offset_of(out) != NOT_SYMMETRIC
    return algorithm == "two_shot" and on_heap and launcher.hardware.supports_pdl


def _calls(
    launcher: Launcher,
    plan: Plan,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Calls:
    (m, n), tuning, algorithm = out.shape, plan.tuning, plan.algorithm
    piece = Pipeline.capacity(launcher, out) // max(n, 1) // 16 * 16  # rows; it keeps each piece aligned
    cannot_fuse = (
        launcher.size == 1 or 0 in (*a.shape, n) or (piece == 0 and algorithm in ("atomic", "pipelined"))
    )
    if algorithm in ONE_AFTER_THE_OTHER or cannot_fuse:
        # Packets have no closing barrier, so they cannot use the workspace; and a new tensor takes time.
        in_place = launcher.size == 1 or (
            plan.collective == "low_latency" and not launcher.in_host_memory(out)
        )
        partial = out if in_place else rounds.scratch(launcher, out, m * n, plan.collective)
        yield from on_its_own(launcher, plan, a, b, bias, partial)
        if launcher.size > 1:
            yield from all_reduce.calls(launcher, partial, out, "sum", plan.collective, tuning.comm_sms)
    elif algorithm == "atomic":
        for top, bottom in ranges(m, piece):
            gemm = Gemm(launcher, tuning, a[top:bottom], b, bias)
            yield [gemm.launch_fused(tilewire_fused_gemm_atomic, out[top:bottom])]
    elif algorithm == "pipelined":
        for top, bottom in ranges(m, piece):
            gemm, rows = Gemm(launcher, tuning, a[None, top:bottom], b, bias), out[top:bottom].view(-1)
            partial = torch.empty_like(rows)
            launch = gemm.launch(partial, PRODUCER)
            yield all_reduce.pipeline(launcher, partial, rows, out, launch, gate=gemm.gate)
    else:
        gemm, in_place = Gemm(launcher, tuning, a[None], b, bias), _sums_in_place(launcher, algorithm, out)
        partial = out.view(-1) if in_place else rounds.scratch(launcher, out, m * n)
        reduce = all_reduce.shots(launcher, partial, out, "sum", algorithm, tuning.comm_sms, gemm.gate)
        yield [gemm.launch(partial, PRODUCER), reduce]
