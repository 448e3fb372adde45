"""Sending tokens to their experts' ranks, and bringing the results back. Each is the other's gradient."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, SLOTS, Message, padded
from tilewire.kernels.moe.exchange import ROWS_IN_FLIGHT, Strips, tilewire_moe_combine, tilewire_moe_dispatch
from tilewire.ops.core import AUTO, FLOATS, Plan, Shaped, operators, register, require_dtype
from tilewire.ops.op import Algorithm, Op, Problem, Spec, Traffic, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.tuning import cost_model
from tilewire.runtime import Launch


def _slots(places: Shaped, hidden: int) -> tuple[tuple[int, ...], ...]:
    """What ranks must agree on. Their counts of tokens and of rows differ."""
    return ((*places.shape[1:], hidden),)


def infer_dispatch(
    ranks: int,
    x: Shaped,
    used: Shaped,
    places: Shaped,
    offsets: Shaped,
    counts: Shaped,
    rows: int,
    zeros: int,
) -> Problem:
    if x.ndim != 2 or x.shape[0] != used.shape[0]:
        raise ValueError(
            f"dispatch: x must be (T, H) and ids (T, k); got {tuple(x.shape)} and {tuple(used.shape)}"
        )
    result = Spec((rows, x.shape[1]), x.dtype)
    return Problem(
        DISPATCH, x.dtype, _slots(places, x.shape[1]), (("zeros", zeros),), (result,), token_dim=None
    )


def infer_combine(
    ranks: int,
    rows: Shaped,
    weights: Shaped | None,
    used: Shaped,
    places: Shaped,
    offsets: Shaped,
    counts: Shaped,
) -> Problem:
    require_dtype("combine", "rows", rows, FLOATS)
    if weights is not None:
        require_dtype("combine", "weights", weights, FLOATS)
        if weights.shape != used.shape:
            raise ValueError(
                f"combine: weights must be {tuple(used.shape)}, like ids; got {tuple(weights.shape)}"
            )
    result = Spec((used.shape[0], rows.shape[1]), rows.dtype)
    return Problem(COMBINE, rows.dtype, _slots(places, rows.shape[1]), (), (result,), token_dim=None)


def dispatch_reference(x: Sequence[Tensor], places: Tensor, rows: int) -> Tensor:
    result = x[0].new_zeros(rows, x[0].shape[1])
    for tokens, theirs in zip(x, places, strict=True):
        result[theirs[theirs >= 0]] = tokens[(theirs >= 0).nonzero()[:, 0]]
    return result


def combine_reference(rows: Sequence[Tensor], places: Sequence[Tensor], weights: Tensor, rank: int) -> Tensor:
    """In fp32, in slot order."""
    total = torch.zeros(len(weights), rows[0].shape[1])
    for slot in range(weights.shape[1]):
        for their_rows, their_places in zip(rows, places, strict=True):
            place = their_places[rank, : len(weights), slot]
            total[place >= 0] += (
                weights[place >= 0, slot, None].float() * their_rows[place[place >= 0]].float()
            )
    return total.to(rows[0].dtype)


# What dispatch zeroes, as bits: the padding between experts, and the rows after the last expert's.
ZERO_PADDING, ZERO_UNUSED = 1, 2


def _dispatch_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return operators.moe_combine(grad, None, *ctx.saved_tensors, ctx.world, *AUTO), None, None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only the weights and their gradients travel besides `grad`: each is one number for a slot."""
    (rows, weights, *route), (for_rows, for_weights, *_), world = (
        ctx.saved_tensors,
        ctx.needs_input_grad,
        ctx.world,
    )
    (used, places, *_), count = route, len(rows)
    spread = operators.moe_dispatch(grad, *route, count, ZERO_PADDING | ZERO_UNUSED, world, *AUTO)
    if weights is None:
        return spread, None, None, None, None, None
    at = torch.where(places >= 0, places, count).flatten().long()  # other ranks' slots go to a spare row
    grad_rows = grad_weights = None
    if for_rows:
        own = torch.nn.functional.pad(weights.float(), (0, 0, 0, places.shape[1] - len(used)))
        everyones = operators.all_gather(own, 0, world, *AUTO)
        by_row = own.new_zeros(count + 1).scatter(0, at, everyones.flatten())[:count]
        grad_rows = (spread * by_row[:, None]).to(rows.dtype)
    if for_weights:
        dots = torch.nn.functional.pad(torch.linalg.vecdot(spread.float(), rows.float()), (0, 1))
        own = operators.reduce_scatter(dots[at].view(places.shape), 0, "sum", world, *AUTO)
        grad_weights = own[0, : len(used)].to(weights.dtype)
    return grad_rows, grad_weights, None, None, None, None


def _launch(
    plan: Plan, kernel: Any, tensors: Sequence[Any], strips: Strips, copies: int, block_rows: int, *more: int
) -> None:
    """A strip takes room for that many `copies`, and a program moves `block_rows` strips at a time."""
    like, top_k = tensors[0], plan.problem.shapes[0][1]
    vector, room = chunks.vector(like, strips.hidden), chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value
    constants = chunks.constants(plan, vector)
    block = (
        256
        if plan.hardware.arch == "cpu"
        else chunks.WARPS * 32 * LOADS_IN_FLIGHT.value * vector // block_rows
    )
    widest = min(block, room // (copies * like.element_size())) // vector * vector
    if not widest:
        raise ValueError(
            f"combine: the workspace cannot hold a token's {top_k} slots; use a larger workspace_size"
        )
    width = cdiv(strips.hidden, cdiv(strips.hidden, widest) * vector) * vector
    count, strip_bytes = strips.capacity * cdiv(strips.hidden, width), copies * width * like.element_size()
    programs = min(plan.config.comm_sms, count, room // strip_bytes)
    most = max(1, min(chunks.CHUNK_BYTES[plan.link] // 2, room // programs) // strip_bytes)
    message = Message(count, count, cdiv(count, programs * cdiv(count, programs * most)))
    args = (*tensors, plan.workspace(like.dtype), message, strips._replace(width=width), *more)
    # Without fused multiply-adds, a sum has the same bits on a GPU as on a CPU.
    constants |= {"RANKS": plan.size, "TOP_K": top_k, "BLOCK": block, "enable_fp_fusion": False}
    plan.call(Launch(kernel, programs, args, constants))


def _dispatch(
    plan: Plan,
    x: Tensor,
    used: Tensor,
    places: Tensor,
    offsets: Tensor,
    counts: Tensor,
    out: Tensor,
    zeros: int,
) -> None:
    hidden, experts = x.shape[1], len(offsets)
    tensors = [chunks.as_words(tensor, hidden) for tensor in (plan.dense(x), out)]
    words = hidden * x.element_size() // tensors[0].element_size()
    strips = Strips(len(x), places.shape[1], len(out), words, 0)
    zeroed = (experts if zeros & ZERO_PADDING else 0, experts, len(out) if zeros & ZERO_UNUSED else 0)
    tensors += map(plan.dense, (places, offsets, counts))
    _launch(plan, tilewire_moe_dispatch, tensors, strips, 1, padded(plan.size), *zeroed)


def _combine(
    plan: Plan,
    rows: Tensor,
    weights: Tensor | None,
    used: Tensor,
    places: Tensor,
    offsets: Tensor,
    counts: Tensor,
    out: Tensor,
) -> None:
    tensors = [None if x is None else plan.dense(x) for x in (rows, weights, used, out, places)]
    strips = Strips(len(used), places.shape[1], len(rows), rows.shape[1], 0)
    _launch(plan, tilewire_moe_combine, tensors, strips, used.shape[1], ROWS_IN_FLIGHT.value)


# For each byte of a rank's slots, if they are spread evenly. Dispatch sends less where they share a rank.
_TRAFFIC = Traffic(lambda ranks: Fraction(ranks - 1, ranks), lambda ranks: 2, lambda ranks: 1, barriers=2)
_ROUTE = "Tensor used, Tensor places, Tensor offsets, Tensor counts"

DISPATCH = register(
    Op(
        f"moe_dispatch(Tensor x, {_ROUTE}, SymInt rows, SymInt zeros) -> Tensor",
        infer=infer_dispatch,
        reference=dispatch_reference,
        backward=_dispatch_backward,
        save=lambda result, x, *rest: rest[:4],
        algorithms={"one_shot": Algorithm(_dispatch, _TRAFFIC, cost_model.collective)},
        token_inputs=0,
        ragged=True,
    )
)
COMBINE = register(
    Op(
        f"moe_combine(Tensor rows, Tensor? weights, {_ROUTE}) -> Tensor",
        infer=infer_combine,
        reference=combine_reference,
        backward=_combine_backward,
        save=lambda result, *inputs: inputs,
        algorithms={"one_shot": Algorithm(_combine, _TRAFFIC, cost_model.collective)},
        token_inputs=0,
        ragged=True,
    )
)
