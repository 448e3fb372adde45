"""Where this process's kernels run, for the functions that are given no context."""

import os

import torch

from tilewire import interpreter


def is_simulation_env() -> bool:
    """Whether `IRIS_SIMULATION` is set, which makes new contexts run in `cpu` mode."""
    return os.environ.get("IRIS_SIMULATION", "").lower() not in ("", "0", "false", "no")


def on_gpu() -> bool:
    return torch.cuda.device_count() > 0 and not is_simulation_env() and not interpreter.is_active()


def get_device_id_for_rank(rank: int) -> int:
    """The GPU that a global rank uses: its number modulo the visible GPUs. On a CPU it is 0."""
    return rank % torch.cuda.device_count() if on_gpu() else 0
