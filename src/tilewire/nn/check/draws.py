"""Finding the stretches of a forward pass in which random numbers are drawn only for shards."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

from torch import nn

from tilewire.nn.check.trace import Event, Trace, Value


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
