"""The memory that the ranks' checkers share: for each rank, its state and the history of its heap."""

import fcntl
import mmap

import numpy as np

from tilewire.interpreter.checker.clocks import Clock
from tilewire.interpreter.checker.history import History

RANK_STATE = np.dtype(
    [
        ("progress", "i8"),  # grows whenever the rank may have written something
        ("stuck_at", "i8"),  # the sum of all ranks' progress, when it last saw that it could not run
        ("barriers", "i8"),  # how many its host has entered
        ("forgotten", "i8"),  # the last barrier that emptied its heap's history
        ("waits", f"S{1 << 13}"),  # what its programs were waiting for, when it was stuck
        ("sites", "u1", 1 << 22),  # descriptions of places in the source, each ending in a zero byte
    ]
)
_LONGEST_SITE = 1 << 12


def shadow_size(ranks: int) -> int:
    return ranks * (RANK_STATE.itemsize + History.NBYTES)


class Shadow:
    def __init__(self, memory: mmap.mmap, fd: int, rank: int, ranks: int) -> None:
        self.states = np.frombuffer(memory, RANK_STATE, ranks)
        start = ranks * RANK_STATE.itemsize
        self.histories = [History(memory, start + owner * History.NBYTES, ranks) for owner in range(ranks)]
        self._fd, self._rank, self._sites_end = fd, rank, 1

    def lock(self, first: int, last: int) -> None:
        """Take the histories of these ranks. The system frees the locks of a process that dies."""
        fcntl.lockf(self._fd, fcntl.LOCK_EX, last - first + 1, first)

    def unlock(self) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def forget_before(self, clock: Clock) -> None:
        """The first to leave a barrier does it for all, so that no rank goes on before it is done."""
        self.lock(0, len(self.histories) - 1)
        try:
            forgotten, barrier = self.states["forgotten"], self.states["barriers"][self._rank]
            for owner in (forgotten < barrier).nonzero()[0]:
                self.histories[owner].forget_before(clock)
                forgotten[owner] = barrier
        finally:
            self.unlock()

    def publish_site(self, text: str) -> int:
        """A number from which any rank gets `text` back; or the empty text, once there is no room."""
        sites, start = self.states["sites"][self._rank], self._sites_end
        encoded = np.frombuffer(text.encode()[: _LONGEST_SITE - 1], np.uint8)
        if start + _LONGEST_SITE > sites.size:
            return 0
        sites[start : start + encoded.size] = encoded
        self._sites_end += encoded.size + 1
        return start

    def site(self, rank: int, number: int) -> str:
        text: bytes = self.states["sites"][rank, number : number + _LONGEST_SITE].tobytes()
        return text.partition(b"\0")[0].decode(errors="replace")
