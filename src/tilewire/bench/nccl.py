"""The same collectives through torch.distributed, as a baseline."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist

from tilewire.runtime import World, connect_to_launcher, under_launcher

_until_leaving = ExitStack()


def serves(world: World) -> bool:
    """NCCL needs a GPU for each rank."""
    own_cards = world.mode == "gpu" and world._launcher.hardware.ranks_per_card == 1
    return own_cards and world.size > 1 and dist.is_nccl_available()


def join(world: World, backend: str = "nccl") -> None:
    """Make the default process group, once for each process."""
    if dist.is_initialized():
        return
    if under_launcher():
        store, rank, size = connect_to_launcher()
        dist.init_process_group(
            backend, store=dist.PrefixStore("baselines", store), rank=rank, world_size=size
        )
        return
    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")  # spawned ranks share one machine
    own = _until_leaving.enter_context(tempfile.TemporaryDirectory(prefix="tilewire-"))
    folder, *_ = world._sync_and_gather("a process group", own)
    dist.init_process_group(backend, f"file://{folder}/store", rank=world.rank, world_size=world.size)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _until_leaving.close()


def collective(operation: str, sent: torch.Tensor, dim: int, ranks: int) -> Callable[[], torch.Tensor]:
    """A call that runs `operation` on the matrix `sent`, and returns the result."""
    rows, columns = sent.shape
    if operation == "all_reduce":
        return lambda: (dist.all_reduce(sent), sent)[1]
    if operation == "reduce_scatter":
        part = sent.new_empty(rows // ranks, columns)
        return lambda: (dist.reduce_scatter_tensor(part, sent), part)[1]
    stacked = sent.new_empty(ranks * rows, columns)

    def all_gather() -> torch.Tensor:
        dist.all_gather_into_tensor(stacked, sent)
        return torch.cat(stacked.chunk(ranks), dim) if dim else stacked  # NCCL gathers only rows

    return all_gather
