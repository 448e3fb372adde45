from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.support import assert_same_bits, exact, on_heap, poisoned
from tilewire.ops.collectives import (
    all_gather,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    broadcast,
    reduce_scatter,
)

WORLDS = [
    *[(1, "device"), (2, "device"), (3, "device"), (2, "host")],
    *(pytest.param(*world, marks=pytest.mark.slow) for world in [(4, "device"), (8, "device"), (3, "host")]),
]
ALL_REDUCES = ["low_latency", "one_shot", "two_shot", "ring", "pipelined"]
IN_RANK_ORDER = ["low_latency", "one_shot", "two_shot", "pipelined"]
TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64]


def cases(world, operation, shape, dtype, seed, **options):
    """This rank's input, and what it must get."""
    xs, rank = exact(world, shape, dtype, operation, seed), world.rank
    wanted = {
        "all_reduce": lambda: all_reduce.reference(xs, **options),
        "reduce_scatter": lambda: reduce_scatter.reference(xs, rank, **options),
        "all_gather": lambda: all_gather.reference(xs, **options),
        "all_to_all": lambda: all_to_all.reference(xs, rank),
        "broadcast": lambda: broadcast.reference(xs, **options),
    }[operation]()
    return xs[rank].to(world.device), wanted


def check(world, operation, shape, dtype=torch.bfloat16, algorithm="auto", seed=0, **options):
    x, wanted = cases(world, operation, shape, dtype, (algorithm, seed), **options)
    out = poisoned(world, wanted)
    assert getattr(tw, operation)(x, world, out=out, algorithm=algorithm, **options) is out
    assert_same_bits(out, wanted, (operation, shape, dtype, algorithm, options))


def all_reduce_sizes(world, algorithm):
    for shape in [(0, 3), (), (1,), (127,), (5, 64), (24, 1000)]:
        check(world, "all_reduce", shape, algorithm=algorithm)


@pytest.mark.parametrize("algorithm", ALL_REDUCES)
@pytest.mark.parametrize(("size", "link"), WORLDS)
def test_all_reduce(ranks, size, link, algorithm):
    ranks(size, link=link).run(all_reduce_sizes, algorithm)


def sharded_sizes(world, operation, algorithm):
    w = world.size if operation == "reduce_scatter" else 1
    for shape, dim in [
        ((0, 4), 0),
        ((w,), 0),
        ((3 * w, 7), 0),
        ((5, 8 * w), -1),
        ((3, 2 * w, 40), 1),
        ((9 * w, 600), 0),
    ]:
        check(world, operation, shape, algorithm=algorithm, dim=dim)


@pytest.mark.parametrize("algorithm", ["one_shot", "pipelined"])
@pytest.mark.parametrize("operation", ["reduce_scatter", "all_gather"])
@pytest.mark.parametrize(("size", "link"), WORLDS)
def test_reduce_scatter_and_all_gather(ranks, size, link, operation, algorithm):
    ranks(size, link=link).run(sharded_sizes, operation, algorithm)


def moves(world):
    for rows, columns in [(0, 4), (1, 1), (3, 7), (9, 1000)]:
        check(world, "all_to_all", (rows * world.size, columns))
        for algorithm in ["one_shot", "two_shot"]:
            check(world, "broadcast", (rows, columns), algorithm=algorithm, src=rows % world.size)


@pytest.mark.parametrize(("size", "link"), WORLDS)
def test_all_to_all_and_broadcast(ranks, size, link):
    ranks(size, link=link).run(moves)


def reductions(world, dtype):
    for op in ["sum", "avg", "min", "max"]:
        for algorithm in ["two_shot", "ring", *(["low_latency"] if dtype.itemsize <= 4 else [])]:
            check(world, "all_reduce", (5, 16), dtype, algorithm, op=op)
        check(world, "reduce_scatter", (world.size, 16), dtype, "one_shot", op=op)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_reduction_of_every_type(ranks, dtype):
    ranks(3).run(reductions, dtype)


def move_any_type(world):
    for dtype in [torch.bool, torch.uint8, torch.float8_e4m3fn, torch.float64, torch.complex64]:
        for operation in ["all_gather", "all_to_all", "broadcast"]:
            check(world, operation, (world.size, 5), dtype, "one_shot")


def test_moves_take_any_type(ranks):
    ranks(3).run(move_any_type)


EVERY_ALGORITHM = [
    *(("all_reduce", algorithm) for algorithm in ALL_REDUCES),
    *(
        (operation, algorithm)
        for operation in ["reduce_scatter", "all_gather"]
        for algorithm in ["one_shot", "pipelined"]
    ),
    ("all_to_all", "one_shot"),
    ("broadcast", "one_shot"),
    ("broadcast", "two_shot"),
]


def placements(world, operation, algorithm):
    def call(x, out=None):
        return getattr(tw, operation)(x, world, out=out, algorithm=algorithm)

    def case(seed):
        return cases(world, operation, (4 * world.size, 48), torch.bfloat16, seed)

    for name, shared_in, shared_out in [("in", True, False), ("out", False, True), ("both", True, True)]:
        x, wanted = case(name)
        got = call(on_heap(world, x) if shared_in else x, poisoned(world, wanted, symmetric=shared_out))
        assert_same_bits(got, wanted, f"symmetric {name}")

    x, wanted = case("offset")
    rows, outs = (
        world.empty(world.size, *x.shape, dtype=x.dtype),
        world.empty(world.size, *wanted.shape, dtype=x.dtype),
    )
    assert_same_bits(call(rows[world.rank].copy_(x), outs[world.rank]), wanted, "offsets that differ by rank")

    x, wanted = case("mixed")
    shared = on_heap(world, x)
    assert_same_bits(call(shared if world.rank else x), wanted, "symmetric on some ranks only")

    x, wanted = case("strided")
    out = poisoned(world, wanted.T.contiguous()).T
    assert_same_bits(call(x.T.contiguous().T, out), wanted, "transposed")
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype, device=world.device)[1:].view_as(x).copy_(x)
    assert_same_bits(call(shifted), wanted, "misaligned")

    if wanted.shape == x.shape:
        for name in ["ordinary", "symmetric"]:
            x, wanted = case(name)
            x = on_heap(world, x) if name == "symmetric" else x
            assert call(x, x) is x
            assert_same_bits(x, wanted, f"in place, {name}")


@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_tensors_may_lie_anywhere(ranks, operation, algorithm):
    ranks(3).run(placements, operation, algorithm)


@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "all_gather"])
def test_copy_engines_serve_tensors_in_host_memory(ranks, operation):
    ranks(3, link="host").run(placements, operation, "pipelined")


def gather_from_own_slice(world):
    x, wanted = cases(world, "all_gather", (4, 16), torch.bfloat16, "slice")
    out = poisoned(world, wanted)
    tw.all_gather(out.chunk(world.size)[world.rank].copy_(x), world, out=out)
    assert_same_bits(out, wanted)


def test_all_gather_from_a_slice_of_its_output(ranks):
    ranks(3).run(gather_from_own_slice)


def larger_than_the_workspace(world, operation, algorithm):
    check(world, operation, (world.size * 10, 2000), torch.float32, algorithm)


@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_the_heap_never_limits_a_message(ranks, operation, algorithm):
    ranks(2, heap_size=1024, workspace_size=1 << 16).run(larger_than_the_workspace, operation, algorithm)


def rounding(world, dtype):
    generator = torch.Generator().manual_seed(5)
    xs = list((torch.randn(world.size, 16, 64, generator=generator) * 100).to(dtype))
    tiny = torch.finfo(dtype).smallest_normal / 4
    for rank, x in enumerate(xs):
        x[0, :5] = torch.tensor(
            [-0.0, tiny, torch.inf if rank == 1 else 1, torch.nan if rank == 2 else 1, -torch.inf]
        )
    wanted, x = all_reduce.reference(xs), xs[world.rank].to(world.device)
    assert wanted[0, 0].signbit() and 0 < wanted[0, 1] < torch.finfo(dtype).smallest_normal
    for algorithm in IN_RANK_ORDER:
        for rows in [16, 1]:
            got = tw.all_reduce(x[:rows], world, algorithm=algorithm).cpu()
            assert got[0, 3].isnan()
            got[0, 3] = wanted[0, 3]  # any NaN will do
            assert_same_bits(got, wanted[:rows], algorithm)
    for op in ["min", "max"]:
        assert tw.all_reduce(x, world, op=op, algorithm="two_shot")[0, 3].isnan()


@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
def test_sums_are_in_fp32_in_rank_order_whatever_the_values(ranks, dtype):
    ranks(3).run(rounding, dtype)


def asynchronous(world):
    pending = []
    for seed, (operation, algorithm) in enumerate(EVERY_ALGORITHM):
        x, wanted = cases(world, operation, (2 * world.size, 24), torch.bfloat16, seed)
        out = poisoned(world, wanted.T.contiguous()).T if seed % 2 else None
        pending.append(
            (getattr(tw, operation)(x, world, out=out, algorithm=algorithm, async_op=True), wanted)
        )
        if seed % 4 == 0:
            check(world, "all_reduce", (16,), seed=seed)
    for work, wanted in reversed(pending):
        assert_same_bits(work.wait(), wanted)


def test_async_calls_mix_with_others(ranks):
    ranks(2).run(asynchronous)


def wait_on_another_stream(world):
    def start():
        return tw.all_reduce(torch.ones(4096, device=world.device), world, async_op=True)

    other = world.stream()
    start().wait()
    torch.cuda._sleep(1)  # no kernel may load while one spins
    torch.zeros(4096, device=world.device)
    world.barrier()
    with world._launcher.on_async_stream():
        torch.cuda._sleep(200_000_000)
    work = start()
    with other:
        total = work.wait()
    torch.zeros(4096, device=world.device)  # it would get the input's memory
    world.barrier()
    return total.unique().tolist()


@pytest.mark.gpu
def test_an_async_call_keeps_its_input_whichever_stream_waits(ranks):
    assert ranks(2).run(wait_on_another_stream) == [[2]] * 2


def leave_a_view_alone(world):
    x = torch.ones(64, dtype=torch.complex64, device=world.device).conj()
    tw.all_gather(x, world, async_op=True).wait()
    return x._version


@pytest.mark.gpu
def test_waiting_does_not_write_to_a_conjugated_input(ranks):
    assert ranks(2).run(leave_a_view_alone) == [0, 0]


def waits_of_the_current_stream(world):
    x, current = torch.ones(64), world._device.current_stream()
    world.barrier()
    tw.all_reduce(x, world)
    with mock.patch.object(current, "wait_stream", wraps=current.wait_stream) as wait:
        works = [tw.all_reduce(x, world, async_op=True) for _ in range(2)]
        before = wait.call_count
        tw.all_reduce(x, world)
    assert all(work.wait().eq(world.size).all() for work in works)
    return before, wait.call_count


@pytest.mark.cpu
def test_a_second_async_call_does_not_make_the_current_stream_wait_for_the_first(ranks):
    assert ranks(2).run(waits_of_the_current_stream) == [(0, 1)] * 2


def rms_norm(world, algorithm):
    for shape, weight_dtype, in_place in [
        ((0, 64), torch.bfloat16, False),
        ((1, 64), torch.bfloat16, True),
        ((2, 7, 200), torch.float32, False),
        ((3, 37), torch.float32, True),
    ]:
        xs, (residual, *_) = (exact(world, shape, torch.bfloat16, name) for name in ("x", "residual"))
        weight = torch.linspace(-2, 2, shape[-1], dtype=weight_dtype)
        wanted = all_reduce_rms_norm.reference(xs, residual, weight, 1e-5)
        x, residual, weight = (t.to(world.device) for t in (xs[world.rank], residual, weight))
        out = (x, residual) if in_place else (poisoned(world, x), poisoned(world, x))
        normed, added = tw.all_reduce_rms_norm(
            x, residual, weight, world, eps=1e-5, out=out, algorithm=algorithm
        )
        assert normed is out[0] and added is out[1]
        assert_same_bits(added, wanted[1], shape)
        # A square root has no exact inputs: allow one unit in the last place.
        torch.testing.assert_close(normed.cpu(), wanted[0], rtol=2**-7, atol=0)


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
@pytest.mark.parametrize(("size", "link"), WORLDS)
def test_all_reduce_rms_norm(ranks, size, link, algorithm):
    ranks(size, link=link).run(rms_norm, algorithm)
