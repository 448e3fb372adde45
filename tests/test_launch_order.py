"""Several worlds on one GPU: their kernels either fit on it together, or follow the host's order."""

import collections

import pytest
import torch
import torch.distributed as dist

import tilewire as tw
from tests.cluster.launching import torchrun
from tests.compiling import TARGETS, absent_world, call
from tilewire.runtime.device.launch_order import LaunchOrder, slots_taken

H100 = TARGETS["sm_90"][1]
GEMM = slots_taken(8, warps=8, registers=176, shared_memory=200_000, hardware=H100)


def slots_of(operation):
    world = absent_world("sm_90", 8)
    call(world, operation, "auto", tokens=16384)
    ((launch, _),) = world.loaded.values()
    return slots_taken(launch.programs, launch.constants["num_warps"], launch.constants["maxnreg"], 0, H100)


@pytest.fixture
def queue():
    """`queue(world, slots, *streams)` gives the waits that it brings, each for a stream's first launches."""
    gpu, waits, queued = object(), [], collections.Counter()
    worlds = [
        LaunchOrder(gpu, H100, lambda stream: f"{stream}{queued[stream]}", lambda *pair: waits.append(pair))
        for _ in range(4)
    ]

    def launch(world, slots, *streams, begins_call=True):
        waits.clear()
        worlds[world].in_order(lambda *_: queued.update(streams[:1]), slots, begins_call)((), streams)
        return sorted(waits)

    yield launch
    for world in worlds:
        world.close()


@pytest.mark.parametrize("operation", ["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
def test_three_worlds_largest_collectives_run_together_and_a_fourth_follows(queue, operation):
    slots = slots_of(operation)
    assert H100.sms - slots >= 32  # whole SMs, for NCCL
    assert [queue(world, slots, stream) for world, stream in enumerate("abc")] == [[], [], []]
    assert queue(3, slots, "d") == [("d", "a1"), ("d", "b1"), ("d", "c1")]


def test_a_gemm_shares_the_gpu_with_no_other_worlds_kernel(queue):
    assert queue(0, 1, "a") == []
    assert queue(1, GEMM, "b", "side") == [("b", "a1"), ("side", "a1")]
    assert queue(1, 1, "b", begins_call=False) == []
    assert queue(0, 1, "a") == [("a", "b2")]
    assert queue(0, 1, "a") == []


def test_after_a_gemm_small_calls_follow_it_and_not_each_other(queue):
    assert queue(0, GEMM, "a") == []
    assert queue(0, 1, "a") == []
    assert [queue(1, 1, "b"), queue(2, 1, "c")] == [[("b", "a1")], [("c", "a1")]]


def test_calls_on_one_stream_wait_for_no_other(queue):
    assert {mark[0] for world in (0, 1, 0) for _, mark in queue(world, GEMM, "a")} <= {"a"}


def in_opposite_orders(init):
    with (
        init(workspace_size=1 << 28, timeout=10) as first,
        init(workspace_size=1 << 28, timeout=10) as second,
    ):
        x = torch.ones(16 << 20, device=first.device)
        worlds = [first, second]
        for world in worlds:
            tw.all_reduce(x, world)
        first.barrier()
        works = [tw.all_reduce(x, world, async_op=True) for world in worlds[:: -1 if first.rank else 1]]
        return [bool((work.wait() == 2).all()) for work in works]


def while_a_peer_waits_for_nccl(init):
    """Rank 0's GPU starts our call first, and rank 1's host makes it only once NCCL's has ended."""
    with init(workspace_size=1 << 28, timeout=10) as world:
        dist.init_process_group("nccl")
        x, theirs = (torch.ones(length, device=world.device) for length in (16 << 20, 256))
        dist.all_reduce(theirs)
        tw.all_reduce(x, world)
        torch.cuda._sleep(1)
        world.barrier()
        with world.stream():
            torch.cuda._sleep(10**8)
            dist.all_reduce(theirs)
        if world.rank == 1:
            torch.cuda.synchronize()
        ours = tw.all_reduce(x, world)
        world.barrier()
        dist.destroy_process_group()
        return [bool((ours == 2).all()), bool((theirs == 4).all())]


@pytest.mark.gpu
def test_large_collectives_end_in_any_order_and_beside_nccl(mode, tmp_path):
    scenarios = [in_opposite_orders, while_a_peer_waits_for_nccl]
    job = torchrun(scenarios, mode, tmp_path, nodes=1, ranks_per_node=2)
    assert [job.values(scenario, range(2)) for scenario in scenarios] == [[[True, True]] * 2] * 2
