"""Bringing the experts' rows back, and adding them up. Its gradient is a dispatch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.kernels.chunks import SLOTS, padded
from tilewire.kernels.moe import combine as kernels
from tilewire.kernels.moe.strips import Strips
from tilewire.ops.core import AUTO, FLOATS, Plan, Shaped, operators, register, require_dtype, shared
from tilewire.ops.experts import exchange
from tilewire.ops.experts.dispatch import ZERO_PADDING, ZERO_UNUSED
from tilewire.ops.experts.grouped_gemm import GroupedGemm
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Spec, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.tuning import cost_model
from tilewire.runtime import PACKETS_PER_PEER, Launch, world_named

_WIDEST = 2048
_SHORTEST_CHUNK_BYTES = 32 << 10  # beside a GEMM
_EXACT = {"enable_fp_fusion": False}  # so that a sum has the same bits on a GPU as on a CPU


def require_weights(weights: Shaped, ids: Shaped) -> None:
    require_dtype("combine", "weights", weights, FLOATS)
    if weights.shape != ids.shape:
        raise ValueError(f"combine: weights must be {tuple(ids.shape)}, like ids; got {tuple(weights.shape)}")


def infer(
    ranks: int,
    rows: Shaped,
    weights: Shaped | None,
    owners: Shaped,
    places: Shaped,
    offsets: Shaped,
    counts: Shaped,
) -> Problem:
    require_dtype("combine", "rows", rows, FLOATS)
    if weights is not None:
        require_weights(weights, owners)
    return exchange.problem(OP, ranks, places, Spec((owners.shape[0], rows.shape[1]), rows.dtype))


def reference(rows: Sequence[Tensor], places: Sequence[Tensor], weights: Tensor, rank: int) -> Tensor:
    """In fp32, in slot order."""
    total = torch.zeros(len(weights), rows[0].shape[1])
    for slot in range(weights.shape[1]):
        for their_rows, their_places in zip(rows, places, strict=True):
            place = their_places[rank, : len(weights), slot]
            total[place >= 0] += (
                weights[place >= 0, slot, None].float() * their_rows[place[place >= 0]].float()
            )
    return total.to(rows[0].dtype)


def gradients(
    grad: Tensor, count: int, rows: Tensor | None, weights: Tensor | None, route: Sequence[Tensor], world: str
) -> tuple[Tensor, Tensor | None]:
    """Those of the `count` rows and, given the `rows`, of the weights.

    Only the weights and their gradients travel besides `grad`: each is one number for a slot.
    """
    spread = operators.moe_dispatch(grad, *route, count, ZERO_PADDING | ZERO_UNUSED, world, *AUTO)
    if weights is None:
        return spread, None
    places = route[1]
    travels = len(places) == world_named(world).size
    at = torch.where(places >= 0, places, count).flatten().long()  # other ranks' slots go to a spare row
    everyones = pad(weights.float(), (0, 0, 0, places.shape[1] - len(weights)))
    if travels:
        everyones = shared(operators.all_gather(everyones, 0, world, *AUTO), world)
    by_row = everyones.new_zeros(count + 1).scatter(0, at, everyones.flatten())[:count]
    # On a GPU these two products are in fp32, with no fp32 copy of their operands.
    grad_rows = spread.clone().mul_(by_row[:, None])
    if rows is None:
        return grad_rows, None
    dots = pad(torch.addcmul(by_row.new_zeros(1), spread, rows).sum(1), (0, 1))[at].view(places.shape)
    if travels:
        dots = operators.reduce_scatter(dots, 0, "sum", world, *AUTO)
    return grad_rows, dots[0, : len(weights)].to(weights.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, *route = ctx.saved_tensors
    grads = gradients(grad, len(rows), rows if ctx.needs_input_grad[1] else None, weights, route, ctx.world)
    return *grads, None, None, None, None


def launch(
    plan: Plan,
    rows: Tensor,
    weights: Tensor | None,
    route: Sequence[Tensor],
    out: Tensor,
    gemm: GroupedGemm | None = None,
) -> Launch:
    """Beside a `gemm`, a round of chunks takes no more than one of its panels, unless those are small."""
    (owners, places, offsets, _), hidden = route, rows.shape[1]
    producer = gemm and gemm.schedule
    (sources, capacity, top_k), interpreted = places.shape, plan.hardware.arch == "cpu"
    vector, room = chunks.vector(rows, hidden), chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value
    in_one_load = 256 if interpreted else chunks.WARPS * plan.hardware.warp_size * vector
    widest = min(
        in_one_load, _WIDEST, room // (top_k * rows.element_size()), gemm.panel_width if gemm else _WIDEST
    )
    if widest < vector:
        raise ValueError(
            f"combine: the workspace cannot hold a token's {top_k} slots; use a larger workspace_size"
        )
    width = exchange.even_width(hidden, widest, vector)
    constants = chunks.constants(plan, vector, beside_gemm=producer is not None) | _EXACT
    constants |= {
        "TOP_K": top_k,
        "ROWS": 16 if interpreted else in_one_load // padded(width),
        "COLUMNS": padded(width),
    }
    del constants["BLOCK"]
    tensors = [None if x is None else plan.dense(x) for x in (rows, weights, owners, places, out)]
    args: tuple[Any, ...] = (*tensors, Strips(len(owners), capacity, len(rows), hidden, width))
    across, strip_bytes = max(1, cdiv(hidden, width)), top_k * width * rows.element_size()
    if sources < plan.size:
        programs = min(cdiv(capacity, constants["ROWS"]) * across, exchange.local_programs(plan))
        return Launch(kernels.tilewire_local_combine, programs, args, constants)

    programs = min(plan.config.comm_sms, room // strip_bytes)
    tallest = max(1, min(chunks.chunk_bytes(plan), room // programs) // strip_bytes)
    if producer:
        height = min(tallest, max(cdiv(capacity, programs), _SHORTEST_CHUNK_BYTES // strip_bytes))
    else:
        rounds = cdiv(cdiv(capacity, tallest) * across, programs)
        height = min(tallest, cdiv(capacity, max(1, programs * rounds // across)))
    programs = min(programs, cdiv(capacity, height) * across)
    lists = plan.empty((programs, height, top_k, plan.size), torch.int64)
    args += (height, lists, plan.workspace(rows.dtype), producer, offsets[-1:] if producer else None)
    constants["RANKS"] = plan.size
    return Launch(kernels.tilewire_moe_combine, programs, args, constants, dependent=producer is not None)


def _one_shot(plan: Plan, rows: Tensor, weights: Tensor | None, *tensors: Tensor) -> None:
    plan.call(launch(plan, rows, weights, tensors[:4], tensors[4]))


def _low_latency(plan: Plan, rows: Tensor, weights: Tensor | None, *tensors: Tensor) -> None:
    owners, places, _, _, out = tensors
    (_, capacity, top_k), words = places.shape, plan.dense(rows).view(-1).view(torch.int32)
    strips = Strips(len(owners), capacity, len(rows), rows.shape[1] * rows.element_size() // 4, 0)
    strips, programs, constants = exchange.in_packets(plan, strips, top_k, min(plan.size, top_k))
    args: tuple[Any, ...] = (
        words,
        *(None if x is None else plan.dense(x) for x in (weights, owners, places)),
        out,
    )
    args += (strips, plan.packet_buffers())
    plan.call(Launch(kernels.tilewire_moe_combine_low_latency, programs, args, constants | _EXACT))


def _needs_few_tokens(problem: Problem, machine: Machine) -> str | None:
    return exchange.obstacle_to_packets(problem, problem.input_bytes, machine.size * PACKETS_PER_PEER)


OP = register(
    Op(
        f"moe_combine(Tensor rows, Tensor? weights, {exchange.ROUTE}) -> Tensor",
        infer=infer,
        reference=reference,
        backward=_backward,
        save=lambda result, *inputs: inputs,
        algorithms={
            "low_latency": Algorithm(
                _low_latency, exchange.LOW_LATENCY, cost_model.collective, _needs_few_tokens
            ),
            "one_shot": Algorithm(_one_shot, exchange.ONE_SHOT, cost_model.collective, work_per_byte=4),
        },
        variants=lambda config: [{}],
    )
)
