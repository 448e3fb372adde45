"""How a collective kernel's data is divided among its programs. Every rank must come to the same answer."""

from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, SLOTS, Message
from tilewire.ops.op import Machine, cdiv
from tilewire.ops.transport.links import has_slow_link
from tilewire.runtime import PlanBuilder

WARPS = 8
# A collective has two warps on each of an SM's four schedulers, beside the GEMM's, in 512 registers a lane.
REGISTERS_BESIDE_GEMM = 80

SHORTEST_CHUNK_BYTES = 16 << 10
_INTERPRETED_CHUNK_BYTES = 16 << 10
_ROUND_BYTES_BESIDE_GEMM = 8 << 20
_MOST_SLOT_BYTES = 96 << 20


def slot_bytes(workspace_bytes: int) -> int:
    """The first part of the workspace holds the slots."""
    return min(workspace_bytes // 2, _MOST_SLOT_BYTES) // 256 * 256


def vector(tensor: Tensor, inner_size: int) -> int:
    """Elements in one access, where `inner_size` of them lie side by side."""
    full = 16 // tensor.element_size()
    return full if inner_size % full == 0 else 1


def as_words(tensor: Tensor, inner_size: int) -> Tensor:
    """A dense tensor of any type, flat, as the widest integers that keep rows of `inner_size` whole."""
    itemsize = tensor.element_size()
    width = 4 if inner_size * itemsize % 16 == 0 else min(itemsize, 4)
    return tensor.view(-1).view({1: torch.int8, 2: torch.int16, 4: torch.int32}[width])


def chunk_bytes(machine: Machine) -> int:
    """A round costs a fence of several microseconds. On a slow link, short ones keep both directions busy."""
    return 64 << 10 if has_slow_link(machine) else 256 << 10


def _longest_chunk(machine: Machine, programs: int, after_gemm: bool) -> int:
    if machine.hardware.arch == "cpu":
        return _INTERPRETED_CHUNK_BYTES
    usual = chunk_bytes(machine)
    if after_gemm and has_slow_link(machine):  # few programs run there, so none hides another's fence
        return 2 * usual
    if after_gemm:  # no GEMM hides the last round, however many share it
        return min(max(_ROUND_BYTES_BESIDE_GEMM // programs, usual // 2), 2 * usual)
    return usual


def partition(
    plan: PlanBuilder,
    shard: Tensor,
    inner_size: int,
    programs: int,
    multiple: int,
    *,
    width: int = 1,
    after_gemm: bool = False,
) -> tuple[int, Message]:
    """The programs to use, up to `programs`, and their chunks of `shard`, in `multiple`s of elements.

    A program handles `width` chunks at once, one for each rank where that is not 1.
    """
    shortest = 256 if plan.hardware.arch == "cpu" else SHORTEST_CHUNK_BYTES
    unit, room = multiple * shard.element_size() * width, slot_bytes(plan.workspace_bytes) // SLOTS.value
    units = cdiv(shard.numel(), multiple)
    programs = max(1, min(programs, units, cdiv(units * unit, shortest), room // max(unit, shortest)))
    longest = max(1, min(_longest_chunk(plan, programs, after_gemm), room // programs) // unit)
    rounds = cdiv(units, programs * longest)
    return programs, Message(shard.numel(), inner_size, cdiv(units, programs * rounds) * multiple)


def constants(machine: Machine, vector: int, *, beside_gemm: bool = False) -> dict[str, Any]:
    threads = WARPS * machine.hardware.warp_size
    block = 4096 if machine.hardware.arch == "cpu" else threads * LOADS_IN_FLIGHT.value * vector
    registers = REGISTERS_BESIDE_GEMM if beside_gemm else 128
    return {"VECTOR": vector, "BLOCK": block, "num_warps": WARPS, "num_stages": 1, "maxnreg": registers}


def registers_of_gemm(warps: int, machine: Machine) -> dict[str, int]:
    """The option that leaves registers for a collective's program on each SM."""
    warps_per_scheduler = cdiv(warps, 4)
    if not machine.hardware.supports_pdl:
        return {}
    if warps_per_scheduler == 1:  # for Blackwell, ptxas would choose to spill unless it is offered them all
        return {} if machine.hardware.arch == "sm_90" else {"maxnreg": 255}
    return {"maxnreg": (512 - 2 * REGISTERS_BESIDE_GEMM) // warps_per_scheduler // 8 * 8}
