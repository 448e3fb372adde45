"""A warm call is a cached launch plan. It must not be told apart from one that was worked out."""

import weakref
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.compiling import EVERY_ALGORITHM
from tests.support import assert_equal, assert_same_bits, exact, forget_calls, on_heap
from tests.test_matmuls import SMALL_TILES
from tilewire.ops.collectives import all_reduce


def flat(result):
    return [result] if isinstance(result, torch.Tensor) else [t for item in result for t in flat(item)]


def counting_work(world):
    """Only a call that is worked out loads kernels."""
    return mock.patch.object(world._device, "load", wraps=world._device.load)


def repeats(world, operation, algorithm):
    def arguments(turn):
        x, y, b, bias = (
            exact(world, shape, torch.bfloat16, turn, i, largest=1)[world.rank].to(world.device)
            for i, shape in enumerate([(2, 8, 16), (2, 8, 16), (16, 16), (16,)])
        )
        return {
            "all_reduce_rms_norm": ((x, y, bias), {}),
            "merge_attention": ((x, y[..., 0].float()), {"sink": bias[:8], "return_lse": True}),
            "all_gather_matmul": ((x, [b, b.clone().T]), {"bias": [bias, None], "return_gathered": True}),
        }.get(operation, ((x, b), {"bias": bias}) if "matmul" in operation else ((x,), {}))

    calls, how = [arguments(turn) for turn in range(3)], {"algorithm": algorithm, "config": SMALL_TILES}
    got, worked_out = [], []
    for operands, options in calls:
        with counting_work(world) as load:
            got.append(getattr(tw, operation)(*operands, world, **options, **how))
        worked_out.append(load.called)
    for result, (operands, options) in zip(got, calls, strict=True):
        forget_calls(world)
        wanted = getattr(tw, operation)(*operands, world, **options, **how)
        assert type(result) is type(wanted)
        for ours, theirs in zip(flat(result), flat(wanted), strict=True):
            assert_same_bits(ours, theirs)
    return worked_out[1:]


@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_a_repeated_call_gives_what_a_worked_out_one_does(ranks, operation, algorithm):
    assert ranks(2).run(repeats, operation, algorithm) == [[False, False]] * 2


def one_shape_in_every_place(world, algorithm):
    def within(buffer, x, start):
        return buffer[start : start + len(x)].copy_(x)

    def placements(x):
        buffer, shared = x.new_empty(3 * len(x)), world.empty(3 * len(x), dtype=x.dtype)
        yield x, None
        yield x, torch.empty_like(x)
        yield (same := x.clone()), same
        yield (same := x.clone()), same.view(-1)
        for start in (0, 1, 8, len(x)):
            yield within(buffer, x, len(x)), buffer[start : start + len(x)]
            yield within(buffer, x, start), None
            yield within(shared, x, start), None
            yield within(shared, x, start * world.rank), None
        yield x, on_heap(world, x)
        yield x.neg()._neg_view(), None

    for turn in range(2):
        xs = exact(world, (512,), torch.bfloat16, turn)
        xs = [x + 0.5 for x in xs]  # no zero, whose sign a negated view would change
        for place, (x, out) in enumerate(placements(xs[world.rank].to(world.device))):
            got = tw.all_reduce(x, world, out=out, algorithm=algorithm)
            assert out is None or got is out
            assert_same_bits(got, all_reduce.reference(xs), (turn, place))


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_a_plan_serves_only_tensors_that_lie_alike(ranks, algorithm):
    ranks(2).run(one_shape_in_every_place, algorithm)


def inputs_that_were_one(world):
    a, b = (exact(world, (16, 16), torch.bfloat16, name, largest=1)[0] for name in "ab")
    x, y = a.to(world.device), b.to(world.device)
    for left, right, wanted in [(x, x, a @ a), (x, y, a @ b), (y, y, b @ b)]:
        assert_equal(tw.matmul_all_reduce(left, right, world, algorithm="unfused"), 2 * wanted)


def test_a_plan_tells_its_inputs_apart(ranks):
    ranks(2).run(inputs_that_were_one)


def keeps_nothing(world):
    a, b = torch.ones(2, 24, 24, device=world.device)
    tensors = [a.clone(), b.clone()]
    tensors.append(tw.matmul_all_reduce(*tensors, world, algorithm="atomic", config=SMALL_TILES))
    world.barrier()
    watched = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    tensors.clear()
    with counting_work(world) as load:
        tw.matmul_all_reduce(a.clone(), b.clone(), world, algorithm="atomic", config=SMALL_TILES)
    return [ref() is None for ref in watched], load.called


def test_a_plan_keeps_no_tensor_alive(ranks):
    assert ranks(2).run(keeps_nothing) == [([True] * 3, False)] * 2


def bad_after_good(world):
    x = torch.ones(4, 4, device=world.device)
    for _ in range(2):
        tw.all_gather(x, world, dim=1)
    with pytest.raises(TypeError, match="dim must be an integer"):
        tw.all_gather(x, world, dim=1.0)
    for config in ("fast", {"block_m": 16}):
        with pytest.raises(TypeError, match=r"config must be a tw\.Config"):
            tw.all_gather(x, world, dim=1, config=config)
    with pytest.raises(ValueError, match="x is on meta"):
        tw.all_gather(x.to("meta"), world, dim=1)


def test_bad_arguments_are_still_named_when_the_call_is_warm(ranks):
    ranks(2).run(bad_after_good)
