"""Giving a GPU rank its heap, and a tensor on every peer's."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewire.errors import TilewireError
from tilewire.runtime.control.fd_passing import gather_fds, share_memory
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shared_memory import SharedMemory
from tilewire.runtime.device.base import NO_PEER_ACCESS
from tilewire.runtime.device.torch_mapping import map_with_torch
from tilewire.runtime.device.virtual_memory import GpuMemory

_PORTABLE_AND_MAPPED = 3
_SHOW_ALL_GPUS = f"make all of the node's GPUs visible to every rank, or {NO_PEER_ACCESS}"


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
        return _map_host_memory(control, nbytes)
    if control.size == 1:
        return [torch.empty(nbytes, dtype=torch.uint8, device="cuda")]
    return map_with_torch(control, nbytes) if torch.version.hip else _map_gpu_memory(control, nbytes)


def _map_host_memory(control: Control, nbytes: int) -> list[torch.Tensor]:
    memory = SharedMemory.create(nbytes)
    own = pin(memory, nbytes)  # before any peer does, as a page lies on the socket that first touches it
    return [own if heap is memory else pin(heap, nbytes) for heap in share_memory(control, memory)]


def _map_gpu_memory(control: Control, nbytes: int) -> list[torch.Tensor]:
    index = torch.cuda.current_device()
    with _explained(f"rank {control.rank} cannot allocate a heap of {nbytes:,} bytes", "lower heap_size"):
        own = GpuMemory.create(nbytes, index)
    fds = {control.rank: own.export()}
    try:
        fds |= gather_fds(control, fds[control.rank])
        heaps = []
        for rank in range(control.size):
            with _explained(f"rank {control.rank} cannot map the heap of rank {rank}", _SHOW_ALL_GPUS):
                memory = own if rank == control.rank else GpuMemory.from_fd(fds[rank], own.nbytes)
                heaps.append(memory.map(index)[:nbytes])
        return heaps
    finally:
        for fd in fds.values():
            os.close(fd)


@contextmanager
def _explained(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except TilewireError as error:
        raise TilewireError(f"{failure} ({error}); {remedy}") from error
