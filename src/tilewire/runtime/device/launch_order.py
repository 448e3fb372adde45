"""Keeping the worlds of a process from deadlocking each other.

A kernel that waits for its peers holds its SMs. If two worlds' kernels do not fit on a GPU together, and two
ranks start them in different orders, each holds what the other needs. So such kernels run in the order in
which the host queued them. Those that fit together run together, and so in any order.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch

from tilewire.runtime.device.base import Hardware
from tilewire.runtime.steps import Action

_HALF_THE_REGISTERS = 1024  # of an SM, for each lane of a warp

_worlds_by_gpu: defaultdict[int, set["LaunchOrder"]] = defaultdict(set)
_lock = threading.Lock()


def slots_taken(programs: int, warps: int, registers: int, shared_memory: int, hardware: Hardware) -> int:
    """A slot is half an SM. A larger program needs an empty SM, which others may not leave: it takes all."""
    fits_twice = warps * registers <= _HALF_THE_REGISTERS and 2 * shared_memory <= hardware.shared_memory
    return programs if fits_twice else 2 * hardware.sms


class _Queued(NamedTuple):
    stream: Any  # of a world's last call, which follows all its earlier ones
    slots: int  # that the largest of them takes


class LaunchOrder:
    """One world's. `wait(stream, other)` makes a stream wait for what another holds."""

    def __init__(self, gpu: int, hardware: Hardware, wait: Callable[[Any, Any], None]) -> None:
        self._worlds, self._slots, self._wait = _worlds_by_gpu[gpu], 2 * hardware.sms, wait
        self._beside: dict[LaunchOrder, _Queued] = {}  # the other worlds' calls that ours do not yet follow
        with _lock:
            self._worlds.add(self)

    def close(self) -> None:
        with _lock:
            self._worlds.discard(self)
            for other in self._worlds:
                other._beside.pop(self, None)

    def in_order(self, launch: Action, slots: int) -> Action:
        worlds = self._worlds

        @wraps(launch, assigned=(), updated=())
        def ordered(tensors: Sequence[torch.Tensor], streams: Sequence[Any]) -> None:
            if len(worlds) > 1:
                with _lock:
                    self._make_room(streams, slots)
            launch(tensors, streams)

        return ordered

    def _make_room(self, streams: Sequence[Any], slots: int) -> None:
        current = streams[0]
        beside = {world: queued for world, queued in self._beside.items() if queued.stream != current}
        if slots + sum(queued.slots for queued in beside.values()) > self._slots:
            for queued in beside.values():
                for stream in set(streams):
                    self._wait(stream, queued.stream)
            beside = {}
        self._beside = beside
        for other in self._worlds - {self}:
            earlier = other._beside.get(self)
            other._beside[self] = _Queued(current, max(slots, earlier.slots if earlier else 0))
