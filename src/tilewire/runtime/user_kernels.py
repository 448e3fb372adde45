"""`world.launch`: a user's kernel, with the counts that `tw.epoch` and `tw.launch_count` read."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics

from tilewire.errors import TilewireError
from tilewire.language import layout
from tilewire.runtime.device.base import COLD_CAPTURE
from tilewire.runtime.measure.group import Group
from tilewire.runtime.measure.timer import compare_times
from tilewire.runtime.memory.peer_table import as_counted

_TUNING_REPEATS = 10


@triton.jit(do_not_specialize=["step"])
def tilewire_local_count_launch(table: tl.tensor, launches: tl.tensor, step: tl.int32) -> None:
    count = tl.load(launches) + step
    tl.store(launches, count)
    tl.store(table + layout.LAUNCH_COUNT, count)
    tl.store(table + layout.EPOCH, tl.load(table + layout.EPOCH) + step)


def _wrappers(kernel: Any) -> list[Any]:
    """`kernel`, what it wraps, and so on down to the `@triton.jit` function."""
    return [kernel, *_wrappers(kernel.fn)] if isinstance(kernel, Autotuner | Heuristics) else [kernel]


class UserKernels:
    def __init__(self, world: Group) -> None:
        self._world, self._launcher = world, world._launcher
        self._launches: dict[int, tuple[Any, torch.Tensor]] = {}  # by the id of the kernel, which it keeps
        self._tuned_together: dict[Any, Any] = {}

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        launcher, wrappers = self._launcher, _wrappers(kernel)
        launcher.begin()
        args, kwargs = self._marked(args), dict(zip(kwargs, self._marked((*kwargs.values(),)), strict=True))
        counted = (launcher.table, self._launches_of(wrappers[-1]))
        count = partial(tilewire_local_count_launch[(1,)], *counted, num_warps=1)
        if launcher.mode != "cpu" and any(isinstance(wrapper, Autotuner) for wrapper in wrappers):
            if kernel not in self._tuned_together:
                self._tuned_together[kernel] = self._tuning_together(kernel, count)
            kernel = self._tuned_together[kernel]
        if launcher.mode == "split":
            launcher.device.load_user_kernel(
                tilewire_local_count_launch, (1,), (*counted, 1), {"num_warps": 1}
            )
            launcher.device.load_user_kernel(kernel, grid, args, kwargs)
        # Only here can threads notice an operation in its place: a later barrier waits for all their kernels.
        launcher.thread_barrier("world.launch")
        count(1)
        try:
            compiled = kernel[grid](*args, **kwargs)
        except Exception:
            if not launcher.control.failed:
                count(-1)
            raise
        launcher.thread_barrier()
        for theirs, ours in zip(wrappers, _wrappers(kernel), strict=True):
            if isinstance(theirs, Autotuner):
                theirs.best_config = ours.best_config
        return compiled

    def _marked(self, value: Any) -> Any:
        """`value`, with any `world.peers` in it of the type that lets a kernel read the counts."""
        if isinstance(value, torch.Tensor):
            self._launcher.retain(value)
            return as_counted(value) if value.data_ptr() == self._launcher.table.data_ptr() else value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self._marked, value))
        return value

    def _launches_of(self, kernel: Any) -> torch.Tensor:
        if id(kernel) not in self._launches:
            if self._launcher.device.is_capturing():  # each replay would zero the count again
                raise TilewireError(f"{self._launcher.control.activity} {COLD_CAPTURE}")
            self._launches[id(kernel)] = kernel, torch.zeros_like(self._launcher.table[:1])
        return self._launches[id(kernel)][1]

    def _tuning_together(self, kernel: Any, count: Callable[[int], None]) -> Any:
        """A copy of `kernel` whose autotuner gives each trial an epoch, and picks alike on all ranks.

        Triton's own runs the trials under one epoch, and as many of them as fit in a time.
        """
        if not isinstance(kernel, Autotuner | Heuristics):
            return kernel

        def time_trials(trial: Callable[[], None], quantiles: object) -> list[float]:
            def run(_: object) -> None:
                trial()
                count(1)  # for the next trial, or the launch itself
                self._launcher.thread_barrier()

            (timing,) = compare_times({"trial": run}, self._world, warmup=1, repeat=_TUNING_REPEATS).values()
            return [timing.ms, timing.min_ms, timing.max_ms]

        ours = copy.copy(kernel)
        ours.fn = self._tuning_together(kernel.fn, count)
        if isinstance(ours, Autotuner):
            ours.cache, ours.cache_results, ours.do_bench = {}, False, time_trials
        return ours
