"""All-reduce."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.all_reduce import tilewire_all_reduce, tilewire_all_reduce_ring
from tilewire.kernels.gemm.schedule import TileSchedule
from tilewire.kernels.low_latency import tilewire_all_reduce_low_latency
from tilewire.ops.collectives import all_gather, compression, reduce_scatter, reduction
from tilewire.ops.config import Config
from tilewire.ops.core import Plan, Shaped, dispatch, register, same_as
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Traffic, cdiv, to_everyone, twice_scattered
from tilewire.ops.transport import chunks
from tilewire.ops.transport.copy_engine import COLLECT, RECEIVE, SEND, Inbox, Pipeline, capacity, count_chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.ops.transport.ranges import ranges, wave_ranges
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, PACKETS_PER_PEER, Launch, World

LARGEST_LOW_LATENCY_MESSAGE = 4 * PACKETS_PER_PEER
_LOW_LATENCY_WARPS = 4


def all_reduce(
    x: Tensor,
    world: World,
    *,
    op: str = "sum",
    compress: torch.dtype | None = None,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce `x`, of any shape, over all ranks; every rank gets the result, of that shape.

    `op` is "sum", "avg", "min" or "max". `out` may be `x`. The algorithms "low_latency", "one_shot",
    "two_shot" and "pipelined" add in fp32 in rank order and agree bit for bit; "ring" rounds at each hop.
    `compress` is an fp8 type in which to send a sum or an average, by "two_shot": that is lossy, but all
    ranks still get the same bits. With `async_op` it returns a `Work`.
    """
    form, options = (OP, (op,)) if compress is None else (COMPRESSED, (op, compress))
    return dispatch(form, world, (x,), options, None if out is None else (out,), algorithm, config, async_op)


def infer(ranks: int, x: Shaped, op: str) -> Problem:
    reduction.require_reduction("all_reduce", x, op)
    return Problem(OP, x.dtype, (x.shape,), (("op", op),), (same_as(x),))


def reference(x: Sequence[Tensor], op: str = "sum") -> Tensor:
    return reduction.reduce(x, op)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (reduction.gradient(grad, ctx.options[0], ctx.world, *ctx.saved_tensors),)


def kernel_launch(
    plan: Plan, x: Tensor, out: Tensor, op: str, shots: int, producer: TileSchedule | None = None
) -> Launch:
    """`x` and `out` are dense."""
    vector, after_gemm = chunks.vector(x, x.numel()), producer is not None
    multiple = vector if shots == 1 else vector * plan.size
    programs, message = chunks.partition(
        plan, x, x.numel(), plan.config.comm_sms, multiple, after_gemm=after_gemm
    )
    # In one shot, peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if shots == 1 and plan.same_start(x, out) else plan.offset_of(x)
    args = (x, out, plan.workspace(x.dtype), message, producer, x_offset, plan.offset_of(out))
    constants = {"SHOTS": shots, "OP": reduction.kernel_op(op, x), "RANKS": plan.size}
    constants |= chunks.constants(plan, vector, beside_gemm=after_gemm)
    return Launch(tilewire_all_reduce, programs, args, constants, dependent=after_gemm)


def _in_shots(shots: int, plan: Plan, x: Tensor, out: Tensor, op: str) -> None:
    plan.call(kernel_launch(plan, plan.dense(x), out, op, shots))


def _ring(plan: Plan, x: Tensor, out: Tensor, op: str) -> None:
    if op == "avg" and x.dtype not in (
        torch.float32,
        torch.bfloat16,
    ):  # the sums that it passes on could overflow
        return _in_shots(2, plan, x, out, op)
    x, vector = plan.dense(x), chunks.vector(x, x.numel())
    programs, message = chunks.partition(plan, x, x.numel(), plan.config.comm_sms, vector * plan.size)
    constants = {"OP": op, "RANKS": plan.size, **chunks.constants(plan, vector)}
    return plan.call(
        Launch(tilewire_all_reduce_ring, programs, (x, out, plan.workspace(x.dtype), message), constants)
    )


def low_latency_constants(machine: Machine, warps: int) -> dict[str, Any]:
    block = 2048 if machine.hardware.arch == "cpu" else 64 * warps
    return {"RANKS": machine.size, "CAPACITY": PACKETS_PER_PEER, "BLOCK": block, "num_warps": warps}


def _low_latency(plan: Plan, x: Tensor, out: Tensor, op: str) -> None:
    constants = {
        "OP": reduction.kernel_op(op, x),
        **low_latency_constants(plan, _LOW_LATENCY_WARPS),
        "num_stages": 1,
    }
    programs = min(plan.config.comm_sms, cdiv(x.nbytes, 4 * constants["BLOCK"]))
    args = (plan.dense(x), out, plan.packet_buffers(), x.numel())
    plan.call(Launch(tilewire_all_reduce_low_latency, programs, args, constants))


def needs_small_message(problem: Problem, machine: Machine) -> str | None:
    nbytes = problem.communication.input_bytes
    if problem.dtype.itemsize > 4:
        return f"takes types of up to 4 bytes, and this is {problem.dtype}"
    if nbytes > LARGEST_LOW_LATENCY_MESSAGE:
        return f"takes up to {LARGEST_LOW_LATENCY_MESSAGE:,} bytes, and this is {nbytes:,}"
    return None


def _pipelined(plan: Plan, x: Tensor, out: Tensor, op: str) -> None:
    x, out = plan.dense(x).view(-1), out.view(-1)
    for start, stop in ranges(x.numel(), capacity(plan, x) // 16 * 16):
        line = Pipeline(plan, x.dtype)
        by_copy_engine(line, x[start:stop], out[start:stop])
        line.finish(out)


def _copies_in_chunk(ranks: int) -> int:
    """Two ranks swap whole chunks, and more send a share of each to every rank, and then its sum."""
    return 1 if ranks <= 2 else 2 * (ranks - 1)


def by_copy_engine(line: Pipeline, x: Tensor, out: Tensor) -> None:
    """On vectors."""
    count, ranks = len(x), line.plan.size
    reduce = _swap_chunk if ranks == 2 else _scatter_and_gather_chunk
    pieces = count_chunks(line.plan, x.nbytes, _copies_in_chunk(ranks))
    for start, stop in wave_ranges(count, pieces, 16 // x.element_size() * ranks, line.producer):
        line.after_tiles(SEND, stop, count)
        reduce(line, x[start:stop], out[start:stop], chunks.vector(x, count))


def _swap_chunk(line: Pipeline, x: Tensor, out: Tensor, vector: int) -> None:
    """Between two ranks, one shot sends no more than two would, and takes half the steps."""
    (peer,), inbox = line.others, Inbox(line, len(x), vector)
    line.receive(RECEIVE, line.send(SEND, [(inbox.at(peer), x)]), inbox.fetching(peer, 0, len(x)))
    line.after(COLLECT, SEND, RECEIVE)
    inbox.add(COLLECT, x, out)


def _scatter_and_gather_chunk(line: Pipeline, x: Tensor, out: Tensor, vector: int) -> None:
    plan, me, full = line.plan, line.plan.rank, 16 // x.element_size()
    length = cdiv(len(x), full * plan.size) * full
    shares, sums = ([t[r * length : (r + 1) * length] for r in range(plan.size)] for t in (x, out))
    inbox, outbox, mine = Inbox(line, length, vector), line.room(length), len(sums[me])
    sent = line.send(SEND, [(inbox.at(peer)[: len(shares[peer])], shares[peer]) for peer in line.others])
    line.receive(RECEIVE, sent, [copy for peer in line.others for copy in inbox.fetching(peer, 0, mine)])
    line.after(RECEIVE, SEND)  # which has waited for our own share
    inbox.add(RECEIVE, shares[me], sums[me])
    offered = line.send(RECEIVE, [(outbox[:mine], sums[me])])
    results = [(sums[peer], plan.on_peer(outbox[: len(sums[peer])], peer)) for peer in line.others]
    line.receive(COLLECT, offered, results)


def _stages(
    levels: Hierarchy, x: Tensor, out: Tensor, node_op: str, combine: Callable[[Tensor], Tensor]
) -> Stages:
    share = reduce_scatter.in_node(levels, levels.padded(x), node_op)
    if levels.nodes == 2:  # then one transfer sends no more than two would
        share = combine((yield from levels.gather_from_nodes(share)))
    else:
        share = yield from levels.gather_from_nodes(combine((yield from levels.swap_with_nodes(share))))
    all_gather.in_node(levels, share, out)


def across_nodes(levels: Hierarchy, x: Tensor, out: Tensor, op: str = "sum") -> Stages:
    """`out` is contiguous, and may be `x`."""
    return reduction.in_two_levels(levels, _stages, x, out, op)


def _in_two_steps(**how: Any) -> Traffic:
    """It takes 2 passes over memory with a symmetric output and 3 without. No choice may depend on which."""
    return Traffic(twice_scattered, memory=lambda ranks: 2.5, staging=lambda ranks: 2 - 2 / ranks, **how)


# Packets cross PCIe one by one, and one shot does not keep both directions busy.
LOW_LATENCY = Traffic(
    lambda ranks: 2 * to_everyone(ranks),
    lambda ranks: 4 * ranks - 2,
    lambda ranks: 0,
    barriers=1,
    pcie_efficiency=0.5,
    leaves_at_once=True,
)
ONE_SHOT = Traffic(to_everyone, lambda ranks: ranks + 1, lambda ranks: 2, barriers=2, pcie_efficiency=0.7)
TWO_SHOT, PIPELINED = _in_two_steps(barriers=3), _in_two_steps(barriers=4, copies=_copies_in_chunk)

OP = register(
    Op(
        "all_reduce(Tensor x, str op) -> Tensor",
        function=all_reduce,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda result, x, op: reduction.save_if_chosen(op, x, result),
        algorithms={
            "low_latency": Algorithm(_low_latency, LOW_LATENCY, cost_model.collective, needs_small_message),
            "one_shot": Algorithm(partial(_in_shots, 1), ONE_SHOT, cost_model.collective),
            "two_shot": Algorithm(partial(_in_shots, 2), TWO_SHOT, cost_model.collective),
            "ring": Algorithm(_ring, TWO_SHOT, cost_model.collective, automatic=False),
            "pipelined": Algorithm(_pipelined, PIPELINED, cost_model.collective, reduction.needs_sum),
        },
        multinode=lambda levels, x, out, op: [across_nodes(levels, x, out, op)],
        in_place=(0,),
        samples=lambda ranks: [{"x": (5, 24)}, {"x": (3, 2, 7), "op": "max"}],
    )
)
COMPRESSED = compression.compressed_form(OP, "two_shot")
