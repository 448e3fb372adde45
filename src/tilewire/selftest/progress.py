"""Whether calls end: with a late rank, beside other communication, and after a rank's death."""

import os
import signal
import threading
import time

import torch.distributed as dist

from tilewire.errors import RankFailure
from tilewire.ops import all_reduce
from tilewire.runtime import World
from tilewire.selftest.options import Options
from tilewire.selftest.step import (
    Failed,
    Findings,
    nccl_group,
    ones,
    open_world,
    require_sum_of_ones,
    require_working,
)

_LATE_SECONDS = 1.0
_ROUNDS = 4


def _length_that_fills_a_gpu(world: World) -> int:
    return 256 if world.mode == "cpu" else 8 << 20


def late_rank(world: World, options: Options) -> Findings:
    require_working(world, "on time")
    if world.rank == world.size - 1:
        threading.Event().wait(None if options.plant == "hang" else _LATE_SECONDS)
    require_working(world, "with a late rank")
    return Findings(f"the others waited {_LATE_SECONDS:g} s")


def two_worlds(options: Options) -> Findings:
    """Each world's call waits behind other work on some ranks, so ranks' GPUs start them in either order."""
    with open_world(options) as first, open_world(options) as second:
        worlds = (first, second) if first.node is first else (first.node, second.node)
        x, streams = ones(first, _length_that_fills_a_gpu(first)), [world.stream() for world in worlds]
        for world in worlds:
            all_reduce(x, world)
            world.barrier()
        for round in range(_ROUNDS):
            works = []
            for index, (world, stream) in enumerate(zip(worlds, streams, strict=True)):
                with stream:
                    is_delayed = (world.rank + round) % 2 == index
                    works.append(all_reduce(x.sort().values if is_delayed else x, world, async_op=True))
            for work in works:
                require_sum_of_ones(work.wait(), worlds[0].size, "beside another world")
    return Findings(f"{_ROUNDS} rounds on two streams")


def beside_nccl(options: Options) -> Findings:
    with open_world(options) as before:
        group, x = nccl_group(before), ones(before, _length_that_fills_a_gpu(before))
        dist.all_reduce(x.clone(), group=group)
        require_working(before, "a world made before NCCL")
    with open_world(options) as world:
        node = world.node
        for _ in range(_ROUNDS):
            theirs = x.clone()
            work = dist.all_reduce(theirs, group=group, async_op=True)
            require_sum_of_ones(all_reduce(x, node), node.size, "beside NCCL")
            work.wait()
            require_sum_of_ones(theirs, world.size, "NCCL beside us")
    return Findings(f"{_ROUNDS} rounds, and worlds before and after NCCL")


def killed_rank(options: Options) -> Findings:
    world = open_world(options)
    require_working(world, "before a rank is killed")
    world.barrier()
    if world.rank == world.size - 1:  # it reports first
        threading.Timer(_LATE_SECONDS, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return Findings("killed")
    began = time.monotonic()
    try:
        all_reduce(ones(world), world)
        world.barrier()
    except RankFailure:
        return Findings(f"noticed after {time.monotonic() - began - _LATE_SECONDS:.1f} s")
    raise Failed("a call ended without one of its ranks")
