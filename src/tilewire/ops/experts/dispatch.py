"""Sending tokens to their experts' ranks. Its gradient is a combine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, SLOTS, Message, padded
from tilewire.kernels.moe import dispatch as kernels
from tilewire.kernels.moe.strips import Strips
from tilewire.ops.core import AUTO, Plan, Shaped, operators, register
from tilewire.ops.experts import exchange
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Spec, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.tuning import cost_model
from tilewire.runtime import PACKETS_PER_PEER, Launch

# What to zero, as bits: the padding between experts, and the rows after the last expert's.
ZERO_PADDING, ZERO_UNUSED = 1, 2

_TOKENS_IN_ORDER = 2048  # that one program can sort


def infer(
    ranks: int,
    x: Shaped,
    owners: Shaped,
    places: Shaped,
    offsets: Shaped,
    counts: Shaped,
    rows: int,
    zeros: int,
) -> Problem:
    if x.ndim != 2 or x.shape[0] != owners.shape[0]:
        raise ValueError(
            f"dispatch: x must be (T, H) and ids (T, k); got {tuple(x.shape)} and {tuple(owners.shape)}"
        )
    return exchange.problem(OP, ranks, places, Spec((rows, x.shape[1]), x.dtype), zeros=zeros)


def reference(x: Sequence[Tensor], places: Tensor, rows: int) -> Tensor:
    result = x[0].new_zeros(rows, x[0].shape[1])
    for tokens, theirs in zip(x, places, strict=True):
        result[theirs[theirs >= 0]] = tokens[(theirs >= 0).nonzero()[:, 0]]
    return result


def gradient(grad: Tensor, route: Sequence[Tensor], world: str) -> Tensor:
    summed: Tensor = operators.moe_combine(grad, None, *route, world, *AUTO)
    return summed


def _arguments(
    plan: Plan, x: Tensor, route: Sequence[Tensor], out: Tensor, zeros: int, *, in_packets: bool = False
) -> tuple[tuple[Any, ...], Strips]:
    """What every kernel takes first, and strips that are whole tokens."""
    (_, places, offsets, _), hidden = route, x.shape[1]
    words = [
        t.view(-1).view(torch.int32) if in_packets else chunks.as_words(t, hidden)
        for t in (plan.dense(x), out)
    ]
    length, experts = hidden * x.element_size() // words[0].element_size(), len(offsets)
    zeroed = kernels.Zeros(
        experts, experts if zeros & ZERO_PADDING else 0, len(out) if zeros & ZERO_UNUSED else 0
    )
    return (*words, *map(plan.dense, route[1:]), zeroed), Strips(
        len(x), places.shape[1], len(out), length, length
    )


def _constants(plan: Plan, words: Tensor, strips: Strips, places: Tensor, **how: bool) -> dict[str, Any]:
    constants = chunks.constants(plan, chunks.vector(words, strips.hidden), **how) | {
        "TOP_K": places.shape[2]
    }
    return constants | ({"BLOCK": 256} if plan.hardware.arch == "cpu" else {})


def one_shot(plan: Plan, x: Tensor, *tensors: Tensor, zeros: int) -> None:
    *route, out = tensors
    args, strips = _arguments(plan, x, route, out, zeros)
    words, constants = args[0], _constants(plan, args[0], strips, route[1])
    if len(route[1]) < plan.size:
        programs = min(strips.capacity, exchange.local_programs(plan))
        return plan.call(Launch(kernels.tilewire_local_dispatch, programs, (*args, strips), constants))
    vector, room = constants["VECTOR"], chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value
    if plan.hardware.arch != "cpu":  # a program moves a strip of every rank's at once
        constants["BLOCK"] = max(constants["BLOCK"] // padded(plan.size), LOADS_IN_FLIGHT.value * vector)
    width = exchange.even_width(strips.hidden, min(constants["BLOCK"], room // words.element_size()), vector)
    count, strip_bytes = max(1, strips.capacity * cdiv(strips.hidden, width)), width * words.element_size()
    programs = min(plan.config.comm_sms, count, room // strip_bytes)
    most = max(1, min(chunks.chunk_bytes(plan) // 2, room // programs) // strip_bytes)
    count *= bool(strips.hidden)
    message = Message(count, count, max(1, cdiv(count, programs * max(1, cdiv(count, programs * most)))))
    args += (strips._replace(width=width), plan.workspace(words.dtype), message)
    return plan.call(Launch(kernels.tilewire_moe_dispatch, programs, args, constants | {"RANKS": plan.size}))


def in_order(
    plan: Plan, x: Tensor, route: Sequence[Tensor], out: Tensor, zeros: int, tile_rows: int
) -> Launch | None:
    """For a GEMM to run beside; None if the batch is too large for that."""
    ranks, capacity, _ = route[1].shape
    programs = min(plan.config.comm_sms, capacity)
    tokens = 64 if plan.hardware.arch == "cpu" else _TOKENS_IN_ORDER
    if (
        capacity * x.shape[1] * x.element_size() > plan.workspace_bytes
        or ranks * cdiv(capacity, programs) > tokens
    ):
        return None
    args, strips = _arguments(plan, x, route, out, zeros)
    constants = _constants(plan, args[0], strips, route[1], beside_gemm=True) | {
        "RANKS": ranks,
        "TOKENS": tokens,
    }
    args += (strips, plan.workspace(args[0].dtype), tile_rows)
    return Launch(kernels.tilewire_moe_dispatch_in_order, programs, args, constants, primary=True)


def _low_latency(plan: Plan, x: Tensor, *tensors: Tensor, zeros: int) -> None:
    *route, out = tensors
    args, strips = _arguments(plan, x, route, out, zeros, in_packets=True)
    strips, programs, constants = exchange.in_packets(plan, strips, route[1].shape[2], plan.size)
    args += (strips, plan.dense(route[0]), plan.packet_buffers())
    plan.call(Launch(kernels.tilewire_moe_dispatch_low_latency, programs, args, constants))


def _needs_few_tokens(problem: Problem, machine: Machine) -> str | None:
    return exchange.obstacle_to_packets(
        problem, problem.input_bytes // problem.shapes[0][1], PACKETS_PER_PEER
    )


OP = register(
    Op(
        f"moe_dispatch(Tensor x, {exchange.ROUTE}, SymInt rows, SymInt zeros) -> Tensor",
        infer=infer,
        reference=reference,
        backward=lambda ctx, grad: (gradient(grad, ctx.saved_tensors, ctx.world), None, None, None, None),
        save=lambda result, x, *rest: rest[:4],
        algorithms={
            "low_latency": Algorithm(
                _low_latency, exchange.LOW_LATENCY, cost_model.collective, _needs_few_tokens
            ),
            "one_shot": Algorithm(one_shot, exchange.ONE_SHOT, cost_model.collective),
        },
        variants=lambda config: [{}],
    )
)
