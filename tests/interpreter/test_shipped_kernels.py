"""Every shipped algorithm runs clean under the checker, with no barrier between its calls."""

import random
from unittest import mock

import pytest

import tilewire as tw
from tests import test_matmuls, test_moe, test_split_k
from tests.interpreter.workloads import EVERY_ALGORITHM, SMALL_WORLD, Compressed, Experts, Workload
from tests.support import forget_calls
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.ops.matmul import matmul_all_reduce

pytestmark = pytest.mark.cpu


def back_to_back(world, operation, algorithm):
    ordinary, symmetric = (Workload(world, operation, algorithm, symmetric) for symmetric in (False, True))
    for call in ordinary, symmetric, ordinary:
        call()
    ordinary.take_over_the_workspace()
    return len(scheduler.observers)


@pytest.mark.slow
@pytest.mark.parametrize("operation, algorithm", EVERY_ALGORITHM)
def test_calls_back_to_back(ranks, operation, algorithm):
    assert ranks(3, check=tw.Check(seed=1), **SMALL_WORLD).run(back_to_back, operation, algorithm) == [1] * 3


def summing_in_place(world):
    """As on Hopper. An ordinary output stands for one that peers hold at another offset."""
    forget_calls(world)
    with mock.patch.object(matmul_all_reduce, "_sums_in_place", return_value=True) as asked:
        back_to_back(world, "matmul_all_reduce", "two_shot")
        for symmetric in (False, True):
            test_matmuls.check(world, "matmul_all_reduce", "two_shot", (222, 32), 64, symmetric_out=symmetric)
    forget_calls(world)
    return asked.call_count


def test_a_product_that_is_summed_where_it_lies(ranks):
    assert ranks(3, check=tw.Check(seed=1), **SMALL_WORLD).run(summing_in_place) == [4] * 3


def experts(world):
    stages = [Experts(world, stage) for stage in Experts.STAGES]
    for workload in 2 * stages:
        workload()
    workload.take_over_the_workspace()
    test_moe.layer(world, "skipped slots", "overlapped")


@pytest.mark.slow
def test_experts_back_to_back(ranks):
    ranks(3, check=tw.Check(seed=1), **SMALL_WORLD).run(experts)


def compressed(world):
    for workload in 2 * [Compressed(world, *case) for case in Compressed.CASES]:
        workload()
    workload.take_over_the_workspace()


@pytest.mark.slow
def test_compressed_calls_back_to_back(ranks):
    ranks(3, check=tw.Check(seed=1), **SMALL_WORLD).run(compressed)


def splitting_k(world, operation, algorithm):
    for _ in range(2):
        test_split_k.split(world, operation, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("operation, algorithm", test_matmuls.FUSED)
def test_partial_sums_of_a_split_k_are_no_race(ranks, operation, algorithm):
    ranks(3, check=tw.Check(seed=1), **SMALL_WORLD).run(splitting_k, operation, algorithm)


def mixed(world, seed):
    choices = random.Random(seed)
    usable = [case for case in EVERY_ALGORITHM if world.has_atomics or case[1] != "atomic"]
    calls = [Workload(world, *case, symmetric=choices.random() < 0.5) for case in usable]
    choices.shuffle(calls)
    for call in calls:
        call()
    return len(scheduler.observers)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["device", "host"])
def test_different_operations_back_to_back(ranks, link):
    check = tw.Check(remote_atomics=link == "device")
    assert ranks(2, link=link, check=check, **SMALL_WORLD).run(mixed, link) == [1] * 2
