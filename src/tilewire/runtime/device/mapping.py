"""Giving a GPU rank its heap, and a tensor on every peer's."""

import ctypes
import itertools
import tempfile
import uuid
import weakref
from typing import Any

import torch
import torch.distributed as dist

from tilewire.errors import TilewireError
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shared_memory import SharedMemory
from tilewire.runtime.device.base import map_host_heaps
from tilewire.runtime.settings import setting_variables

_PORTABLE_AND_MAPPED = 3
NO_PEER_ACCESS = 'use link="host" (--link host), which needs no peer access'
# torch tells GPUs apart by index, which is 0 on all ranks that each see one. Multicast, which we do not use,
# can hang where the fabric manager is unwell.
_RENDEZVOUS_VARIABLES = {
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
}

# Then torch names its keys by one counter for the whole process, and ranks whose counts differ never meet.
COUNTS_RENDEZVOUS = torch.__version__ < "2.14"  # it compares as a version
_rendezvous_made = itertools.count()


class _Span:
    """Memory at an address, as torch takes it in. A tensor made of it keeps it, and so `owner`, alive."""

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _device_pointer(registered: int) -> int:
    """On AMD a GPU may map registered memory at another address than the host's."""
    if not torch.version.hip:
        return registered
    hip, pointer = ctypes.CDLL(torch._C.__file__), ctypes.c_void_p()  # so it is the runtime that torch loaded
    if status := hip.hipHostGetDevicePointer(ctypes.byref(pointer), ctypes.c_void_p(registered), 0):
        raise TilewireError(f"hipHostGetDevicePointer failed with error {status}")
    assert pointer.value is not None
    return pointer.value


def pin(memory: SharedMemory, nbytes: int) -> torch.Tensor:
    """The first `nbytes` of host memory as a GPU tensor, pinned for as long as that lives."""
    cudart = torch.cuda.cudart()
    status = int(cudart.cudaHostRegister(memory.address, nbytes, _PORTABLE_AND_MAPPED))
    if status:
        raise TilewireError(
            f"could not pin {nbytes:,} bytes of host memory (error {status}); lower heap_size"
        )
    span = _Span(_device_pointer(memory.address), nbytes, memory)
    weakref.finalize(span, cudart.cudaHostUnregister, memory.address).atexit = False
    return torch.as_tensor(span, device="cuda")


def map_threads(control: Control, nbytes: int, link: str) -> list[torch.Tensor]:
    """Ranks of one process share an address space, and each heap outlives the world's last barrier."""
    if link == "host":
        own = pin(SharedMemory.create(nbytes), nbytes)
    else:
        own = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    addresses = control.exchange("start-up", own.data_ptr())
    return [torch.as_tensor(_Span(address, nbytes, own), device="cuda") for address in addresses]


def map_processes(control: Control, nbytes: int, link: str) -> list[torch.Tensor]:
    if link == "host":
        return [pin(heap, nbytes) for heap in map_host_heaps(control, nbytes)]
    if control.size == 1:
        return [torch.empty(nbytes, dtype=torch.uint8, device="cuda")]
    _require_equal_history(control)
    with tempfile.TemporaryDirectory(prefix="tilewire-") as folder, setting_variables(_RENDEZVOUS_VARIABLES):
        name, path = control.exchange("start-up", (f"tilewire-{uuid.uuid4()}", f"{folder}/store"))[0]
        heaps = _map_with_torch(name, dist.FileStore(path, -1), control, nbytes)
        control.exchange("start-up", None)  # nobody needs the store any more
    return heaps


def _require_equal_history(control: Control) -> None:
    counts = control.exchange("start-up", next(_rendezvous_made))
    if COUNTS_RENDEZVOUS and len(set(counts)) > 1:
        raise TilewireError(
            f"torch {torch.__version__} cannot map the heaps of ranks that have made different numbers of "
            f'worlds, here {counts}; make the larger world first, or use link="host"'
        )


def _map_with_torch(name: str, store: dist.Store, control: Control, nbytes: int) -> list[torch.Tensor]:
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
