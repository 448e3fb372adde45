"""Memory and semaphores shared by the processes of one machine.

The memory is an anonymous file: it is not limited by the size of /dev/shm, only the same user can open
it, and it vanishes with the last process however that ends.
"""

import ctypes
import mmap
import os
import time
import weakref

import torch

from tilewire.errors import TilewireError

_libc = ctypes.CDLL(None)
_libc_holding_gil = ctypes.PyDLL(None)  # for calls that never block, where a thread switch costs the most


class SharedMemory:
    """Zero-filled memory whose pages are committed when first touched. It takes over `fd`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        try:
            self.buffer = mmap.mmap(fd, 0)
        except OSError as error:
            message = f"cannot map {os.fstat(fd).st_size:,} bytes of shared memory ({error.strerror})"
            raise TilewireError(f"{message}; lower heap_size or workspace_size") from error
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))

    @classmethod
    def create(cls, nbytes: int) -> "SharedMemory":
        fd = os.memfd_create("tilewire")
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, nbytes)
        return cls(fd)

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(self.buffer, dtype=torch.uint8)


class Semaphore:
    """A POSIX semaphore at an address in shared memory. Posting and taking it orders other memory too."""

    NBYTES = 64

    def __init__(self, address: int) -> None:
        self._handle = ctypes.c_void_p(address)

    def initialise(self) -> None:
        _libc.sem_init(self._handle, 1, 0)

    def post(self) -> None:
        _libc_holding_gil.sem_post(self._handle)

    def take(self, seconds: float) -> bool:
        if _libc_holding_gil.sem_trywait(self._handle) == 0:
            return True
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return bool(_libc.sem_timedwait(self._handle, deadline) == 0)
