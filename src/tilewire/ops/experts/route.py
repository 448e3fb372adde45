"""Routing: where each slot of each rank's tokens lies among the rows of this rank's experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import SLOTS, padded
from tilewire.kernels.moe.route import tilewire_moe_route
from tilewire.ops.config import Config
from tilewire.ops.core import Plan, Shaped, dispatch, register, require_dtype
from tilewire.ops.op import Algorithm, Op, Problem, Spec, Traffic, cdiv, to_everyone
from tilewire.ops.transport import chunks
from tilewire.ops.tuning import cost_model
from tilewire.runtime import Launch, World, whole_number

MOST_EXPERTS = 1024  # on one rank
_ONE_HOT_ELEMENTS = 8192
_MOST_PROGRAMS = 32  # each reads the tallies of all


def place_slots(
    ids: Tensor, world: World, experts: int, capacity: int, align: int, config: Config | None
) -> Any:
    """Which of our slots are used, `places`, and each of this rank's experts' end and count of rows."""
    return dispatch(OP, world, (ids,), (experts, capacity, align), None, "auto", config)


def infer(ranks: int, ids: Shaped, experts: int, capacity: int, align: int) -> Problem:
    require_dtype("dispatch", "ids", ids, (torch.int32, torch.int64))
    if ids.ndim != 2 or ids.shape[1] == 0:
        raise ValueError(f"dispatch: ids must be (T, k), with k at least 1; got {tuple(ids.shape)}")
    if whole_number("dispatch: experts", experts, 1, MOST_EXPERTS * ranks) % ranks:
        raise ValueError(f"dispatch: {experts} experts do not divide among {ranks} ranks")
    slots, align = (capacity, ids.shape[1]), whole_number("dispatch: align", align, 1)
    if ranks * capacity * slots[1] + experts // ranks * align >= 2**31:
        raise ValueError(f"dispatch: {ranks} ranks with {slots} slots each could need more than 2**31 rows")
    places, per_expert = Spec((ranks, *slots), torch.int32), Spec((experts // ranks,), torch.int32)
    options = (("experts", experts), ("capacity", capacity), ("align", align))
    return Problem(
        OP,
        torch.int32,
        (slots,),
        options,
        (Spec(tuple(ids.shape), torch.int8), places, per_expert, per_expert),
        token_dim=None,
    )


def reference(
    ids: Sequence[Tensor], rank: int, experts: int, capacity: int, align: int
) -> tuple[Tensor, ...]:
    own_experts = experts // len(ids)
    slots = torch.stack(
        [torch.nn.functional.pad(own, (0, 0, 0, capacity - len(own)), value=-1) for own in ids]
    )
    places, ends, counts = torch.full_like(slots, -1), [0], []
    for expert in range(rank * own_experts, (rank + 1) * own_experts):
        counts.append(int((slots == expert).sum()))
        places[slots == expert] = ends[-1] + torch.arange(counts[-1], dtype=slots.dtype)
        ends.append(ends[-1] + cdiv(counts[-1], align) * align)
    return (
        (ids[rank] >= 0).to(torch.int8),
        places.int(),
        torch.tensor(ends[1:]).int(),
        torch.tensor(counts).int(),
    )


def _one_shot(
    plan: Plan,
    ids: Tensor,
    used: Tensor,
    places: Tensor,
    offsets: Tensor,
    counts: Tensor,
    experts: int,
    capacity: int,
    align: int,
) -> None:
    cells, top_k = (padded(plan.size), padded(len(offsets))), ids.shape[1]
    room = chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value // 4
    block = (
        64 if plan.hardware.arch == "cpu" else min(max(_ONE_HOT_ELEMENTS // (cells[0] * cells[1]), 2), 512)
    )
    programs = min(
        cdiv(capacity * top_k, block), plan.config.comm_sms, plan.hardware.sms, _MOST_PROGRAMS, room // block
    )
    tensors = (plan.dense(ids), used, places, offsets, counts, plan.empty((programs, *cells), torch.int32))
    args = (*tensors, plan.workspace(torch.int32), len(ids), capacity, top_k, experts, align)
    constants = {
        "RANKS": plan.size,
        "EXPERTS": cells[1],
        "BLOCK": block,
        "num_warps": chunks.WARPS,
        "num_stages": 1,
    }
    plan.call(Launch(tilewire_moe_route, programs, args, constants))


_TRAFFIC = Traffic(to_everyone, memory=lambda ranks: 4 * ranks, staging=lambda ranks: 2, barriers=2)

OP = register(
    Op(
        "moe_route(Tensor ids, SymInt experts, SymInt capacity, SymInt align) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        infer=infer,
        reference=reference,
        algorithms={"one_shot": Algorithm(_one_shot, _TRAFFIC, cost_model.collective)},
        token_inputs=0,
        ragged=True,
    )
)
