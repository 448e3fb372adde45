"""Random draws that differ between ranks for shards, and stay alike for whole tensors.

All ranks' generators are in the same state. For a stretch of the forward pass in which only shards are drawn
for, each rank seeds its generator differently, and afterwards puts the common state back. A stretch lies
between two events: modules being entered or left.
"""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor, nn

from tilewire.nn._replicas import generators
from tilewire.nn._trace import Event, Trace, Value
from tilewire.runtime import World


@dataclass
class Draws:
    """The events after which the traces so far drew random numbers."""

    for_shards: set[Event] = field(default_factory=set)
    for_whole: set[Event] = field(default_factory=set)

    def learn(self, trace: Trace, slices: Collection[Value]) -> None:
        for value in trace.root.values():
            if value.draws:
                differs = value.is_shard or value in slices
                (self.for_shards if differs else self.for_whole).add(trace.events[value.event - 1])

    def forks_after(self, event: Event) -> bool:
        return event in self.for_shards and event not in self.for_whole

    def ends_of_stretches(self, trace: Trace) -> set[nn.Module]:
        return {m for pair in pairwise(trace.events) if self.forks_after(pair[0]) for m, _ in pair}


class _Thread(threading.local):
    common: tuple[object, torch.Generator, Tensor] | None = None


_thread = _Thread()


@torch.compiler.disable
def fork(world: World) -> None:
    """The seed is a common draw, so a checkpoint that restores the generators gets it again."""
    if world.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    seed, generator = int(torch.randint(1 << 62, (), device="cpu")), generators(world)[-1]
    _thread.common = (_pass(), generator, generator.get_state())
    generator.manual_seed(seed + world.rank)


@torch.compiler.disable
def join() -> None:
    if _thread.common is not None:
        (forked_in, generator, state), _thread.common = _thread.common, None
        if forked_in == _pass():  # otherwise a checkpoint has stopped early, and has restored the state
            generator.set_state(state)


def _pass() -> object:
    node = torch._C._current_autograd_node()
    return node and node._sequence_nr()
