"""Iris's device queries, for NVIDIA and AMD GPUs. Without a GPU, the interpreter counts as one device.

A `device_id` of None is the current device.
"""

from typing import NoReturn

import torch

from tilewire.iris._environment import on_gpu as _on_gpu
from tilewire.runtime import INTERPRETER as _INTERPRETER

__all__ = [
    "count_devices",
    "get_arch_string",
    "get_cu_count",
    "get_device_id",
    "get_num_xcc",
    "get_rocm_version",
    "get_wall_clock_rate",
    "set_device",
]

_CUS_PER_CHIPLET = {"gfx942": 38, "gfx950": 32}


def count_devices() -> int:
    """The number of visible devices."""
    return torch.cuda.device_count() if _on_gpu() else 1


def set_device(gpu_id: int) -> None:
    """Make `gpu_id` the current device."""
    if not 0 <= gpu_id < count_devices():
        raise ValueError(f"gpu_id must be from 0 to {count_devices() - 1}; got {gpu_id}")
    if _on_gpu():
        torch.cuda.set_device(gpu_id)


def get_device_id() -> int:
    """The current device."""
    return torch.cuda.current_device() if _on_gpu() else 0


def get_cu_count(device_id: int | None = None) -> int:
    """The device's compute units, or SMs."""
    if not _on_gpu():
        return _INTERPRETER.sms
    return int(torch.cuda.get_device_properties(device_id).multi_processor_count)


def get_arch_string(device_id: int | None = None) -> str:
    """Such as "gfx942", "sm_90" or "cpu"."""
    if not _on_gpu():
        return _INTERPRETER.arch
    card = torch.cuda.get_device_properties(device_id)
    return str(card.gcnArchName.split(":")[0]) if torch.version.hip else f"sm_{card.major}{card.minor}"


def get_num_xcc(device_id: int | None = None) -> int:
    """The device's chiplets: worked out from the compute units on gfx942 and gfx950, and 1 elsewhere."""
    per_chiplet = _CUS_PER_CHIPLET.get(get_arch_string(device_id))
    return max(1, get_cu_count(device_id) // per_chiplet) if per_chiplet else 1


def get_wall_clock_rate(device_id: int | None = None) -> int:
    """The rate in kHz of the clock that kernels read: `memrealtime` on AMD, `globaltimer` on NVIDIA."""
    return 100_000 if _on_gpu() and torch.version.hip else 1_000_000


def get_rocm_version() -> tuple[int, int]:
    """The (major, minor) version of ROCm that torch was built for; (-1, -1) if it was not."""
    major, minor, *_ = (torch.version.hip or "-1.-1").split(".")
    return int(major), int(minor)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"iris.hip has no {name!r}: tilewire keeps only its device queries. For memory that peers can reach, "
        "use ctx.empty or ctx.heap.allocate"
    )
