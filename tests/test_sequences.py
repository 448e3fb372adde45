"""Calls back to back: in any order, with ranks out of step, from several streams, and from graphs."""

import gc
import random
import time
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests import test_collectives, test_matmuls
from tests.compiling import EVERY_ALGORITHM
from tests.support import assert_equal, exact
from tests.test_matmuls import SMALL_TILES
from tilewire.ops.collectives import all_reduce
from tilewire.ops.core.work import Work


def dawdle(world, seconds):
    if world.mode == "cpu":
        time.sleep(seconds)
    else:
        torch.cuda._sleep(int(seconds * 1e7))


def random_calls(world, seed):
    shared, own = random.Random(seed), random.Random(f"{seed} {world.rank}")
    free_before = world._heap._allocator.free
    for turn in range(20):
        operation, algorithm = shared.choice(
            [case for case in EVERY_ALGORITHM if case[0] not in ("all_reduce_rms_norm", "merge_attention")]
        )
        rows, columns = shared.randint(1, 20), 8 * shared.randint(1, 6)
        dawdle(world, own.choice([0, 0, 0.03]))
        if "matmul" in operation:
            test_matmuls.check(world, operation, algorithm, (rows, 16), columns, seed=turn)
        else:
            test_collectives.check(
                world, operation, (rows * world.size, columns), algorithm=algorithm, seed=turn
            )
    assert world._heap._allocator.free == free_before


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_with_random_delays(ranks, seed):
    ranks(3).run(random_calls, seed)


def two_streams(world):
    inputs = [exact(world, (64, 64), torch.bfloat16, turn) for turn in range(8)]
    xs, results = [x[world.rank].to(world.device) for x in inputs], []
    streams = [world.stream(), world.stream()]
    world.barrier()
    for turn, x in enumerate(xs):
        with streams[turn % 2]:
            dawdle(world, 0.02 * ((turn + world.rank) % 2))
            results.append(tw.all_reduce(x, world, algorithm="two_shot"))
    world.barrier()
    for result, x in zip(results, inputs, strict=True):
        assert_equal(result, all_reduce.reference(x))


def test_calls_from_two_streams_are_ordered(ranks):
    ranks(2).run(two_streams)


def on_one_stream(world):
    with mock.patch.object(type(world._launcher), "_keeps_to_one_stream", return_value=True):
        for operation, algorithm in EVERY_ALGORITHM:
            if "matmul" in operation and algorithm in ("pipelined", "producer_consumer"):
                test_matmuls.check(world, operation, algorithm, (70, 40), 72)
            elif algorithm == "pipelined":
                test_collectives.check(world, operation, (24, 1000), algorithm=algorithm)
        xs = exact(world, (1, 1, 8, 8), torch.float32)
        x, whole = xs[world.rank], torch.cat(xs, 2)
        with mock.patch.object(Work, "wait", side_effect=AssertionError("an event would branch a graph")):
            assert_equal(tw.all_reduce(x, world, async_op=True).wait(), all_reduce.reference(xs))
            attended = tw.attention(x, x, x, world, algorithm="ring")
        torch.testing.assert_close(
            attended, torch.nn.functional.scaled_dot_product_attention(x, whole, whole), rtol=1e-4, atol=1e-4
        )


@pytest.mark.cpu
@pytest.mark.parametrize("size", [2, 3])
def test_steps_for_several_streams_also_work_one_after_another(ranks, size):
    ranks(size).run(on_one_stream)


def replay_everything(world, replays):
    """One graph holds every algorithm. Input `scale * x` must give `scale` times the first result."""
    x0, b = (
        exact(world, shape, torch.bfloat16, largest=1)[world.rank].to(world.device)
        for shape in [(32, 16), (16, 16)]
    )
    x = x0.clone()

    def call(operation, algorithm):
        if operation == "all_reduce_rms_norm":
            return tw.all_reduce_rms_norm(x, x, b[0], world, algorithm=algorithm)[1]
        if operation == "merge_attention":
            return tw.merge_attention(x, x0[:, 0].float(), world, algorithm=algorithm)
        operands = (x, b) if "matmul" in operation else (x,)
        return getattr(tw, operation)(*operands, world, algorithm=algorithm, config=SMALL_TILES)

    def everything():
        return torch.cat([call(*case).flatten() for case in EVERY_ALGORITHM])

    first, wrong = everything(), torch.zeros((), dtype=torch.int64, device=world.device)
    graph, reduced = world.capture(everything), call("all_reduce", "one_shot")
    for turn in range(replays):
        scale = (1, -2, 4)[turn % 3]
        torch.mul(x0, scale, out=x)
        graph.replay()
        wrong += (graph.result != scale * first).sum()
        if turn % 10 == 0:
            wrong += (call("all_reduce", "low_latency") != scale * reduced).sum()
    return wrong.item(), first.count_nonzero().item() > first.numel() // 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4, 8])  # above four, partitions run short of hardware queues
def test_every_operation_replays_from_a_graph_among_eager_calls(ranks, mode, size):
    # Processes that share a card take turns in slices of milliseconds, so they get fewer replays.
    replays = 1000 if mode == "split" or torch.cuda.device_count() >= size else 10
    assert ranks(size).run(replay_everything, replays) == [(0, True)] * size


def capture_cold(world):
    x = torch.ones(12345, device=world.device)
    world.capture(lambda: tw.all_reduce(x, world))


@pytest.mark.gpu
def test_capturing_a_cold_call_says_what_to_do(mode):
    with pytest.raises(tw.TilewireError, match=r"all_reduce\(\(12345,\).*call it once first"):
        tw.spawn(capture_cold, 2, mode=mode, heap_size=1 << 20)


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        torch.cuda.synchronize()


def capture_among_garbage(world):
    def step():
        Garbage()
        return tw.all_reduce(x, world), [[] for _ in range(100_000)]

    x = torch.ones(4096, device=world.device)
    tw.all_reduce(x, world)
    graph = world.capture(step)
    gc.collect()
    world.barrier()
    graph.replay()
    return graph.result[0].unique().tolist(), gc.isenabled()


@pytest.mark.gpu
def test_the_garbage_collector_spoils_no_capture(ranks):
    assert ranks(2, mode="gpu").run(capture_among_garbage) == [([2], True)] * 2


def pinned_before_and_after_closing(world):
    store = world._control.shm.memory.tensor()
    before = store.is_pinned()
    world.close()
    return before, store.is_pinned()


@pytest.mark.gpu
def test_a_closed_world_leaves_the_collector_nothing_to_unmap():
    assert tw.spawn(pinned_before_and_after_closing, 1, mode="gpu", heap_size=1 << 20) == [(True, False)]


def beyond_32_bits(world):
    count = 2**31 + 2**20
    x = torch.zeros(count, dtype=torch.bfloat16, device=world.device)
    marks = torch.tensor([0, 2**30, 2**31 - 1, 2**31, count - 1], device=world.device)
    x[marks] = world.rank + 1.0

    def found(result):
        return result[marks].tolist(), sum(part.count_nonzero().item() for part in result.split(2**28))

    assert found(tw.all_reduce(x, world, algorithm="two_shot")) == ([3] * 5, 5)
    assert found(tw.all_gather(x, world, algorithm="one_shot")[count:]) == ([2] * 5, 5)
    assert tw.reduce_scatter(x, world, algorithm="one_shot")[-1].item() == 3 * world.rank
    rows, b = x.view(-1, 1024)[:, :16], torch.ones(16, 1024, dtype=x.dtype, device=world.device)
    product = tw.matmul_all_reduce(rows, b, world, algorithm="two_shot")
    assert (product[2**21].unique().tolist(), product[-1].unique().tolist()) == ([3], [0])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(mode):
    tw.spawn(beyond_32_bits, 2, mode=mode, heap_size=1 << 20, workspace_size=1 << 28, timeout=60)


@pytest.mark.gpu
def test_two_stream_algorithms_with_one_hardware_queue(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    tw.spawn(two_stream_algorithms, 2, mode="gpu", heap_size=1 << 20, timeout=30)


def two_stream_algorithms(world):
    for operation, algorithm in test_matmuls.EVERY_ALGORITHM:
        if algorithm in ("pipelined", "producer_consumer", "overlapped", "two_shot"):
            test_matmuls.sizes(world, operation, algorithm)
