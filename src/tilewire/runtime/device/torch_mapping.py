"""Mapping the heaps through torch's symmetric memory, as on AMD."""

import itertools
import tempfile
import uuid
from typing import Any

import torch
import torch.distributed as dist

from tilewire.errors import TilewireError
from tilewire.runtime.control.node import Control
from tilewire.runtime.device.base import NO_PEER_ACCESS
from tilewire.runtime.settings import setting_variables

# torch tells GPUs apart by index, which is 0 on all ranks that each see one. We do not use multicast.
_RENDEZVOUS_VARIABLES = {
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
}

# Then torch names its keys by one counter for the whole process, and ranks whose counts differ never meet.
COUNTS_RENDEZVOUS = bool(torch.version.hip) and torch.__version__ < "2.14"  # it compares as a version
_rendezvous_made = itertools.count()


def map_with_torch(control: Control, nbytes: int) -> list[torch.Tensor]:
    counts = control.exchange("start-up", next(_rendezvous_made))
    if COUNTS_RENDEZVOUS and len(set(counts)) > 1:
        raise TilewireError(
            f"torch {torch.__version__} cannot map the heaps of ranks that have made different numbers of "
            'worlds; make the larger world first, or use link="host"'
        )
    with tempfile.TemporaryDirectory(prefix="tilewire-") as folder, setting_variables(_RENDEZVOUS_VARIABLES):
        name, path = control.exchange("start-up", (f"tilewire-{uuid.uuid4()}", f"{folder}/store"))[0]
        heaps = _rendezvous(name, dist.FileStore(path, -1), control, nbytes)
        control.exchange("start-up", None)  # nobody needs the store any more
    return heaps


def _rendezvous(name: str, store: dist.Store, control: Control, nbytes: int) -> list[torch.Tensor]:
    """torch finds its store through a named group. Ours has no backend, so the caller's are untouched."""
    from torch._C import _distributed_c10d as c10d

    memory: Any = c10d._SymmetricMemory
    device = torch.device("cuda", torch.cuda.current_device())
    # Not `symm_mem.empty`: its pool would keep the heap after the world has closed.
    own = memory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)
    group = dist.ProcessGroup(store, control.rank, control.size)  # the registry does not keep it alive
    c10d._register_process_group(name, group)  # type: ignore[arg-type]
    try:
        memory.set_group_info(name, control.rank, control.size, store)
        handle = memory.rendezvous(own, name)
    except RuntimeError as error:
        raise TilewireError(
            f"rank {control.rank} cannot map its peers' heaps ({error}); make all of the node's GPUs "
            f"visible to every rank and give the ranks one TMPDIR, or {NO_PEER_ACCESS}"
        ) from error
    finally:
        c10d._unregister_process_group(name)  # type: ignore[arg-type]
    return [
        own if rank == control.rank else _keep(handle.get_buffer(rank, (nbytes,), torch.uint8), (own, handle))
        for rank in range(control.size)
    ]


def _keep(tensor: torch.Tensor, owner: Any) -> torch.Tensor:
    tensor.untyped_storage().owner = owner  # type: ignore[attr-defined]
    return tensor
