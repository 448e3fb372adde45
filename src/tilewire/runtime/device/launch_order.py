"""Keeping the worlds of a process from deadlocking each other.

A kernel that waits for its peers holds its SMs. If two worlds' kernels do not fit on a GPU together, and two
ranks start them in different orders, each holds what the other needs. So a call that does not fit beside
the others follows all that the host has queued, and all later calls follow it. Between two such calls,
kernels run together, and so in any order.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

import torch

from tilewire.runtime.device.base import Hardware
from tilewire.runtime.steps import Action

_HALF_THE_REGISTERS = 1024  # of an SM, for each lane of a warp

_lock = threading.Lock()


def slots_taken(programs: int, warps: int, registers: int, shared_memory: int, hardware: Hardware) -> int:
    """A slot is half an SM. A larger program needs an empty SM, which others may not leave: it takes all."""
    fits_twice = warps * registers <= _HALF_THE_REGISTERS and 2 * shared_memory <= hardware.shared_memory
    return programs if fits_twice else 2 * hardware.sms


class _Queued(NamedTuple):
    stream: Any  # of a world's last call, which follows all its earlier ones
    slots: int  # that the largest of them takes


@dataclass
class _Gpu:
    worlds: set["LaunchOrder"] = field(default_factory=set)
    alone_on: Any = None  # the stream of a call that runs alone, until the next call marks its end
    end: Any = None  # that mark
    following: set["LaunchOrder"] = field(default_factory=set)  # the worlds that have waited for it
    together: dict["LaunchOrder", _Queued] = field(default_factory=dict)  # since then


_gpus: defaultdict[int, _Gpu] = defaultdict(_Gpu)


class LaunchOrder:
    """One world's. `mark(stream)` stands for what a stream holds, and `wait(stream, mark)` follows it."""

    def __init__(
        self, gpu: int, hardware: Hardware, mark: Callable[[Any], Any], wait: Callable[[Any, Any], None]
    ) -> None:
        self._gpu, self._slots, self._mark, self._wait = _gpus[gpu], 2 * hardware.sms, mark, wait
        with _lock:
            self._gpu.worlds.add(self)

    def close(self) -> None:
        with _lock:
            self._gpu.worlds.discard(self)
            self._gpu.following.discard(self)
            self._gpu.together.pop(self, None)

    def in_order(self, launch: Action, slots: int, begins_call: bool) -> Action:
        worlds = self._gpu.worlds

        @wraps(launch, assigned=(), updated=())
        def ordered(tensors: Sequence[torch.Tensor], streams: Sequence[Any]) -> None:
            if len(worlds) > 1:
                with _lock:
                    self._make_room(streams, slots, begins_call)
            launch(tensors, streams)

        return ordered

    def _make_room(self, streams: Sequence[Any], slots: int, begins_call: bool) -> None:
        gpu, current = self._gpu, streams[0]
        if gpu.alone_on is not None and (begins_call or self not in gpu.following):
            gpu.alone_on, gpu.end = None, self._mark(gpu.alone_on)
        marks = [] if self in gpu.following or gpu.end is None else [gpu.end]
        beside = [one for world, one in gpu.together.items() if world is not self and one.stream != current]
        if slots >= self._slots or slots + sum(one.slots for one in beside) > self._slots:
            marks += [self._mark(one.stream) for one in beside]
            gpu.alone_on, gpu.following, gpu.together = current, set(), {}
        elif gpu.alone_on is None:
            earlier = gpu.together.get(self)
            gpu.together[self] = _Queued(current, max(slots, earlier.slots if earlier else 0))
        gpu.following.add(self)
        for mark in marks:
            for stream in set(streams):
                self._wait(stream, mark)
