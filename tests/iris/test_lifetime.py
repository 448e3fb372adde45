"""Contexts on a real process group: how they end, and their subgroups."""

import gc
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tilewire as tw
from tests.iris.test_device import COUNT, N, move
from tilewire import iris


def in_process_group(world, fn, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=world.rank, world_size=world.size)
    gc.freeze()  # so that a collection need not walk all of torch
    return fn(lambda: iris.iris(1 << 20, mode=world.mode), world.rank, world.mode)


def run(fn, ranks, mode, folder):
    mode = "cpu" if mode == "cpu" else "gpu"  # a process group needs processes
    return tw.spawn(in_process_group, ranks, args=(fn, folder / "store"), mode=mode, heap_size=1 << 20)


def resources():
    mappings = Path("/proc/self/maps").read_text().count("memfd:tilewire")
    return threading.active_count(), len(list(Path("/proc/self/fd").iterdir())), mappings


def make_and_drop(new_context, rank, mode):
    counts = []
    for round in range(200 if mode == "cpu" else 8):
        kept = new_context().ones(4)
        if round % 2 == rank:
            del kept  # the other rank's goes only after the next context is made
        counts.append(resources())
    return counts[2:4], counts[-2:]


@pytest.mark.slow
def test_dropped_contexts_leak_nothing(mode, tmp_path):
    for early, late in run(make_and_drop, 2, mode, tmp_path):
        assert late == early


def outlive_the_context(new_context, rank, mode):
    ctx = new_context()
    src, dst, bases = ctx.full((N.value,), rank + 1.0), ctx.zeros(5, N.value), ctx.get_heap_bases()
    del ctx
    if rank == 1:
        del src, dst, bases
    for _ in range(2):
        new_context()
    if rank == 0:
        move[(1,)](src, dst, COUNT, 0, 1, bases, None, False)
        assert dst[0, :COUNT].tolist() == [2.0] * COUNT


def test_a_live_tensor_keeps_every_heap(mode, tmp_path):
    run(outlive_the_context, 2, mode, tmp_path)


def reduce_in_a_group(new_context, rank, mode):
    ctx, group = new_context(), dist.new_group([0, 2])
    x, out = ctx.full((2, 8), rank + 1.0), ctx.zeros(2, 8)
    if rank != 1:
        ctx.ccl.all_reduce(out, x, group=group)
        ctx.device_barrier(group)
    ctx.barrier(group=dist.group.WORLD)
    return torch.unique(out.cpu()).tolist()


def test_a_group_leaves_the_other_ranks_out(mode, tmp_path):
    assert run(reduce_in_a_group, 3, mode, tmp_path) == [[4.0], [0.0], [4.0]]
