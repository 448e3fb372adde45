"""A call compiles the kernels of every token count at once, so that none compiles in the middle of a job."""

import itertools

import pytest
import torch

import tilewire as tw
from tests.compiling import EVERY_ALGORITHM, absent_world, call, call_moe
from tests.support import ALGORITHMS
from tilewire.ops.tuning.buckets import bucket, buckets

pytestmark = pytest.mark.cpu


def test_every_count_lies_in_one_bucket():
    found = [(count, largest) for least, largest in buckets(9000) for count in range(least, largest + 1)]
    assert found == [(count, bucket(count)) for count in range(1, len(found) + 1)] and len(found) >= 9000


@pytest.mark.parametrize(
    ("operation", "algorithm"), [*EVERY_ALGORITHM, *((name, "auto") for name in ALGORITHMS)]
)
def test_a_new_token_count_compiles_nothing_new(operation, algorithm):
    world = absent_world("sm_90", warms_up=True)
    call(world, operation, algorithm, tokens=4)
    loaded = set(world.loaded)
    for tokens in [8, 12, 20, 36, 64, 100, 132, 260, 388, 516, 1000, 1284, 2052, 5000, 20_000]:
        call(world, operation, algorithm, tokens)
    assert set(world.loaded) == loaded


@pytest.mark.parametrize(
    ("operation", "algorithm"),
    [
        *(("reduce_scatter", algorithm) for algorithm in ("push", "pipelined")),
        *(("all_gather_matmul", algorithm) for algorithm in ("overlapped", "pull")),
        ("matmul_reduce_scatter", "pipelined"),
    ],
)
def test_nor_does_one_of_odd_rows_that_outgrow_the_workspace(operation, algorithm):
    world, loaded = absent_world("sm_90", 2, link="host", warms_up=True, workspace_size=32 << 20), []
    for tokens in [2, 1026, 16_736, 33_506, 67_020]:
        x, weight = (torch.empty(rows, 1001, dtype=torch.bfloat16, device="meta") for rows in (tokens, 1001))
        getattr(tw, operation)(x, *[weight] * ("matmul" in operation), world, algorithm=algorithm)
        loaded.append(set(world.loaded))
    assert loaded[0] == loaded[-1]


def test_without_compile_ahead_a_call_compiles_only_its_own_kernel():
    world = absent_world("sm_90", warms_up=False)
    call(world, "matmul_all_reduce", "low_latency")
    assert len(world.loaded) == 1


def test_compiling_ahead_works_out_no_large_call_that_needs_no_new_kernel():
    """Its steps could be millions: here, several for each row."""
    world = absent_world("sm_90", 2, link="host", warms_up=True)
    device, loads = world._launcher.device, itertools.count()

    def load(launch, args, real=device.load):
        assert next(loads) < 2000
        return real(launch, args)

    device.load = load
    tw.reduce_scatter(torch.empty(5, 16, device="meta"), world, dim=1, algorithm="pipelined")
    assert world.loaded


def test_experts_compile_nothing_new_for_a_new_token_count():
    world = absent_world("sm_90", warms_up=True)
    call_moe(world, 1, "auto")
    loaded = set(world.loaded)
    for tokens in [3, 17, 64, 200, 4096]:
        call_moe(world, tokens, "auto")
    assert set(world.loaded) == loaded
