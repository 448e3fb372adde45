"""Routing: where each slot of each rank's tokens lies among the rows of this rank's experts."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import SLOTS, padded
from tilewire.kernels.moe.route import Routing, tilewire_moe_route, tilewire_moe_route_low_latency
from tilewire.ops.core import Plan, Shaped, register, require_dtype
from tilewire.ops.experts import exchange
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Spec, Traffic, cdiv, ragged, to_everyone
from tilewire.ops.transport import chunks
from tilewire.ops.tuning import cost_model
from tilewire.runtime import PACKETS_PER_PEER, Launch

MOST_EXPERTS = 1024  # on one rank
_ONE_HOT_ELEMENTS = 8192
_MOST_PROGRAMS = 32  # each reads the tallies of all


def infer(
    ranks: int, ids: Shaped, experts: int, capacity: int, align: int, replicated: bool, node: int, nodes: int
) -> Problem:
    """The results are `owners`, `places`, and each of this rank's experts' end and count of rows."""
    require_dtype("dispatch", "ids", ids, (torch.int32, torch.int64))
    if ids.ndim != 2 or ids.shape[1] == 0:
        raise ValueError(f"dispatch: ids must be (T, k), with k at least 1; got {tuple(ids.shape)}")
    everyone, sources = ranks * nodes, 1 if replicated else ranks
    if experts % everyone:
        raise ValueError(f"dispatch: {experts} experts do not divide among {everyone} ranks")
    if experts > MOST_EXPERTS * everyone:
        raise ValueError(f"dispatch: a rank holds up to {MOST_EXPERTS:,} experts; got {experts // everyone}")
    slots = (capacity, ids.shape[1])
    if sources * capacity * slots[1] + experts // everyone * align >= 2**31:
        raise ValueError(f"dispatch: {ranks} ranks with {slots} slots each could need more than 2**31 rows")
    places, per_expert = Spec((sources, *slots), torch.int32), Spec((experts // everyone,), torch.int32)
    options = tuple(zip(OP.option_names, (experts, capacity, align, replicated, node, nodes), strict=True))
    outputs = (Spec(tuple(ids.shape), torch.int32), places, per_expert, per_expert)
    return ragged(OP, torch.int32, (slots,), options, outputs)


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
        (ids[rank] // own_experts).int(),
        places.int(),
        torch.tensor(ends[1:]).int(),
        torch.tensor(counts).int(),
    )


def _steps(
    plan: Plan,
    ids: Tensor,
    *tables: Tensor,
    experts: int,
    capacity: int,
    align: int,
    node: int,
    **others: Any,
) -> None:
    (sources, _, top_k), own_experts = tables[1].shape, len(tables[2])
    cells, slots = (padded(sources), padded(own_experts)), capacity * top_k
    block, hot_block = 1024, min(max(_ONE_HOT_ELEMENTS // (cells[0] * cells[1]), 2), 512)
    if plan.hardware.arch == "cpu":
        block = hot_block = 64
    constants = {"SOURCES": sources, "EXPERTS": cells[1], "BLOCK": block, "HOT_BLOCK": hot_block}
    programs = min(cdiv(slots, hot_block), plan.hardware.sms, _MOST_PROGRAMS)
    if plan.algorithm.traffic is _LOW_LATENCY:
        kernel, buffers = tilewire_moe_route_low_latency, plan.packet_buffers()
        constants |= {
            "BLOCK": block // min(cells[0], 8) if plan.hardware.arch != "cpu" else block,
            "CAPACITY": PACKETS_PER_PEER,
        }
    else:
        kernel, buffers = tilewire_moe_route, plan.workspace(torch.int32)
        programs = min(
            programs,
            plan.config.comm_sms,
            chunks.slot_bytes(plan.workspace_bytes) // (SLOTS.value * 4 * block),
        )
    routing = Routing(
        len(ids), capacity, top_k, experts, own_experts, node * plan.size, align, cdiv(slots, programs)
    )
    args = (plan.dense(ids), *tables, plan.empty((programs, *cells), torch.int32), buffers, routing)
    plan.call(Launch(kernel, programs, args, constants | {"num_warps": chunks.WARPS, "num_stages": 1}))


def _needs_few_slots(problem: Problem, machine: Machine) -> str | None:
    fits = problem.option("replicated") or problem.input_bytes <= 4 * PACKETS_PER_PEER
    return None if fits else f"takes up to {PACKETS_PER_PEER:,} slots"


_ONE_SHOT = Traffic(to_everyone, memory=lambda ranks: 4 * ranks, staging=lambda ranks: 2, barriers=2)
_LOW_LATENCY = Traffic(
    lambda ranks: Fraction(2 * ranks),
    lambda ranks: 6 * ranks,
    lambda ranks: 0,
    barriers=1,
    pcie_efficiency=0.5,
)

OP: Op = register(
    Op(
        "moe_route(Tensor ids, SymInt experts, SymInt capacity, SymInt align, bool replicated, SymInt node, "
        "SymInt nodes) -> (Tensor, Tensor, Tensor, Tensor)",
        infer=infer,
        reference=reference,
        algorithms={
            "low_latency": Algorithm(_steps, _LOW_LATENCY, cost_model.collective, _needs_few_slots),
            "one_shot": Algorithm(_steps, _ONE_SHOT, cost_model.collective, exchange.needs_own_batches),
        },
        variants=lambda config: [{}],
    )
)
