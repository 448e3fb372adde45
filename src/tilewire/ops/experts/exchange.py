"""What dispatch and combine share."""

from typing import Any

from tilewire.kernels.chunks import padded
from tilewire.kernels.moe.strips import Strips
from tilewire.ops.core import Plan, Shaped
from tilewire.ops.op import Machine, Op, Problem, Spec, Traffic, cdiv, ragged, scattered
from tilewire.ops.tuning.heuristics import MAX_PROGRAMS
from tilewire.runtime import PACKETS_PER_PEER

ROUTE = "Tensor owners, Tensor places, Tensor offsets, Tensor counts"

# For each byte of a rank's slots, if they are spread evenly. Dispatch sends less where they share a rank.
ONE_SHOT = Traffic(scattered, memory=lambda ranks: 2, staging=lambda ranks: 1, barriers=2)
LOW_LATENCY = Traffic(
    lambda ranks: 2 * scattered(ranks),
    memory=lambda ranks: 12,
    staging=lambda ranks: 0,
    barriers=1,
    pcie_efficiency=0.5,
    leaves_at_once=True,
)

_PACKET_WARPS = 4


def problem(op: Op, ranks: int, places: Shaped, result: Spec, **options: Any) -> Problem:
    """Ranks agree on the shape of their slots, [capacity, k, H]. Their counts of tokens and rows differ."""
    replicated = (("replicated", True),) if places.shape[0] < ranks else ()
    slots = (*places.shape[1:], result.shape[1])
    return ragged(op, result.dtype, (slots,), (*options.items(), *replicated), (result,))


def local_programs(plan: Plan) -> int:
    """For a kernel that sends nothing, and so is not held to the link's rate."""
    return plan.hardware.sms * (1 if plan.hardware.arch == "cpu" else 4)


def even_width(length: int, widest: int, vector: int) -> int:
    """Of the fewest strips that make up a row."""
    vectors = max(1, length // vector)
    return cdiv(vectors, cdiv(vectors, widest // vector)) * vector


def needs_own_batches(problem: Problem, machine: Machine) -> str | None:
    return "has nothing to send" if problem.option("replicated") else None


def obstacle_to_packets(problem: Problem, nbytes: int, packets: int) -> str | None:
    if problem.option("replicated"):
        return "has nothing to send"
    row_bytes = problem.shapes[0][2] * problem.dtype.itemsize
    if row_bytes % 4 or not row_bytes:
        return f"takes rows of whole 4-byte words, and these are {row_bytes:,} bytes"
    return f"takes up to {4 * packets:,} bytes, and this is {nbytes:,}" if nbytes > 4 * packets else None


def in_packets(
    plan: Plan, strips: Strips, top_k: int, fewest_rows: int
) -> tuple[Strips, int, dict[str, Any]]:
    """The strips, programs and constants. Each thread must have a packet of its own in `fewest_rows`."""
    threads = _PACKET_WARPS * plan.hardware.warp_size
    block = 256 if plan.hardware.arch == "cpu" else max(64, threads // padded(fewest_rows))
    programs = min(strips.capacity * cdiv(strips.hidden, block), 2 * plan.config.comm_sms, MAX_PROGRAMS)
    constants = {"RANKS": plan.size, "TOP_K": top_k, "BLOCK": block, "CAPACITY": PACKETS_PER_PEER}
    return strips._replace(width=block), programs, constants | {"num_warps": _PACKET_WARPS, "num_stages": 1}
