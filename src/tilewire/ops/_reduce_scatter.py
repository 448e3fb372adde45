"""Reduce-scatter."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewire.kernels.reduce_scatter import tilewire_reduce_scatter
from tilewire.ops import _all_reduce as all_reduce
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, dimension, enter, require_reduction, resized
from tilewire.ops._config import Config
from tilewire.ops._pipeline import (
    COLLECT,
    RECEIVE,
    SEND,
    Inbox,
    Pipeline,
    count_chunks,
    even_ranges,
    ranges,
    within_segments,
)
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import NO_GATE, Gate
from tilewire.ops._work import GREETING_ONLY, Calls, complete
from tilewire.runtime import Launch, Launcher, Step, World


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
    launcher = enter("reduce_scatter", world, x=x)
    require_reduction("reduce_scatter", x, op)
    dim = dimension("reduce_scatter", dim, x, divisible_by=launcher.size)
    problem = Problem("reduce_scatter", x.dtype, (x.shape,), (("dim", dim), ("op", op)))
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: reduce_scatter(y, w, dim=dim, op=op, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output(
        launcher, "reduce_scatter", out, resized(x.shape, dim, x.shape[dim] // launcher.size), x, x
    )
    run = math.prod(output.target.shape[dim:])
    work = calls(launcher, x, output.target, run, op, plan.algorithm, plan.tuning.comm_sms)
    return complete(launcher, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], rank: int, dim: int = 0, op: str = "sum") -> torch.Tensor:
    """What `rank` gets, from all ranks' inputs."""
    return all_reduce.reference([x.tensor_split(len(xs), dim)[rank] for x in xs], op)


def calls(
    launcher: Launcher, x: torch.Tensor, out: torch.Tensor, run: int, op: str, algorithm: str, programs: int
) -> Calls:
    """`x` is [rows, ranks, run] and `out` is [rows, run]; both are dense."""
    if x.numel() == 0:
        return GREETING_ONLY
    if algorithm == "one_shot":
        return [[one_shot(launcher, x, out, run, op, programs)]]
    x, rows = x.detach().view(-1, launcher.size, run), out.detach().view(-1, run)
    pieces = ranges(out.numel(), Pipeline.capacity(launcher, x) // launcher.size // 16 * 16)
    return (pipeline(launcher, x, rows, start, stop, out) for start, stop in pieces)


def one_shot(
    launcher: Launcher,
    x: torch.Tensor,
    out: torch.Tensor,
    run: int,
    op: str,
    programs: int,
    gate: Gate = NO_GATE,
) -> Launch:
    vector, dependent = rounds.vector(x, run), gate.producers > 0
    programs, span = rounds.deal(
        launcher, out.numel(), x.element_size(), programs, vector, launcher.size, gate
    )
    args = (x, out, launcher.workspace(x.dtype), out.numel(), run, span, launcher.offset_of(x), *gate)
    constants = {
        "OP": op,
        "RANKS": launcher.size,
        **rounds.constants(launcher, vector, beside_gemm=dependent),
    }
    return Launch(tilewire_reduce_scatter, programs, args, constants, dependent=dependent)


def pipeline(
    launcher: Launcher,
    x: torch.Tensor,
    out: torch.Tensor,
    first: int,
    last: int,
    whole_out: torch.Tensor,
    *gemm: Launch,
    gate: Gate = NO_GATE,
) -> list[Step]:
    """By copy engine: elements `first` to `last` of `out` [rows, run], from `x` [rows, ranks, run].

    Shards leave one after another, in the order that the GEMM makes them. Our own is its last.
    """
    line, count, run = Pipeline(launcher, x, *gemm, gate=gate), last - first, out.shape[1]
    me, ranks, vector = launcher.rank, launcher.size, rounds.vector(x, run)
    inbox = Inbox(launcher, line, count, vector)
    chunks = even_ranges(
        count, count_chunks(launcher, (ranks - 1) * count * x.element_size(), max(1, ranks - 1)), vector
    )

    def parts(start: int, stop: int) -> list[tuple[int, slice, int]]:
        """Each as a row, its columns, and where it starts in the inbox."""
        cut = within_segments(first + start, first + stop, run)
        return [(row, slice(low, high), row * run + low - first) for row, low, high in cut]

    def swap(turn: int, start: int, stop: int) -> None:
        owner, sender = line.others[turn], line.others[-1 - turn]
        shares = [(x[row, owner, columns], at) for row, columns, at in parts(start, stop)]
        line.after_tiles(SEND, turn * count + stop, run)
        sent = line.send(SEND, [(inbox.at(owner)[at : at + len(share)], share) for share, at in shares])
        line.receive(RECEIVE, sent, inbox.fetching(sender, start, stop))

    for turn in range(ranks - 2):
        for start, stop in chunks:
            swap(turn, start, stop)
    for start, stop in chunks:
        if ranks > 1:
            swap(ranks - 2, start, stop)
        line.after(COLLECT, RECEIVE)
        line.after_tiles(COLLECT, (ranks - 1) * count + stop, run)
        for row, columns, at in parts(start, stop):
            inbox.add(COLLECT, x[row, me, columns], out[row, columns], at)
    return line.finish(whole_out)
