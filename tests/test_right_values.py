"""Calls around which a wrong value, or an error on valid input, could easily go unseen."""

import functools
import warnings
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.support import ALGORITHMS, assert_equal, assert_same_bits, exact
from tilewire.language import layout
from tilewire.ops.collectives import all_reduce
from tilewire.runtime import LaunchPlan


def strided_async_out(world):
    x, out = torch.ones(4, 6, device=world.device), torch.zeros(6, 4, device=world.device).T
    work = tw.all_reduce(x, world, out=out, async_op=True)
    later = tw.all_reduce(out, world)
    assert work.wait() is out
    return later.unique().tolist()


def test_a_later_call_sees_an_asynchronous_out_that_needs_a_copy(ranks):
    assert ranks(2).run(strided_async_out) == [[4.0]] * 2


def tune_in_place(world):
    x, y = torch.full((2, 64), world.rank + 1.0, device=world.device)
    tw.tune(tw.all_reduce, x, world, out=x)
    tw.tune(functools.partial(tw.all_reduce, out=y), y, world, async_op=True)
    world._launcher.tuned = {}
    return x.unique().tolist(), y.unique().tolist()


def test_tuning_leaves_its_arguments_as_they_were(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWIRE_CACHE_DIR", str(tmp_path))
    assert tw.spawn(tune_in_place, 2, mode=mode, heap_size=1 << 20) == [([1.0], [1.0]), ([2.0], [2.0])]


def extreme_averages(world, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    columns = [
        [high] * 3,
        [low] * 3,
        [high, high, low],
        [low, high, -1],
        [-1, -1, 0],
        [3, -1, 0],
        [-3, 1, 0],
        [2, 2, 2],
    ]
    rows = torch.tensor([[column[rank % 3] for column in columns] * world.size for rank in range(world.size)])
    sums = [sum(column) for column in rows.T.tolist()]
    wanted = torch.tensor(
        [abs(total) // world.size * (1 if total > 0 else -1) for total in sums], dtype=dtype
    )
    x = rows[world.rank].to(world.device, dtype)
    assert_same_bits(all_reduce.reference(rows.to(dtype).unbind(), "avg"), wanted)
    for algorithm in ["low_latency"] * (dtype == torch.int32) + ["one_shot", "two_shot", "ring"]:
        assert_same_bits(tw.all_reduce(x, world, op="avg", algorithm=algorithm), wanted, algorithm)
    assert_same_bits(tw.reduce_scatter(x, world, op="avg"), wanted.chunk(world.size)[world.rank])
    halves = torch.full((48,), 60000, dtype=torch.float16, device=world.device)
    assert_same_bits(tw.all_reduce(halves, world, op="avg", algorithm="ring"), halves)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_average_that_fits_is_right_though_the_sum_does_not(ranks, dtype):
    ranks(3).run(extreme_averages, dtype)


def last_tokens(world):
    ids = torch.arange(10, device=world.device).view(1, 10) + world.rank
    return tw.all_gather(ids[:, -1], world).tolist(), tw.broadcast(ids[:, -1], world, src=1).tolist()


def test_one_element_with_any_stride_moves(ranks):
    assert ranks(2).run(last_tokens) == [([9, 10], [10])] * 2


def evaluate_then_train(world):
    a, b = torch.ones(2, 40, 40, device=world.device)
    for name in ("matmul_all_reduce", "all_gather_matmul"):
        for algorithm in ALGORITHMS[name]:
            with torch.inference_mode():
                wanted = getattr(tw, name)(a, b, world, algorithm=algorithm)
            assert_equal(getattr(tw, name)(a, b, world, algorithm=algorithm), wanted.cpu(), algorithm)


def test_calls_work_after_one_in_inference_mode(mode):
    tw.spawn(evaluate_then_train, 2, mode=mode, heap_size=1 << 20)


def count_steps(world, name, dim):
    x = torch.ones(64, 64, 8, device=world.device)
    operands = (x, torch.ones(8, 8, device=world.device)) if "matmul" in name else (x,)
    with mock.patch.object(LaunchPlan, "queue", autospec=True, side_effect=LaunchPlan.queue) as queue:
        getattr(tw, name)(*operands, world, dim=dim, algorithm="pipelined")
    return len(queue.call_args.args[0].actions)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "name", ["reduce_scatter", "all_gather", "matmul_reduce_scatter", "all_gather_matmul"]
)
def test_a_pipeline_takes_no_step_for_each_row(ranks, name):
    along_rows, across_rows = (ranks(2).run(count_steps, name, dim)[0] for dim in (0, 1))
    assert across_rows <= 1.5 * along_rows


def deterministically(world):
    a = torch.ones(16, 16, device=world.device)
    call = functools.partial(tw.matmul_all_reduce, a, a, world, algorithm="atomic")
    call()
    try:
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match="'atomic' rounds differently from run to run"):
            call()
        torch.use_deterministic_algorithms(True, warn_only=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
    finally:
        torch.use_deterministic_algorithms(False)
    return len(caught), call()[0, 0].item()


@pytest.mark.cpu
def test_atomics_are_refused_where_torch_must_be_deterministic(ranks):
    assert ranks(2).run(deterministically) == [(1, 32)] * 2


def ambiguous_outs(world):
    x = torch.ones(4, 8, device=world.device)
    with pytest.raises(ValueError, match="two tensors of out are the same memory"):
        tw.all_reduce_rms_norm(x, x, x[0], world, out=(x, x))
    with pytest.raises(ValueError, match="out is an expanded tensor"):
        tw.all_reduce(x, world, out=x[0].expand(4, 8))
    with pytest.raises(TypeError, match=r"use x\.to_dense\(\)"):
        tw.all_reduce(x.to_sparse(), world)
    return tw.all_reduce(x, world).unique().tolist()


def test_outputs_that_cannot_hold_the_result_are_refused(ranks):
    assert ranks(2).run(ambiguous_outs) == [[2.0]] * 2


def negated_operand(world):
    x = exact(world, (16, 16), torch.float32)[0].to(world.device)
    descriptor, _ = tw.gemm_operand(x.neg()._neg_view(), (16, 16))
    assert not descriptor.base.is_neg()
    assert_equal(descriptor.base, x.cpu())


def test_a_descriptor_holds_the_values_of_a_negated_view(ranks):
    ranks(2).run(negated_operand)


def while_another_call_runs(world):
    x = torch.ones(64, device=world.device)
    world.barrier()
    world._table[layout.FINISHED.value] -= 1  # as while a program of the call before is still at work
    tw.all_reduce(x, world)
    world.barrier()


def test_calls_that_overlap_on_the_device_are_a_fault(ranks):
    with pytest.raises(tw.TilewireError, match="began an operation before the one before it had ended"):
        ranks(2).run(while_another_call_runs)
