"""The control plane between nodes: a thread that compares each node's calls, and carries barriers and faults.

Each rank talks to the ranks that have its local rank on the other nodes. Their threads exchange entries in
lockstep over gloo, ten times a second and at once for a caller who waits. So a call is checked without the
host waiting for it, and a process that dies is noticed by its closed connection.
"""

import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from tilewire.errors import MismatchError, RankFailure, TilewireError, WaitTimeout
from tilewire.runtime.control.node import CLOSE, Control, left_early
from tilewire.runtime.control.shm_store import name_ranks
from tilewire.runtime.control.watchdog import never_exit_cleanly

_PERIOD_SECONDS = 0.1
_SHORTEST_SILENCE_SECONDS = 10.0  # a healthy process may keep this thread from the GIL for a while
_FLUSH_SECONDS = 5.0
_LENGTH, _BODY = range(2)  # gloo's tags


@dataclass
class _Entry:
    topic: str
    timeout: float
    made: float
    answered: threading.Event | None = None  # if the caller waits
    values: tuple[Any, ...] = ()


class InternodeControl:
    """`group` joins one rank of each node, and `control` is that of this rank's node."""

    def __init__(self, group: Any, control: Control) -> None:
        self.on_fault: Callable[[], None] = lambda: None
        self._group, self._control = group, control
        self._ranks = [node * control.size + control.rank for node in range(group.size())]
        self._silence = timedelta(seconds=max(control.timeout, _SHORTEST_SILENCE_SECONDS))
        self._unsent: deque[tuple[str, Any]] = deque()
        self._unsettled: deque[_Entry] = deque()
        self._received: list[deque[tuple[str, Any]]] = [deque() for _ in self._ranks]
        self._last_settled, self._closed = -math.inf, False
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="tilewire-internode", daemon=True)
        self._thread.start()

    def record(self, topic: str, timeout: float | None = None) -> None:
        """Note a call without waiting. If another node makes a different one, that becomes a fault."""
        self._add(_Entry(topic, timeout or self._control.timeout, time.monotonic()), None)

    def exchange(self, topic: str, value: Any, timeout: float | None = None) -> tuple[Any, ...]:
        """Every node's `value`. All must come with the same `topic`, though they need not wait."""
        answered = threading.Event()
        entry = _Entry(topic, timeout or self._control.timeout, time.monotonic(), answered)
        self._add(entry, value)
        self._hurry.set()
        while not answered.wait(_PERIOD_SECONDS / 2):
            self._control.raise_if_failed()
        return entry.values

    def finish(self) -> None:
        """After the closing barrier or a fault, let the thread tell the other nodes and end."""
        self._hurry.set()
        self._thread.join(_FLUSH_SECONDS)
        # NCCL's abort returns only once its CUDA graphs are freed. If that is as Python shuts down, the
        # thread's return kills the process by SIGABRT.
        if self._thread.is_alive() and self._control.failed:
            never_exit_cleanly(self._control.fault())

    def _add(self, entry: _Entry, value: Any) -> None:
        self._unsettled.append(entry)
        self._unsent.append((entry.topic, value))

    def _serve(self) -> None:
        control = self._control
        try:
            while not self._closed and self._exchange_entries():
                self._settle()
                if not (self._closed or (self._unsettled and self._unsettled[-1].answered)):
                    self._hurry.wait(_PERIOD_SECONDS)
                self._hurry.clear()
        except Exception as error:  # whatever ends this thread must end the world, or callers would hang
            if not control.failed:
                control.shm.post_failure(error if isinstance(error, TilewireError) else TilewireError(error))
        if not self._closed:
            self.on_fault()

    def _exchange_entries(self) -> bool:
        """Raises another node's fault, and returns False after telling them of this node's."""
        fault = self._control.fault() if self._control.failed else None
        messages = self._swap(([self._unsent.popleft() for _ in range(len(self._unsent))], fault))
        if fault:
            return False
        for node, (entries, theirs) in enumerate(messages):
            if theirs:
                raise type(theirs)(f"on {self._name(node)}, which it numbers from 0: {theirs}")
            self._received[node].extend(entries)
        return True

    def _settle(self) -> None:
        while all(self._received):
            topics, values = zip(*(received.popleft() for received in self._received), strict=True)
            if len(set(topics)) > 1:
                raise self._disagreement(topics)
            entry, self._last_settled = self._unsettled.popleft(), time.monotonic()
            if entry.answered:
                entry.values, self._closed = values, entry.topic == CLOSE
                entry.answered.set()
        me = self._group.rank()
        if self._received[me] and not self._control.failed:
            entry = self._unsettled[0]
            if time.monotonic() > max(entry.made, self._last_settled) + entry.timeout:
                late = [
                    rank for rank, received in zip(self._ranks, self._received, strict=True) if not received
                ]
                # The other nodes hear of it in the next round.
                self._control.shm.post_failure(
                    WaitTimeout(
                        f"waited {entry.timeout:g} s in {entry.topic}, which the world's "
                        f"{name_ranks(late)} did not reach"
                    )
                )

    def _disagreement(self, topics: tuple[str, ...]) -> TilewireError:
        if CLOSE in topics:
            waiter = next(node for node, topic in enumerate(topics) if topic != CLOSE)
            return left_early(self._ranks[topics.index(CLOSE)], self._ranks[waiter], topics[waiter])
        sides = (f"  rank {rank}: {topic}" for rank, topic in zip(self._ranks, topics, strict=True))
        return MismatchError("\n".join(["nodes make different calls:", *sides]))

    def _swap(self, message: Any) -> list[Any]:
        """Point to point, so that a failure has a name."""
        group, messages, sends = self._group, [message] * len(self._ranks), []
        others = [node for node in range(group.size()) if node != group.rank()]
        body = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for node in others:
            with self._talking_to(node):
                sends.append((node, group.send([torch.tensor([len(body)])], node, _LENGTH)))
                sends.append((node, group.send([body], node, _BODY)))
        for node in others:
            with self._talking_to(node):
                length = torch.zeros(1, dtype=torch.int64)
                group.recv([length], node, _LENGTH).wait(self._silence)
                theirs = torch.empty(int(length), dtype=torch.uint8)
                group.recv([theirs], node, _BODY).wait(self._silence)
            messages[node] = pickle.loads(theirs.numpy().data)
        for node, send in sends:
            with self._talking_to(node):
                send.wait(self._silence)
        return messages

    @contextmanager
    def _talking_to(self, node: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankFailure(
                f"lost rank {self._ranks[node]}, on {self._name(node)}: it died, or was silent for "
                f"{self._silence.total_seconds():g} s"
            ) from error

    def _name(self, node: int) -> str:
        size = self._control.size
        return f"node {node}, with {name_ranks(list(range(node * size, (node + 1) * size)))}"
