"""The timer as users call it."""

from collections.abc import Callable
from typing import Any

from tilewire.runtime.measure.timer import Timing, compare_times
from tilewire.runtime.world import World, require_world


def do_bench(
    fn: Callable[[], Any],
    world: World,
    *,
    setup: Callable[[], Any] | None = None,
    warmup: int = 5,
    repeat: int = 25,
) -> Timing:
    """Time `fn()` on the device's clock, with all ranks released together. Collective.

    `setup()` runs before each repetition and is not counted; nor are the `warmup` repetitions. Work on other
    streams counts if `fn` makes the current stream wait for it. If `fn` itself waits for the device, its
    launch delays cannot be hidden and are counted. Every rank gets the same result.
    """
    require_world(world)
    return compare_times({"fn": lambda _: fn()}, world, setup=setup, warmup=warmup, repeat=repeat)["fn"]
