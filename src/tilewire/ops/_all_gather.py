"""All-gather."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, dimension, enter, resized
from tilewire.ops._config import Config
from tilewire.ops._kernels.move import tilewire_all_gather
from tilewire.ops._pipeline import RECEIVE, SEND, Pipeline, chunk_length, ranges
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import NO_GATE, Gate
from tilewire.ops._work import GREETING_ONLY, Calls, complete, words
from tilewire.runtime import World
from tilewire.runtime._engine import Engine
from tilewire.runtime._steps import Launch, Step


def all_gather(
    x: torch.Tensor,
    world: World,
    *,
    dim: int = 0,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Join all ranks' `x` along `dim`, in rank order: the result is W times as long there.

    Any type; a scalar counts as shape (1,). `x` may be this rank's slice of `out`. The algorithms are
    "one_shot" and "pipelined". With `async_op` it returns a `Work`.
    """
    engine = enter("all_gather", world, x=x)
    x = x if x.ndim else x[None]
    dim = dimension("all_gather", dim, x)
    problem = Problem("all_gather", x.dtype, (x.shape,), (("dim", dim),))
    plan = plan_call(
        engine,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: all_gather(y, w, dim=dim, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output("all_gather", out, resized(x.shape, dim, x.shape[dim] * engine.size), x, x)
    work = calls(engine, x, output.target, math.prod(x.shape[dim:]), plan.algorithm, plan.tuning.comm_sms)
    return complete(engine, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """What every rank gets, from all ranks' inputs."""
    return torch.cat([torch.atleast_1d(x) for x in xs], dim)


def calls(
    engine: Engine, x: torch.Tensor, out: torch.Tensor, run: int, algorithm: str, programs: int
) -> Calls:
    """`x` is [rows, run] and `out` is [rows, ranks, run]; both are dense."""
    if x.numel() == 0:
        return GREETING_ONLY
    if algorithm == "one_shot":
        return [[one_shot(engine, x, out, run, programs)]]
    rows = x.numel() // run
    x, whole = words(x, run).view(rows, -1), words(out, run).view(rows, engine.size, -1)
    capacity, run = Pipeline.capacity(engine, x), x.shape[1]
    return (
        pipeline(engine, x[top:bottom, left:right], whole[top:bottom, :, left:right], whole)
        for top, bottom in ranges(rows, max(1, capacity // run))
        for left, right in ranges(run, capacity)
    )


def one_shot(
    engine: Engine, x: torch.Tensor, out: torch.Tensor, run: int, programs: int, gate: Gate = NO_GATE
) -> Launch:
    beside_gemm = gate.producers > 0
    if not beside_gemm:  # a gate counts in the GEMM's elements
        rows, x, out = x.numel() // run, words(x, run), words(out, run)
        run = x.numel() // rows
    vector = rounds.vector(x, run)
    programs, span = rounds.deal(engine, x.numel(), x.element_size(), programs, vector, engine.size)
    args = (x, out, engine.workspace(x.dtype), x.numel(), run, span, engine.offset_of(x), *gate)
    constants = {"RANKS": engine.size, **rounds.constants(engine, vector, beside_gemm=beside_gemm)}
    return Launch(tilewire_all_gather, programs, args, constants, follower=beside_gemm)


def pipeline(
    engine: Engine,
    x: torch.Tensor,
    out: torch.Tensor,
    whole_out: torch.Tensor,
    *gemm: Launch,
    gate: Gate = NO_GATE,
) -> list[Step]:
    """By copy engine: `x` [rows, run] into `out` [rows, ranks, run], which is a piece of `whole_out`."""
    line, (rows, run) = Pipeline(engine, x, *gemm, gate=gate), x.shape
    if rows == 1:
        chunks = [
            (slice(1), slice(*cut)) for cut in ranges(run, chunk_length(engine, run, x.element_size(), 16))
        ]
    else:
        chunks = [(slice(*cut), slice(run)) for cut in ranges(rows, chunk_length(engine, rows, x[0].nbytes))]
    for down, across in chunks:
        chunk = x[down, across]
        outbox = line.room(*chunk.shape)
        line.after_tiles((down.stop - 1) * run + across.stop, rows * run)
        step = line.offer(SEND, outbox, chunk)
        line.fetch(SEND, None, [(out[down, engine.rank, across], chunk, engine.rank)])
        line.fetch(RECEIVE, step, [(out[down, peer, across], outbox, peer) for peer in line.others])
    return line.finish(whole_out)
