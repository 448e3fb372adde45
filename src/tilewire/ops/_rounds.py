"""How a collective kernel's data is dealt to its programs. Every rank must come to the same answer."""

from typing import Any, NamedTuple

import torch

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, SLOTS
from tilewire.runtime import Launcher

WARPS = 8
# A follower's two warps on each of an SM's four schedulers, beside the GEMM's, in 512 registers a lane.
FOLLOWER_REGISTERS = 80

_MOST_SLOT_BYTES = 96 << 20
# A round costs a system-wide fence, of several microseconds. On a slow link, short rounds keep both
# directions busy.
SPAN_BYTES = {"device": 256 << 10, "host": 64 << 10}
_INTERPRETED_SPAN_BYTES = 16 << 10
SHORTEST_SPAN_BYTES = 16 << 10
_FOLLOWER_ROUND_BYTES = 8 << 20


class Gate(NamedTuple):
    """The arguments that tell a collective about the GEMM that feeds it."""

    producers: int = 0
    band: int = 1
    group_m: int = 1
    tiles_n: int = 1
    whole_tiles: int = 0


NO_GATE = Gate()


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def slot_bytes(launcher: Launcher) -> int:
    """The first part of the workspace holds the slots."""
    return min(launcher.workspace_bytes // 2, _MOST_SLOT_BYTES) // 256 * 256


def scratch(launcher: Launcher, like: torch.Tensor, count: int, collective: str = "one_shot") -> torch.Tensor:
    """Room for a GEMM's product: after the slots, for peers to read, if it fits and the link is fast.

    A pipeline takes the whole workspace.
    """
    start = slot_bytes(launcher) // like.element_size()
    room = launcher.workspace(like.dtype)[start : start + count]
    if launcher.link == "device" and room.numel() == count and collective != "pipelined":
        return room
    return launcher.empty((count,), like.dtype)


def vector(tensor: torch.Tensor, run: int) -> int:
    """Elements in one access, where contiguous runs are `run` long."""
    full = 16 // tensor.element_size()
    return full if run % full == 0 else 1


def _span_bytes(launcher: Launcher, programs: int, gate: Gate) -> int:
    if launcher.hardware.arch == "cpu":
        return _INTERPRETED_SPAN_BYTES
    usual = SPAN_BYTES[launcher.link]
    if gate.producers and launcher.link == "device":  # no GEMM hides the last round, however many share it
        return min(max(_FOLLOWER_ROUND_BYTES // programs, usual // 2), 2 * usual)
    return usual


def deal(
    launcher: Launcher,
    count: int,
    itemsize: int,
    programs: int,
    multiple: int,
    width: int = 1,
    gate: Gate = NO_GATE,
) -> tuple[int, int]:
    """The programs to use, up to `programs`, and their span: a multiple of `multiple` elements.

    A program handles `width` spans at once, one for each rank where that is not 1.
    """
    shortest = 256 if launcher.hardware.arch == "cpu" else SHORTEST_SPAN_BYTES
    unit, room = multiple * itemsize * width, slot_bytes(launcher) // SLOTS.value
    units = count // multiple + (count % multiple > 0)
    programs = max(1, min(programs, units, cdiv(units * unit, shortest), room // max(unit, shortest)))
    longest = max(1, min(_span_bytes(launcher, programs, gate), room // programs) // unit)
    rounds = cdiv(units, programs * longest)
    return programs, cdiv(units, programs * rounds) * multiple


def constants(launcher: Launcher, vector: int, *, beside_gemm: bool = False) -> dict[str, Any]:
    block = 4096 if launcher.hardware.arch == "cpu" else WARPS * 32 * LOADS_IN_FLIGHT.value * vector
    registers = FOLLOWER_REGISTERS if beside_gemm else 128
    return {"VECTOR": vector, "BLOCK": block, "num_warps": WARPS, "num_stages": 1, "maxnreg": registers}
