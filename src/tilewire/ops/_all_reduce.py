"""All-reduce."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewire.kernels.all_reduce import tilewire_all_reduce, tilewire_all_reduce_ring
from tilewire.kernels.low_latency import tilewire_all_reduce_packets
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, enter, require_reduction
from tilewire.ops._config import Config
from tilewire.ops._pipeline import (
    COLLECT,
    RECEIVE,
    SEND,
    Inbox,
    Pipeline,
    count_all_reduce_chunks,
    ranges,
    wave_ranges,
)
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import NO_GATE, Gate, cdiv
from tilewire.ops._work import GREETING_ONLY, Calls, complete
from tilewire.runtime import NOT_SYMMETRIC, PACKETS_PER_PEER, Launch, Launcher, Step, World

_PACKET_WARPS = 4


def all_reduce(
    x: torch.Tensor,
    world: World,
    *,
    op: str = "sum",
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce `x`, of any shape, over all ranks; every rank gets the result, of that shape.

    `op` is "sum", "avg", "min" or "max". `out` may be `x`. The algorithms "low_latency", "one_shot",
    "two_shot" and "pipelined" add in fp32 in rank order and agree bit for bit; "ring" rounds at each hop.
    With `async_op` it returns a `Work`.
    """
    launcher = enter("all_reduce", world, x=x)
    require_reduction("all_reduce", x, op)
    problem = Problem("all_reduce", x.dtype, (x.shape,), (("op", op),))
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: all_reduce(y, w, op=op, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output(launcher, "all_reduce", out, x.shape, x, in_place=x)
    return complete(
        launcher,
        plan,
        calls(launcher, x, output.target, op, plan.algorithm, plan.tuning.comm_sms),
        async_op,
        output,
    )


def reference(xs: Sequence[torch.Tensor], op: str = "sum") -> torch.Tensor:
    """What every rank gets, from all ranks' inputs."""
    combine = {"min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    total, *rest = (x.float() if x.is_floating_point() else x for x in xs)
    for x in rest:
        total = combine(total, x)
    if op == "avg":
        # Given a Python number, torch multiplies by its reciprocal on a GPU.
        ranks = total.new_full((1,) * total.ndim, len(xs))
        total = torch.div(total, ranks, rounding_mode=None if total.is_floating_point() else "trunc")
    return total.to(xs[0].dtype)


def calls(
    launcher: Launcher, x: torch.Tensor, out: torch.Tensor, op: str, algorithm: str, programs: int
) -> Calls:
    """`x` and `out` are dense."""
    if x.numel() == 0:
        return GREETING_ONLY
    if algorithm == "low_latency":
        return [[_packets(launcher, x, out, op, programs)]]
    if algorithm == "ring":
        return [[_ring(launcher, x, out, op, programs)]]
    if algorithm == "pipelined":
        x, flat = x.detach().view(-1), out.detach().view(-1)
        pieces = ranges(x.numel(), Pipeline.capacity(launcher, x) // 16 * 16)
        return (pipeline(launcher, x[a:b], flat[a:b], flat) for a, b in pieces)
    return [[shots(launcher, x, out, op, algorithm, programs)]]


def shots(
    launcher: Launcher,
    x: torch.Tensor,
    out: torch.Tensor,
    op: str,
    algorithm: str,
    programs: int,
    gate: Gate = NO_GATE,
) -> Launch:
    count, one_shot = x.numel(), algorithm == "one_shot"
    vector = rounds.vector(x, count)
    programs, span = rounds.deal(
        launcher, count, x.element_size(), programs, vector * (1 if one_shot else launcher.size), gate=gate
    )
    # In one shot, peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if one_shot and x.data_ptr() == out.data_ptr() else launcher.offset_of(x)
    args = (x, out, launcher.workspace(x.dtype), count, span, x_offset, launcher.offset_of(out), *gate)
    dependent = gate.producers > 0
    constants = {"SHOTS": 1 if one_shot else 2, "OP": op, "RANKS": launcher.size}
    constants |= rounds.constants(launcher, vector, beside_gemm=dependent)
    return Launch(tilewire_all_reduce, programs, args, constants, dependent=dependent)


def _ring(launcher: Launcher, x: torch.Tensor, out: torch.Tensor, op: str, programs: int) -> Launch:
    vector = rounds.vector(x, x.numel())
    programs, span = rounds.deal(launcher, x.numel(), x.element_size(), programs, vector * launcher.size)
    constants = {"OP": op, "RANKS": launcher.size, **rounds.constants(launcher, vector)}
    return Launch(
        tilewire_all_reduce_ring, programs, (x, out, launcher.workspace(x.dtype), x.numel(), span), constants
    )


def _packets(launcher: Launcher, x: torch.Tensor, out: torch.Tensor, op: str, programs: int) -> Launch:
    block = 2048 if launcher.hardware.arch == "cpu" else 64 * _PACKET_WARPS
    constants = {"OP": op, "RANKS": launcher.size, "CAPACITY": PACKETS_PER_PEER, "BLOCK": block}
    constants |= {"num_warps": _PACKET_WARPS, "num_stages": 1}
    programs = min(programs, cdiv(x.nbytes, 4 * block))
    return Launch(tilewire_all_reduce_packets, programs, (x, out, launcher.packets, x.numel()), constants)


def pipeline(
    launcher: Launcher,
    x: torch.Tensor,
    out: torch.Tensor,
    whole_out: torch.Tensor,
    *gemm: Launch,
    gate: Gate = NO_GATE,
) -> list[Step]:
    """By copy engine, on flat tensors. `out` is this call's piece of `whole_out`."""
    line, count, ranks = Pipeline(launcher, x, *gemm, gate=gate), x.numel(), launcher.size
    reduce = _swap_chunk if ranks == 2 else _scatter_and_gather_chunk
    chunks = count_all_reduce_chunks(launcher, x.nbytes)
    for start, stop in wave_ranges(count, chunks, 16 // x.element_size() * ranks, gate):
        line.after_tiles(SEND, stop, count)
        reduce(launcher, line, x[start:stop], out[start:stop], rounds.vector(x, count))
    return line.finish(whole_out)


def _swap_chunk(launcher: Launcher, line: Pipeline, x: torch.Tensor, out: torch.Tensor, vector: int) -> None:
    """Between two ranks, one shot sends no more than two would, and takes half the steps."""
    (peer,), inbox = line.others, Inbox(launcher, line, len(x), vector)
    line.receive(RECEIVE, line.send(SEND, [(inbox.at(peer), x)]), inbox.fetching(peer, 0, len(x)))
    line.after(COLLECT, SEND, RECEIVE)
    inbox.add(COLLECT, x, out)


def _scatter_and_gather_chunk(
    launcher: Launcher, line: Pipeline, x: torch.Tensor, out: torch.Tensor, vector: int
) -> None:
    me, full = launcher.rank, 16 // x.element_size()
    length = cdiv(len(x), full * launcher.size) * full
    shares, sums = ([t[r * length : (r + 1) * length] for r in range(launcher.size)] for t in (x, out))
    inbox, outbox, mine = Inbox(launcher, line, length, vector), line.room(length), len(sums[me])
    sent = line.send(SEND, [(inbox.at(peer)[: len(shares[peer])], shares[peer]) for peer in line.others])
    line.receive(RECEIVE, sent, [copy for peer in line.others for copy in inbox.fetching(peer, 0, mine)])
    line.after(RECEIVE, SEND)  # which has waited for our own share
    inbox.add(RECEIVE, shares[me], sums[me])
    offered = line.send(RECEIVE, [(outbox[:mine], sums[me])])
    results = [(sums[peer], launcher.on_peer(outbox[: len(sums[peer])], peer)) for peer in line.others]
    line.receive(COLLECT, offered, results)
