# mypy: allow-untyped-defs, allow-incomplete-defs
"""The timer. It counts the work, and nothing that it does itself to make the count fair.

On a GPU, each repetition empties the L2 cache and queues a kernel that holds the stream. The work is queued
behind that, between two events. Once every rank has queued everything the hosts open the gates, and a
barrier on the device releases all ranks together. So no launch delay, barrier or flush is counted.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl

from tilewire.language import barrier, layout
from tilewire.language.memory import pointee
from tilewire.language.target import atomic_load, clock, nap, uniform
from tilewire.runtime.measure.group import Group
from tilewire.runtime.settings import whole_number

# Work that waits for the device while it is being queued would never reach the gate.
_LONGEST_HOLD_NS = tl.constexpr(500_000_000)
_FLUSH_MULTIPLE = 3  # of the L2 cache's size

Phases = dict[str, tuple[float, float]]
Sample = tuple[float, Phases]


@triton.jit(do_not_specialize=["opening"])
def tilewire_local_hold(peers, opening: tl.int64):
    gate = pointee(peers, layout.REPORT) + layout.GATE
    deadline = uniform(clock()) + _LONGEST_HOLD_NS
    while (uniform(atomic_load(gate, True, "relaxed", "sys")) < opening) & (uniform(clock()) < deadline):
        nap()
    barrier(peers)


@dataclass(frozen=True)
class Timing:
    """What `tw.do_bench` returns. `samples` has each repetition's slowest rank, in milliseconds."""

    samples: tuple[float, ...]
    # For each repetition, on that same rank: when each phase began and ended, from the repetition's start.
    _phases: tuple[Phases, ...] = field(default=(), repr=False)
    _escaped: bool = field(default=False, repr=False)  # from the hold, so that launch delays were counted

    @property
    def ms(self) -> float:
        """The median repetition. Of an even number it is the lower middle one, so it really happened."""
        return statistics.median_low(self.samples)

    @property
    def min_ms(self) -> float:
        """The fastest repetition."""
        return min(self.samples)

    @property
    def max_ms(self) -> float:
        """The slowest repetition."""
        return max(self.samples)


class Stopwatch:
    """The timestamps of one repetition on one rank."""

    def __init__(self, world: Group) -> None:
        self._device, self._on_gpu = world._launcher.device, world.mode != "cpu"
        self._phases: dict[str, tuple[Any, Any]] = {}

    def stamp(self) -> Any:
        if self._on_gpu:
            return self._device.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        self._device.settle()
        return time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Give the work queued on the current stream within the block timestamps of its own."""
        with self.labelled(name):
            start = self.stamp()
            yield
            self._phases[name] = start, self.stamp()

    def labelled(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, by which a profiler names the launches within it."""
        return torch.cuda.nvtx.range("{}", name) if self._on_gpu else nullcontext()

    def read(self, start: Any, end: Any) -> Sample:
        def since_start(stamp: Any) -> float:
            return float(start.elapsed_time(stamp) if self._on_gpu else (stamp - start) * 1e3)

        return since_start(end), {
            name: (since_start(a), since_start(b)) for name, (a, b) in self._phases.items()
        }


Contender = Callable[[Stopwatch], Any]


class _Runner:
    """Runs single repetitions."""

    def __init__(self, world: Group, setup: Callable[[], Any] | None) -> None:
        self._world, self._setup = world, setup
        self._gate = world._launcher.control.shm.reports[world._launcher.rank, layout.GATE.value :]
        self.unholdable: set[Contender] = set()
        self._flush = None
        if world.mode != "cpu":
            cache_bytes = torch.cuda.get_device_properties(world.device).L2_cache_size
            share = _FLUSH_MULTIPLE * cache_bytes // world._launcher.hardware.ranks_per_card
            self._flush = torch.zeros(share // 4, dtype=torch.float32, device=world.device)

    def warm_up(self, contender: Contender) -> None:
        if self._setup:
            self._setup()
        contender(Stopwatch(self._world))

    def time(self, contender: Contender) -> Sample:
        world, watch = self._world, Stopwatch(self._world)
        if self._setup:
            self._setup()
        held = self._flush is not None and contender not in self.unholdable
        if self._flush is not None:
            self._flush.sum()  # reading leaves no dirty lines for the work to write back
        if held:
            world._launch_uncounted(tilewire_local_hold, world._launcher.table, int(self._gate[0]) + 1)
        else:
            world._sync_and_gather("do_bench()", None)
        start = watch.stamp()
        contender(watch)
        world._launcher.begin()  # an operation left on another stream, as by async_op=True, counts too
        end = watch.stamp()
        if held:
            escaped = any(world._exchange("do_bench()", start.query()))
            self._gate[0] += 1
            if escaped:
                self.unholdable.add(contender)
                return self.time(contender)
        world._launcher.device.synchronize()
        return max(world._sync_and_gather("do_bench()", watch.read(start, end)), key=lambda side: side[0])


def compare_times(
    contenders: Mapping[str, Contender],
    world: Group,
    *,
    setup: Callable[[], Any] | None = None,
    warmup: int,
    repeat: int,
) -> dict[str, Timing]:
    """Time the contenders in alternation, so that a drifting clock speed favours none of them."""
    warmup, repeat = whole_number("warmup", warmup, 0), whole_number("repeat", repeat, 1)
    runner = _Runner(world, setup)
    # A GPU cannot load a kernel behind a held stream, so there the work always runs once first.
    for _ in range(warmup if world.mode == "cpu" else max(warmup, 1)):
        for contender in contenders.values():
            runner.warm_up(contender)
    world._sync_and_gather("do_bench()", None)
    taken: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(repeat):
        for name, contender in contenders.items():
            with Stopwatch(world).labelled(name):
                taken[name].append(runner.time(contender))
    timings = {}
    for name, contender in contenders.items():
        samples, phases = zip(*taken[name], strict=True)
        timings[name] = Timing(samples, phases, contender in runner.unholdable)
    return timings


def time_once(contender: Contender, world: Group) -> float:
    """One repetition with no warm-up, of work whose kernels are loaded."""
    return _Runner(world, None).time(contender)[0]
