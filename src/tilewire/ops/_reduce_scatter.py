"""Reduce-scatter."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewire.ops import _all_reduce as all_reduce
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, dimension, enter, require_reduction, resized
from tilewire.ops._config import Config
from tilewire.ops._kernels.reduce_scatter import tilewire_reduce_scatter
from tilewire.ops._pipeline import Pipeline, chunk_length, ranges, within_segments
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import NO_GATE, Gate
from tilewire.ops._work import GREETING_ONLY, Calls, complete
from tilewire.runtime import World
from tilewire.runtime._engine import Engine
from tilewire.runtime._steps import Launch, Step


def reduce_scatter(
    x: torch.Tensor,
    world: World,
    *,
    dim: int = 0,
    op: str = "sum",
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce `x` over all ranks; rank r gets the r-th of W equal slices along `dim`.

    `op` is "sum", "avg", "min" or "max". The algorithms "one_shot" and "pipelined" add in fp32 in rank order.
    With `async_op` it returns a `Work`.
    """
    engine = enter("reduce_scatter", world, x=x)
    require_reduction("reduce_scatter", x, op)
    dim = dimension("reduce_scatter", dim, x, divisible_by=engine.size)
    problem = Problem("reduce_scatter", x.dtype, (x.shape,), (("dim", dim), ("op", op)))
    plan = plan_call(
        engine,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: reduce_scatter(y, w, dim=dim, op=op, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output("reduce_scatter", out, resized(x.shape, dim, x.shape[dim] // engine.size), x, x)
    run = math.prod(output.target.shape[dim:])
    work = calls(engine, x, output.target, run, op, plan.algorithm, plan.tuning.comm_sms)
    return complete(engine, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], rank: int, dim: int = 0, op: str = "sum") -> torch.Tensor:
    """What `rank` gets, from all ranks' inputs."""
    return all_reduce.reference([x.tensor_split(len(xs), dim)[rank] for x in xs], op)


def calls(
    engine: Engine, x: torch.Tensor, out: torch.Tensor, run: int, op: str, algorithm: str, programs: int
) -> Calls:
    """`x` is [rows, ranks, run] and `out` is [rows, run]; both are dense."""
    if x.numel() == 0:
        return GREETING_ONLY
    if algorithm == "one_shot":
        return [[one_shot(engine, x, out, run, op, programs)]]
    x, rows = x.detach().view(-1, engine.size, run), out.detach().view(-1, run)
    pieces = ranges(out.numel(), Pipeline.capacity(engine, x) // engine.size // 16 * 16)
    return (pipeline(engine, x, rows, start, stop, out, programs) for start, stop in pieces)


def one_shot(
    engine: Engine, x: torch.Tensor, out: torch.Tensor, run: int, op: str, programs: int, gate: Gate = NO_GATE
) -> Launch:
    vector, follower = rounds.vector(x, run), gate.producers > 0
    programs, span = rounds.deal(engine, out.numel(), x.element_size(), programs, vector, engine.size)
    args = (x, out, engine.workspace(x.dtype), out.numel(), run, span, engine.offset_of(x), *gate)
    constants = {"OP": op, "RANKS": engine.size, **rounds.constants(engine, vector, beside_gemm=follower)}
    return Launch(tilewire_reduce_scatter, programs, args, constants, follower=follower)


def pipeline(
    engine: Engine,
    x: torch.Tensor,
    out: torch.Tensor,
    first: int,
    last: int,
    whole_out: torch.Tensor,
    programs: int,
    *gemm: Launch,
    gate: Gate = NO_GATE,
) -> list[Step]:
    """By copy engine: elements `first` to `last` of `out` [rows, run], from `x` [rows, ranks, run]."""
    line, run = Pipeline(engine, x, *gemm, gate=gate), out.shape[1]
    vector = rounds.vector(x, run)
    length = chunk_length(engine, last - first, x.element_size() * engine.size, vector)
    for start, stop in ranges(last - first, length):
        line.after_tiles(first + stop, run, engine.size)
        for row, low, high in within_segments(first + start, first + stop, run):
            line.reduce(x[row, :, low:high].unbind(), out[row, low:high], high - low, vector, programs)
    return line.finish(whole_out)
