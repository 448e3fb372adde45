"""The control plane of one machine: a store in shared memory, for host barriers, all-gathers and faults.

Unlike a collective of torch.distributed, a barrier here can be abandoned when a fault appears, can say
who is missing, and opens no socket.
"""

import math
import os
import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewire.errors import WaitTimeout
from tilewire.language import layout
from tilewire.runtime.control.shared_memory import Semaphore, SharedMemory

NO_TIMEOUT = math.inf

_POLL_SECONDS = 0.05
_KERNELS_FIRST_SECONDS = 1.5  # a rank is often late because its kernel is, and that knows the cause
_MESSAGE_BYTES = 1 << 20
_REMEMBERED_CALLS = 8192

# The part that kernels write, so that it alone is pinned for the GPU.
_DEVICE_PART = np.dtype(
    [("abort_flag", "i8", 16), ("reports", "i8", (layout.MAX_RANKS.value, layout.REPORT_WORDS.value))]
)
DEVICE_PART_BYTES = 1 << 16

_SLOT = np.dtype(
    [
        ("semaphore", "u1", Semaphore.NBYTES),
        ("pid", "i8"),
        ("has_left", "i8"),  # from its last barrier, before the others came
        ("barriers", "i8"),  # how many this rank has come to
        ("progress", "i8", 2),  # launches and calls finished before the barrier that it is at, or -1
        ("topic", "S256"),
        ("failure", "u1", 1 << 16),  # a pickled exception
        ("failure_length", "i8"),
        ("lengths", "i8", 2),  # by the parity of the barrier: a rank is at most one ahead of the slowest
        ("messages", "u1", (2, _MESSAGE_BYTES)),
        ("signatures", "i8", _REMEMBERED_CALLS),
        ("descriptions", "S256", _REMEMBERED_CALLS),
    ],
    align=True,
)


class Progress(NamedTuple):
    """How far a rank has got through the calls that all ranks make in the same order."""

    launches: int
    operations: int

    def __str__(self) -> str:
        return f"{self.launches} launches and {self.operations} operations"

    def exceeds(self, other: "Progress") -> bool:
        return self.launches > other.launches or self.operations > other.operations


def create_shm_store(ranks: int) -> SharedMemory:
    memory = SharedMemory.create(DEVICE_PART_BYTES + ranks * _SLOT.itemsize)
    for semaphore in _semaphores(memory, ranks):
        semaphore.initialise()
    return memory


def has_started(memory: SharedMemory, rank: int) -> bool:
    return bool(np.frombuffer(memory.buffer, _SLOT, rank + 1, DEVICE_PART_BYTES)["pid"][rank])


def _semaphores(memory: SharedMemory, ranks: int) -> list[Semaphore]:
    return [Semaphore(memory.address + DEVICE_PART_BYTES + rank * _SLOT.itemsize) for rank in range(ranks)]


class ShmStore:
    """One rank's view of the store."""

    def __init__(self, memory: SharedMemory, rank: int, size: int) -> None:
        self.memory, self.rank, self.size = memory, rank, size
        device_part = np.frombuffer(memory.buffer, _DEVICE_PART, 1)
        self.abort_flag = device_part["abort_flag"][0, :1]
        self.reports = device_part["reports"][0, :size]
        slots = np.frombuffer(memory.buffer, _SLOT, size, DEVICE_PART_BYTES)
        self._slots = {name: slots[name] for name in _SLOT.names or ()}
        self._semaphores = _semaphores(memory, size)
        self._barriers = self._described = 0
        self._slots["pid"][rank] = os.getpid()

    def pids(self) -> list[int]:
        """Zero for a rank that has not started, or has left."""
        return [
            0 if gone else int(pid)
            for pid, gone in zip(self._slots["pid"], self._slots["has_left"], strict=True)
        ]

    def leave(self) -> None:
        """Stay counted at the barrier that this rank has given up waiting in."""
        self._slots["has_left"][self.rank] = 1

    def exchange(
        self,
        topic: str,
        value: Any,
        *,
        timeout: float,
        check: Callable[[], None],
        progress: Progress | None = None,
    ) -> list[tuple[str, Any]]:
        """Every rank's topic and value. `check` is called while waiting, and raises to give up."""
        self._slots["topic"][self.rank] = topic.encode()
        self._slots["progress"][self.rank] = progress or (-1, -1)
        lengths, messages = self._slots["lengths"], self._slots["messages"]
        unsent = np.frombuffer(pickle.dumps((topic, value)), np.uint8)
        received = [bytearray() for _ in range(self.size)]
        while True:
            parity = self._barriers % 2
            lengths[self.rank, parity] = len(unsent)
            part, unsent = unsent[:_MESSAGE_BYTES], unsent[_MESSAGE_BYTES:]
            messages[self.rank, parity, : len(part)] = part
            self._barrier(topic, timeout, check)
            remaining = lengths[:, parity].tolist()
            for rank, length in enumerate(remaining):
                received[rank] += messages[rank, parity, :length].data
            if max(remaining) <= _MESSAGE_BYTES:
                return [pickle.loads(message) for message in received]

    def _barrier(self, topic: str, timeout: float, check: Callable[[], None]) -> None:
        """Every rank posts rank 0's semaphore, and rank 0 then posts all the others'."""
        self._barriers += 1
        self._slots["barriers"][self.rank] = self._barriers
        deadline = time.monotonic() + timeout + _KERNELS_FIRST_SECONDS
        if self.rank != 0:
            self._semaphores[0].post()
        for _ in range(self.size - 1 if self.rank == 0 else 1):
            while not self._semaphores[self.rank].take(_POLL_SECONDS):
                check()
                missing = np.flatnonzero(self._slots["barriers"] < self._barriers).tolist()
                if not missing and self._slots["has_left"][0]:  # nobody will post
                    return
                if missing and time.monotonic() > deadline:
                    raise WaitTimeout(
                        f"rank {self.rank} waited {timeout:g} s in {topic}, which "
                        f"{name_ranks(missing)} did not reach"
                    )
        if self.rank == 0:
            for semaphore in self._semaphores[1:]:
                semaphore.post()

    def waiting_ahead(self, of: int) -> list[tuple[int, str, Progress]]:
        """The rank, topic and progress of each peer at a barrier that rank `of` has not come to."""
        barriers = int(self._slots["barriers"][of])
        ahead = [
            (
                rank,
                self._slots["topic"][rank].decode(errors="replace"),
                Progress(*self._slots["progress"][rank].tolist()),
            )
            for rank in np.flatnonzero(self._slots["barriers"] > barriers).tolist()
        ]
        # They can only have moved on, while we read, if that rank has joined them.
        return ahead if barriers == self._slots["barriers"][of] else []

    def begun(self, rank: int) -> Progress:
        """What `rank` had begun when one of its kernels last waited for long."""
        return Progress(*self.reports[rank, layout.BEGUN.value :][:2].tolist())

    def post_failure(self, error: Exception) -> None:
        """Publish this rank's first failure, and set the abort flag."""
        if not self._slots["failure_length"][self.rank]:
            pickled = pickle.dumps(type(error)(str(error)[:8192]))
            self._slots["failure"][self.rank, : len(pickled)] = np.frombuffer(pickled, np.uint8)
            self._slots["failure_length"][self.rank] = len(pickled)
        self.abort_flag[0] = 1

    def failures(self) -> list[Exception]:
        posted = zip(self._slots["failure"], self._slots["failure_length"], strict=True)
        return [pickle.loads(pickled[:length].tobytes()) for pickled, length in posted if length]

    def remember_call(self, signature: int, description: str) -> None:
        """Kernels compare calls by signature; this lets any rank put a mismatch into words."""
        slot = self._described % _REMEMBERED_CALLS
        self._slots["signatures"][self.rank, slot] = signature
        self._slots["descriptions"][self.rank, slot] = description.encode()
        self._described += 1

    def recall_call(self, rank: int, signature: int) -> str:
        for slot in np.flatnonzero(self._slots["signatures"][rank] == signature):
            return str(self._slots["descriptions"][rank, slot].decode(errors="replace"))
        return f"an operation with signature {signature:#x}"


def signature_of(call: str) -> int:
    """31 bits of a call's description, and never 0, for kernels to compare."""
    return zlib.crc32(call.encode()) >> 2 | 1 << 30


def name_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
