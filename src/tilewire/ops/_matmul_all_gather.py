"""GEMM + all-gather of the columns, or all-scatter: the column-parallel layer with a whole output."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from tilewire.kernels.gemm.variants import tilewire_fused_gemm_scatter, tilewire_fused_gemm_specialized
from tilewire.ops import _all_gather as all_gather
from tilewire.ops import _rounds as rounds
from tilewire.ops._algorithms import ONE_AFTER_THE_OTHER
from tilewire.ops._arguments import Output, enter
from tilewire.ops._config import Config
from tilewire.ops._gemm import PRODUCER, Gemm, check_operands, gemm_options, given, on_its_own, product
from tilewire.ops._heuristics import Tuning
from tilewire.ops._pipeline import Pipeline, ranges
from tilewire.ops._plan import Plan, plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import Calls, run
from tilewire.runtime import NOT_SYMMETRIC, Launch, Launcher, World

_NAME = "matmul_all_gather"


def matmul_all_gather(
    a: torch.Tensor,
    b: torch.Tensor,
    world: World,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> torch.Tensor:
    """All ranks' `a @ b`, side by side on every rank: (..., M, K) and (K, N/W) give (..., M, N).

    `bias` is (N,), or this rank's (N/W,) of it. The algorithms are "unfused", "sequential", "epilogue",
    "specialized", "producer_consumer", "overlapped" and "pipelined".
    """
    launcher = enter(_NAME, world, a=a, b=b, **given(bias=bias))
    check_operands(_NAME, a, b, bias, column_shards=launcher.size)
    (k, n), m = b.shape, math.prod(a.shape[:-1])
    problem = Problem(_NAME, a.dtype, (a.shape, b.shape), gemm_options(a, bias), 1, m, n, k)
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (a, a.ndim - 2),
        lambda w, y: matmul_all_gather(y, b, w, bias=bias, algorithm=algorithm, config=config),
    )
    output = Output(launcher, _NAME, out, (*a.shape[:-1], launcher.size * n), a, a, b, bias)
    if bias is not None and len(bias) != n:
        bias = bias[launcher.rank * n : (launcher.rank + 1) * n]
    rows, result = a.detach().reshape(m, k), output.target.detach().view(m, launcher.size, n)
    run(launcher, plan, _calls(launcher, plan, rows, b, bias, result))
    return output.result()


def reference(
    a_copies: Sequence[torch.Tensor], b_shards: Sequence[torch.Tensor], bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What every rank gets, from all ranks' operands and the whole bias."""
    biases = [None] * len(b_shards) if bias is None else bias.tensor_split(len(b_shards))
    return torch.cat([product(*operands) for operands in zip(a_copies, b_shards, biases, strict=True)], -1)


def _calls(
    launcher: Launcher,
    plan: Plan,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Calls:
    (m, ranks, n), tuning, algorithm = out.shape, plan.tuning, plan.algorithm
    row = n * ranks if algorithm == "epilogue" else n
    piece = Pipeline.capacity(launcher, out) // max(row, 1) // 16 * 16  # rows; it keeps each piece aligned
    cannot_fuse = ranks == 1 or 0 in (*a.shape, n) or (piece == 0 and algorithm in ("epilogue", "pipelined"))
    if algorithm in ONE_AFTER_THE_OTHER or cannot_fuse:
        shard = out if ranks == 1 else rounds.scratch(launcher, out, m * n, plan.collective)
        yield from on_its_own(launcher, plan, a, b, bias, shard)
        if ranks > 1:
            yield from all_gather.calls(launcher, shard, out, n, plan.collective, tuning.comm_sms)
    elif algorithm == "epilogue":
        for top, bottom in ranges(m, piece):
            gemm = Gemm(launcher, tuning, a[top:bottom], b, bias)
            yield [gemm.launch_fused(tilewire_fused_gemm_scatter, out[top:bottom])]
    elif algorithm == "pipelined":
        for top, bottom in ranges(m, piece):
            gemm, rows = Gemm(launcher, tuning, a[None, top:bottom], b, bias), out[top:bottom]
            # A descriptor can write our columns where they belong, unless that is across PCIe.
            in_place = rounds.vector(out, n) > 1 and launcher.offset_of(out) == NOT_SYMMETRIC
            shard = rows[:, launcher.rank] if in_place else out.new_empty(bottom - top, n)
            launch = gemm.launch(shard[None], PRODUCER)
            yield all_gather.pipeline(launcher, shard, rows, out, launch, gate=gemm.gate)
    else:
        gemm, shard = Gemm(launcher, tuning, a[None], b, bias), rounds.scratch(launcher, out, m * n)
        if algorithm == "specialized":
            yield [_specialized(launcher, tuning, gemm, shard, out)]
            return
        gather = all_gather.one_shot(launcher, shard, out, n, tuning.comm_sms, gemm.gate)
        if algorithm == "producer_consumer":
            gather = dataclasses.replace(gather, dependent=False, stream=1)
        yield [gemm.launch(shard, PRODUCER), gather]


def _specialized(
    launcher: Launcher, tuning: Tuning, gemm: Gemm, shard: torch.Tensor, out: torch.Tensor
) -> Launch:
    vector = rounds.vector(shard, gemm.n)
    movers, span = rounds.deal(
        launcher, shard.numel(), shard.element_size(), tuning.comm_sms, vector, launcher.size
    )
    tensors, described = gemm.tensors(shard.view(1, gemm.m, gemm.n))
    args = (*tensors, shard, out, launcher.workspace(out.dtype), gemm.m, gemm.n, gemm.k, tuning.group_m)
    args += (gemm.whole_tiles, gemm.programs, span, launcher.offset_of(shard))
    block = rounds.constants(launcher, vector)["BLOCK"]
    constants = {
        **gemm.constants,
        "DESCRIBED": described,
        "RANKS": launcher.size,
        "VECTOR": vector,
        "BLOCK": block,
    }
    return Launch(tilewire_fused_gemm_specialized, gemm.programs + movers, args, constants)
