"""Whether calls end: with a late rank, beside other communication, and after a rank's death."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tilewire.errors import RankFailure
from tilewire.ops import all_gather_matmul, all_reduce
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
_DELAY_SORTS = 20  # some milliseconds, in which the host queues the other call


def _length_that_fills_a_gpu(world: World) -> int:
    return 256 if world.mode == "cpu" else 16 << 20


def late_rank(world: World, options: Options) -> Findings:
    require_working(world, "on time")
    if world.rank == world.size - 1:
        threading.Event().wait(None if options.plant == "hang" else _LATE_SECONDS)
    require_working(world, "with a late rank")
    return Findings(f"the others waited {_LATE_SECONDS:g} s")


def _beside_each_other(worlds: Sequence[World], x: Tensor, call: Callable[[Tensor, World], Tensor]) -> None:
    """Each world's call waits behind other work on some ranks, so ranks' GPUs start them in either order."""
    streams, wanted = [world.stream() for world in worlds], [call(x, world) for world in worlds]
    x.flatten().sort()  # so that no kernel is loaded while another spins
    for round in range(_ROUNDS):
        results = []
        worlds[0].barrier()
        for index, (world, stream) in enumerate(zip(worlds, streams, strict=True)):
            with stream:
                for _ in range(_DELAY_SORTS * ((world.rank + round) % 2 == index)):
                    x.flatten().sort()
                results.append(call(x, world))
        for world in worlds:
            world.barrier()
        if not all(map(torch.equal, results, wanted)):
            raise Failed("a call gave another result beside another world's")


def two_worlds(options: Options) -> Findings:
    with open_world(options) as first, open_world(options) as second:
        worlds, x = (first.node, second.node), ones(first, _length_that_fills_a_gpu(first))
        _beside_each_other(worlds, x, all_reduce)
        width = math.isqrt(len(x))
        weight = x.view(width, width).bfloat16()
        _beside_each_other(  # its GEMM waits on every SM
            worlds, weight, lambda a, world: all_gather_matmul(a, weight, world, algorithm="overlapped")
        )
    return Findings(f"{_ROUNDS} rounds each of a collective and a fused GEMM, on two streams")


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
