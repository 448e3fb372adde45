"""`world.launch`, and the counts that it keeps."""

import time
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tests.test_language import pass_right


@pytest.fixture
def spawn(mode):
    return lambda fn, *args, **options: tw.spawn(fn, 2, args=args, mode=mode, heap_size=1 << 20, **options)


@triton.jit
def read_counts(out, peers):
    tl.store(out, tw.epoch(peers))
    tl.store(out + 1, tw.launch_count(peers))


class Handle(NamedTuple):
    out: object
    peers: object


@triton.jit
def read_through_a_tuple(handle):
    read_counts(handle.out, handle.peers)


def counts(world):
    out, seen = torch.zeros(2, dtype=torch.int32, device=world.device), []
    for kernel in "aabab":
        with pytest.raises(TypeError):
            world.launch(read_counts, (1,), out)
        if kernel == "a":
            world.launch(read_counts, (1,), out, peers=world.peers)
        else:
            world.launch(read_through_a_tuple, (1,), Handle(out, world.peers))
        seen.append(out.tolist())
    return seen


def test_each_kernel_has_its_own_count_and_a_refused_launch_advances_none(spawn):
    assert spawn(counts) == [[[1, 1], [2, 2], [3, 1], [4, 3], [5, 2]]] * 2


def replayed(world):
    out = torch.zeros(2, dtype=torch.int32, device=world.device)

    def step():
        world.launch(read_through_a_tuple, (1,), Handle(out, world.peers))
        world.launch(read_counts, (1,), out, world.peers)

    step()
    graph = world.capture(step)
    for _ in range(3):
        graph.replay()
    return out.tolist()


@pytest.mark.gpu
def test_a_graph_advances_both_counts(spawn):
    assert spawn(replayed) == [[8, 4]] * 2


def launch_plainly(world, after_a_launch):
    inbox, flag = world.zeros(128), world.zeros(1, dtype=torch.int32)
    arguments = torch.ones(128, device=world.device), inbox, flag, world.peers, 128
    if after_a_launch:
        world.launch(pass_right, (1,), *arguments)
        world.barrier()
    read_counts[(1,)](flag.new_zeros(2), world.peers)
    return inbox.tolist()


@pytest.mark.parametrize("after_a_launch", [False, True])
def test_a_plain_launch_cannot_read_a_stale_epoch(spawn, after_a_launch):
    with pytest.raises(tw.TilewireError, match=r"read tw\.epoch .* launch it as world\.launch"):
        spawn(launch_plainly, after_a_launch)


@triton.jit
def wait_for_the_partner(flag, peers):
    tw.signal(flag, tw.epoch(peers), 1 - tw.rank(peers), peers)
    tw.wait(flag, tw.epoch(peers), peers)


def launch_against_an_operation(world, waits):
    flag = world.zeros(2, dtype=torch.int32)
    if world.rank == 0:
        world.launch(wait_for_the_partner if waits else read_counts, (1,), flag, world.peers)
    else:
        tw.all_reduce(torch.ones(4, device=world.device), world)
    world.barrier()


@pytest.mark.parametrize("waits", [True, False])
def test_a_launch_against_an_operation_is_a_mismatch_whatever_the_timeout(spawn, mode, waits):
    sides = "world.launch.*\n.*an operation" if waits or mode == "split" else "barrier"
    with pytest.raises(tw.MismatchError, match=sides):
        spawn(launch_against_an_operation, waits, timeout=1e6)


def as_threads(world):
    world._launcher.mode = "split"
    launch_against_an_operation(world, waits=False)


@pytest.mark.cpu
def test_threads_notice_that_before_either_launches(spawn):
    with pytest.raises(tw.MismatchError, match=r"rank 0: world.launch\n  rank 1: an operation\b"):
        spawn(as_threads, timeout=1e6)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 4)], key=["N"])
@triton.jit
def tuned_pass_right(src, inbox, received, flag, peers, N: tl.constexpr):
    pass_right(src, inbox, flag, peers, N)
    tl.store(received + tl.arange(0, N), tl.load(inbox + tl.arange(0, N)))


def autotuned(world):
    inbox, flag, seen = world.zeros(128), world.zeros(1, dtype=torch.int32), []
    for turn in range(3):
        src = torch.full((128,), 10.0 * turn + world.rank, device=world.device)
        time.sleep(0.1 * world.rank)
        world.launch(tuned_pass_right, (1,), src, inbox, out := torch.empty_like(src), flag, world.peers, 128)
        seen.append(set(out.tolist()))
    return seen, tuned_pass_right.best_config.num_warps


def test_ranks_autotune_together(spawn):
    (first, ours), (second, theirs) = spawn(autotuned, timeout=60)
    assert (first, second, ours) == ([{1}, {11}, {21}], [{0}, {10}, {20}], theirs)
