"""The control plane of one machine: a board in shared memory where ranks meet and post faults.

Unlike a collective of torch.distributed, a meeting here can be abandoned when a fault appears, can say
who is missing, and opens no socket.
"""

import math
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewire.errors import WaitTimeout
from tilewire.language import _layout as layout
from tilewire.runtime._shared import Semaphore, SharedMemory

NO_TIMEOUT = math.inf

_POLL_SECONDS = 0.05
_KERNELS_FIRST_SECONDS = 1.5  # a rank is often late because its kernel is, and that knows the cause
_MESSAGE_BYTES = 1 << 20
_REMEMBERED_CALLS = 8192

# The part that kernels write, so that it alone is pinned for the GPU.
_DEVICE_PART = np.dtype(
    [("alarm", "i8", 16), ("reports", "i8", (layout.MAX_RANKS.value, layout.REPORT_WORDS.value))]
)
DEVICE_PART_BYTES = 1 << 16

_SEAT = np.dtype(
    [
        ("bell", "u1", Semaphore.NBYTES),
        ("pid", "i8"),
        ("has_left", "i8"),  # from its last meeting, before the others came
        ("meetings", "i8"),  # how many this rank has come to
        ("progress", "i8"),  # launches and calls finished before the meeting that it is at, or -1
        ("topic", "S256"),
        ("failure", "u1", 1 << 16),  # a pickled exception
        ("failure_length", "i8"),
        ("lengths", "i8", 2),  # by the parity of the meeting: a rank is at most one ahead of the slowest
        ("messages", "u1", (2, _MESSAGE_BYTES)),
        ("signatures", "i8", _REMEMBERED_CALLS),
        ("descriptions", "S256", _REMEMBERED_CALLS),
    ],
    align=True,
)


def create_board(ranks: int) -> SharedMemory:
    memory = SharedMemory.create(DEVICE_PART_BYTES + ranks * _SEAT.itemsize)
    for bell in _bells(memory, ranks):
        bell.initialise()
    return memory


def has_started(memory: SharedMemory, rank: int) -> bool:
    return bool(np.frombuffer(memory.buffer, _SEAT, rank + 1, DEVICE_PART_BYTES)["pid"][rank])


def _bells(memory: SharedMemory, ranks: int) -> list[Semaphore]:
    return [Semaphore(memory.address + DEVICE_PART_BYTES + rank * _SEAT.itemsize) for rank in range(ranks)]


class Board:
    """One rank's view of the board."""

    def __init__(self, memory: SharedMemory, rank: int, size: int) -> None:
        self.memory, self.rank, self.size = memory, rank, size
        device_part = np.frombuffer(memory.buffer, _DEVICE_PART, 1)
        self.alarm = device_part["alarm"][0, :1]
        self.reports = device_part["reports"][0, :size]
        seats = np.frombuffer(memory.buffer, _SEAT, size, DEVICE_PART_BYTES)
        self._seats = {name: seats[name] for name in _SEAT.names or ()}
        self._bells = _bells(memory, size)
        self._meetings = self._described = 0
        self._seats["pid"][rank] = os.getpid()

    def pids(self) -> list[int]:
        """Zero for a rank that has not started, or has taken its leave."""
        return [
            0 if gone else int(pid)
            for pid, gone in zip(self._seats["pid"], self._seats["has_left"], strict=True)
        ]

    def take_leave(self) -> None:
        """Stay counted at the meeting that this rank has given up waiting in."""
        self._seats["has_left"][self.rank] = 1

    def exchange(
        self, topic: str, value: Any, *, timeout: float, check: Callable[[], None], progress: int = -1
    ) -> list[tuple[str, Any]]:
        """Every rank's topic and value. `check` is called while waiting, and raises to give up."""
        self._seats["topic"][self.rank] = topic.encode()
        self._seats["progress"][self.rank] = progress
        lengths, messages = self._seats["lengths"], self._seats["messages"]
        unsent = np.frombuffer(pickle.dumps((topic, value)), np.uint8)
        received = [bytearray() for _ in range(self.size)]
        while True:
            parity = self._meetings % 2
            lengths[self.rank, parity] = len(unsent)
            part, unsent = unsent[:_MESSAGE_BYTES], unsent[_MESSAGE_BYTES:]
            messages[self.rank, parity, : len(part)] = part
            self._meet(topic, timeout, check)
            remaining = lengths[:, parity].tolist()
            for rank, length in enumerate(remaining):
                received[rank] += messages[rank, parity, :length].data
            if max(remaining) <= _MESSAGE_BYTES:
                return [pickle.loads(message) for message in received]

    def _meet(self, topic: str, timeout: float, check: Callable[[], None]) -> None:
        """Everyone rings rank 0, which rings everyone back."""
        self._meetings += 1
        self._seats["meetings"][self.rank] = self._meetings
        deadline = time.monotonic() + timeout + _KERNELS_FIRST_SECONDS
        if self.rank != 0:
            self._bells[0].post()
        for _ in range(self.size - 1 if self.rank == 0 else 1):
            while not self._bells[self.rank].take(_POLL_SECONDS):
                check()
                missing = np.flatnonzero(self._seats["meetings"] < self._meetings).tolist()
                if not missing and self._seats["has_left"][0]:  # nobody will ring
                    return
                if missing and time.monotonic() > deadline:
                    raise WaitTimeout(
                        f"rank {self.rank} waited {timeout:g} s in {topic}, which "
                        f"{name_ranks(missing)} did not reach"
                    )
        if self.rank == 0:
            for bell in self._bells[1:]:
                bell.post()

    def waiting_ahead(self, of: int) -> list[tuple[int, str, int]]:
        """The rank, topic and progress of each peer at a meeting that rank `of` has not come to."""
        meetings = int(self._seats["meetings"][of])
        ahead = [
            (rank, self._seats["topic"][rank].decode(errors="replace"), int(self._seats["progress"][rank]))
            for rank in np.flatnonzero(self._seats["meetings"] > meetings).tolist()
        ]
        # They can only have moved on, while we read, if that rank has joined them.
        return ahead if meetings == self._seats["meetings"][of] else []

    def post_failure(self, error: Exception) -> None:
        """Publish this rank's first failure, and raise the alarm."""
        if not self._seats["failure_length"][self.rank]:
            pickled = pickle.dumps(type(error)(str(error)[:8192]))
            self._seats["failure"][self.rank, : len(pickled)] = np.frombuffer(pickled, np.uint8)
            self._seats["failure_length"][self.rank] = len(pickled)
        self.alarm[0] = 1

    def failures(self) -> list[Exception]:
        posted = zip(self._seats["failure"], self._seats["failure_length"], strict=True)
        return [pickle.loads(pickled[:length].tobytes()) for pickled, length in posted if length]

    def remember_call(self, signature: int, description: str) -> None:
        """Kernels compare calls by signature; this lets any rank put a mismatch into words."""
        slot = self._described % _REMEMBERED_CALLS
        self._seats["signatures"][self.rank, slot] = signature
        self._seats["descriptions"][self.rank, slot] = description.encode()
        self._described += 1

    def recall_call(self, rank: int, signature: int) -> str:
        for slot in np.flatnonzero(self._seats["signatures"][rank] == signature):
            return str(self._seats["descriptions"][rank, slot].decode(errors="replace"))
        return f"an operation with signature {signature:#x}"


def name_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
