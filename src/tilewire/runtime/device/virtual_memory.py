"""GPU memory that other processes can map, through the virtual memory calls of NVIDIA's driver.

The driver keeps the memory for as long as any process has a handle, a file descriptor or a mapping of it.
"""

import weakref
from contextlib import ExitStack
from typing import Any

import torch

from tilewire.runtime.device.cuda_driver import call, driver


def _by_fd() -> Any:
    return driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _on_gpu(description: Any, index: int) -> Any:
    description.location.type = driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = index
    return description


class GpuMemory:
    """A handle on physical memory."""

    def __init__(self, handle: Any, nbytes: int) -> None:
        self._handle, self.nbytes = handle, nbytes
        weakref.finalize(self, call, "cuMemRelease", handle).atexit = False

    @classmethod
    def create(cls, nbytes: int, index: int) -> "GpuMemory":
        """At least `nbytes`, on the GPU of that index."""
        properties = _on_gpu(driver().CUmemAllocationProp(), index)
        properties.type = driver().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _by_fd()
        recommended = driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        nbytes += -nbytes % call("cuMemGetAllocationGranularity", properties, recommended)
        return cls(call("cuMemCreate", nbytes, properties, 0), nbytes)

    @classmethod
    def from_fd(cls, fd: int, nbytes: int) -> "GpuMemory":
        return cls(call("cuMemImportFromShareableHandle", fd, _by_fd()), nbytes)

    def export(self) -> int:
        """A new file descriptor, which the caller owns."""
        return int(call("cuMemExportToShareableHandle", self._handle, _by_fd(), 0))

    def map(self, index: int) -> torch.Tensor:
        """A tensor of the GPU of that index, wherever the memory lies. The mapping lasts as long as it."""
        access = _on_gpu(driver().CUmemAccessDesc(), index)
        access.flags = driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with ExitStack() as undo:
            address = int(call("cuMemAddressReserve", self.nbytes, 0, 0, 0))
            undo.callback(call, "cuMemAddressFree", address, self.nbytes)
            call("cuMemMap", address, self.nbytes, 0, self._handle, 0)
            undo.callback(call, "cuMemUnmap", address, self.nbytes)
            call("cuMemSetAccess", address, self.nbytes, [access], 1)
            undo.callback(torch.cuda.synchronize, index)  # unlike cudaFree, unmapping waits for no kernel
            # `torch.as_tensor` would ask whose the address is, and copy a peer's memory to this GPU.
            device = torch.device("cuda", index)
            storage = torch._C._construct_storage_from_data_pointer(address, device, self.nbytes)
            weakref.finalize(storage, undo.pop_all().close).atexit = False
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
