"""All-gather."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewire.kernels.all_gather import tilewire_all_gather
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, dimension, enter, resized
from tilewire.ops._config import Config
from tilewire.ops._pipeline import (
    COLLECT,
    RECEIVE,
    SEND,
    Pipeline,
    count_chunks,
    even_ranges,
    ranges,
    wave_ranges,
)
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import NO_GATE, Gate
from tilewire.ops._work import GREETING_ONLY, Calls, complete, words
from tilewire.runtime import Launch, Launcher, Step, World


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
    launcher = enter("all_gather", world, x=x)
    x = x if x.ndim else x[None]
    dim = dimension("all_gather", dim, x)
    problem = Problem("all_gather", x.dtype, (x.shape,), (("dim", dim),))
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: all_gather(y, w, dim=dim, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output(launcher, "all_gather", out, resized(x.shape, dim, x.shape[dim] * launcher.size), x, x)
    work = calls(launcher, x, output.target, math.prod(x.shape[dim:]), plan.algorithm, plan.tuning.comm_sms)
    return complete(launcher, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """What every rank gets, from all ranks' inputs."""
    return torch.cat([torch.atleast_1d(x) for x in xs], dim)


def calls(
    launcher: Launcher, x: torch.Tensor, out: torch.Tensor, run: int, algorithm: str, programs: int
) -> Calls:
    """`x` is [rows, run] and `out` is [rows, ranks, run]; both are dense."""
    if x.numel() == 0:
        return GREETING_ONLY
    if algorithm == "one_shot":
        return [[one_shot(launcher, x, out, run, programs)]]
    rows = x.numel() // run
    x, whole = words(x, run).view(rows, -1), words(out, run).view(rows, launcher.size, -1)
    capacity, run = Pipeline.capacity(launcher, x), x.shape[1]
    return (
        pipeline(launcher, x[top:bottom, left:right], whole[top:bottom, :, left:right], whole)
        for top, bottom in ranges(rows, max(1, capacity // run))
        for left, right in ranges(run, capacity)
    )


def one_shot(
    launcher: Launcher, x: torch.Tensor, out: torch.Tensor, run: int, programs: int, gate: Gate = NO_GATE
) -> Launch:
    beside_gemm = gate.producers > 0
    if not beside_gemm:  # a gate counts in the GEMM's elements
        rows, x, out = x.numel() // run, words(x, run), words(out, run)
        run = x.numel() // rows
    vector = rounds.vector(x, run)
    programs, span = rounds.deal(launcher, x.numel(), x.element_size(), programs, vector, launcher.size, gate)
    args = (x, out, launcher.workspace(x.dtype), x.numel(), run, span, launcher.offset_of(x), *gate)
    constants = {"RANKS": launcher.size, **rounds.constants(launcher, vector, beside_gemm=beside_gemm)}
    return Launch(tilewire_all_gather, programs, args, constants, dependent=beside_gemm)


def pipeline(
    launcher: Launcher,
    x: torch.Tensor,
    out: torch.Tensor,
    whole_out: torch.Tensor,
    *gemm: Launch,
    gate: Gate = NO_GATE,
) -> list[Step]:
    """By copy engine: `x` [rows, run] into `out` [rows, ranks, run], which is a piece of `whole_out`."""
    line, (rows, run) = Pipeline(launcher, x, *gemm, gate=gate), x.shape
    count = count_chunks(launcher, x.numel() * x.element_size() * launcher.size, launcher.size)
    if rows == 1:
        chunks = [(slice(1), slice(*cut)) for cut in even_ranges(run, count, 16)]
    else:
        cuts = wave_ranges(rows * run, count, run, gate)
        chunks = [(slice(start // run, stop // run), slice(run)) for start, stop in cuts]
    in_place = x.data_ptr() == out[:, launcher.rank].data_ptr()
    for down, across in chunks:
        chunk, places = x[down, across], out[down, :, across].unbind(1)
        outbox = line.room(*chunk.shape)
        line.after_tiles(SEND, (down.stop - 1) * run + across.stop, rows * run)
        if not in_place:
            line.after(COLLECT, SEND)
            line.copy(COLLECT, [(places[launcher.rank], chunk)])
        sent = line.send(SEND, [(outbox, chunk)])
        line.receive(RECEIVE, sent, [(places[peer], launcher.on_peer(outbox, peer)) for peer in line.others])
    return line.finish(whole_out)
