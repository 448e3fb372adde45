"""The context's methods and factories, and the module's functions."""

import importlib
import logging
import time

import numpy as np
import pytest
import torch

from tilewire import iris


def use_factories(world):
    ctx = iris.iris(world=world)
    images = torch.ones(2, 3, 4, 5, device=world.device).to(memory_format=torch.channels_last)
    for got, wanted in [
        (ctx.zeros(2, 3, device="cuda"), torch.zeros(2, 3)),
        (ctx.ones(((2, 3),), dtype=torch.int8, device=ctx.device), torch.ones(2, 3, dtype=torch.int8)),
        (ctx.full([2], True), torch.tensor([1, 1])),
        (ctx.arange(4, device=ctx.gpu_id), torch.arange(4)),
        (ctx.arange(2, 0, -0.5), torch.tensor([2, 1.5, 1, 0.5])),
        (ctx.linspace(0, 2j, 3), torch.tensor([0, 1j, 2j])),
        *((ctx.linspace(0, 2, steps), torch.arange(3.0)) for steps in ((3,), [3], ((3,),))),
        (ctx.empty(3, 3, memory_format=torch.channels_last).zero_(), torch.zeros(3, 3)),
        (ctx.zeros(2, device=f"cuda:{world.rank}"), torch.zeros(2)),
        (ctx.randint(7, 8, (3,)), torch.tensor([7, 7, 7])),
        (ctx.zeros_like(images), torch.zeros_like(images, device="cpu")),
        (ctx.as_symmetric(images.contiguous()), torch.ones(2, 3, 4, 5)),
    ]:
        assert (
            ctx.is_symmetric(got) and ctx.heap.on_symmetric_heap(got) and ctx.heap.allocator.owns_tensor(got)
        )
        torch.testing.assert_close(got.cpu(), wanted, check_stride=True)
    assert (
        2 <= ctx.uniform((99,), 2, 3).min() < 2.5 and 0.5 < ctx.rand(99).max() < 1 and ctx.randn(99).min() < 0
    )
    assert ctx.empty(2, requires_grad=True, pin_memory=True).requires_grad
    assert not ctx.is_symmetric(images) and ctx.is_symmetric(images[:0])
    block = ctx.heap.allocate(5, torch.int16, 4096)
    assert block.shape == (5,) and (block.data_ptr() - ctx.heap_bases.tolist()[world.rank]) % 4096 == 0

    out = ctx.zeros(6)
    assert ctx.ones(2, 3, out=out).shape == (2, 3) and out.tolist() == [1] * 6
    assert ctx.arange(6.0, out=out) is out and out.tolist() == list(range(6))
    external = torch.zeros(3, device=world.device)
    ctx.as_symmetric(external).fill_(1)
    iris.iris(allocator_type="vmem", world=world).as_symmetric(external).add_(2)
    assert external.tolist() == [2, 2, 2]

    for error, call in [
        (RuntimeError, lambda: ctx.zeros(2, device="cuda:31")),
        (RuntimeError, lambda: ctx.zeros(5, out=out)),
        (RuntimeError, lambda: ctx.zeros(6, out=out, dtype=torch.int32)),
        (RuntimeError, lambda: ctx.zeros(6, out=out.clone())),
        (RuntimeError, lambda: ctx.as_symmetric(images)),
        (ValueError, lambda: ctx.zeros(2, layout=torch.sparse_coo)),
        (ValueError, lambda: ctx.arange(0, 4, 0)),
        (ValueError, lambda: ctx.arange(4, 4)),
        (ValueError, lambda: ctx.randint((3,))),
        (ValueError, lambda: iris.iris(allocator_type="malloc", world=world)),
        (ValueError, lambda: iris.iris(allocator_type=None, world=world)),
        (TypeError, lambda: iris.iris(world=ctx)),
        (TypeError, lambda: ctx.ccl.all_gather(None, out[None])),
        (MemoryError, lambda: ctx.empty(ctx.heap_size + 1, dtype=torch.uint8)),
        (ValueError, lambda: ctx.tracing.enable(0)),
    ]:
        with pytest.raises(error):
            call()


def test_factories_have_iris_defaults_and_errors(ranks):
    ranks(2).run(use_factories)


def move_to_the_heap(world):
    ctx, flat = iris.iris(allocator_type="vmem", world=world), torch.zeros(6, device=world.device)
    with pytest.raises(RuntimeError, match="other views"):
        ctx.as_symmetric(flat[:3])
    matrix, row = flat.view(2, 3), flat[3:]
    with pytest.raises(RuntimeError, match="other views"):
        ctx.as_symmetric(matrix)
    del row
    ctx.as_symmetric(matrix).add_(2)
    return flat.tolist(), matrix.tolist()


def test_vmem_leaves_no_view_behind(ranks):
    assert ranks(2).run(move_to_the_heap) == [([2] * 6, [[2] * 3] * 2)] * 2


def allocate_in_a_row(world):
    ctx = iris.iris(world=world)
    alignment = ctx.heap_size // 16
    for nbytes in (alignment, 100):
        blocks = [ctx.heap.allocate(nbytes, torch.uint8, alignment) for _ in range(15)]
        offsets = {block.data_ptr() - ctx.heap.bases[world.rank] for block in blocks}
        assert len(offsets) == 15 and not any(offset % alignment for offset in offsets)
        del blocks
    assert ctx.heap.allocate(0, torch.float32).shape == (0,)


def test_the_heap_pads_only_as_far_as_the_alignment_needs(ranks):
    ranks(2).run(allocate_in_a_row)


def broadcast_and_time(world):
    ctx = iris.iris(world=world)
    assert (ctx.get_rank(), ctx.get_num_ranks(), ctx.get_device()) == (world.rank, 2, world.device)
    assert ctx.get_device_context().tolist() == [world.rank, 2, *ctx.get_heap_bases().tolist(), *[0] * 17]
    assert ctx.get_device_id() == iris.hip.get_device_id() < iris.hip.count_devices()
    assert 0 < ctx.get_cu_count() <= iris.hip.get_cu_count()
    assert iris.hip.get_arch_string() == world._launcher.hardware.arch
    for value in [torch.ones(2, 2, dtype=torch.bfloat16, device=world.device), np.ones(3), [1, 1], 1.0]:
        got = ctx.broadcast(value if world.rank == 1 else None, 1)
        assert isinstance(got, np.ndarray) and (got == 1).all()
    for value in ["text", {"a": 1}, True, ["a", 1]]:
        got = ctx.broadcast(value if world.rank == 0 else None)
        assert (got, type(got)) == (value, type(value))
    with pytest.raises(ValueError, match="source"):
        ctx.broadcast(None)

    calls = []
    times = iris.do_bench(
        lambda: calls.append("fn"), ctx.barrier, lambda: calls.append("pre"), 2, 3, None, "all"
    )
    assert calls == ["pre", "fn"] * 6 and len(times) == 3
    assert isinstance(iris.do_bench(calls.clear, n_warmup=0, n_repeat=2, quantiles=[0.5]), float)


def test_broadcast_queries_and_timer(ranks):
    ranks(2).run(broadcast_and_time)


def time_a_sleep(world):
    return iris.do_bench(
        lambda: time.sleep(0.01), preamble_fn=lambda: time.sleep(0.2), n_warmup=0, n_repeat=1
    )


@pytest.mark.cpu
def test_do_bench_counts_milliseconds_of_fn_alone(ranks):
    assert 10 <= ranks(1).run(time_a_sleep)[0] < 200


def read_after_barrier(world, kind):
    ctx = iris.iris(world=world)
    x = ctx.zeros(4)
    x.fill_(world.rank + 1)
    ctx.device_barrier() if kind == "device" else ctx.barrier(world._launcher.device.current_stream())
    return world._launcher.on_peer(x, 1 - world.rank).clone().tolist()


@pytest.mark.parametrize("kind", ["device", "stream"])
def test_barriers_order_a_write_before_a_peers_read(ranks, mode, kind):
    assert ranks(2, check=mode == "cpu").run(read_after_barrier, kind) == [[2] * 4, [1] * 4]


def test_a_context_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        iris.iris()


def test_the_logger_follows_its_level(caplog):
    iris.set_logger_level(iris.ERROR)
    iris.logger.warning("hidden")
    iris.set_logger_level(iris.INFO)
    iris.logger.info("shown")
    assert caplog.record_tuples == [("iris", logging.INFO, "shown")]


@pytest.mark.parametrize(
    ("use", "kind", "instead"),
    [
        (lambda: iris.bench, NotImplementedError, "tilewire bench"),
        (lambda: importlib.import_module("tilewire.iris.bench"), ImportError, "tilewire bench"),
        (
            lambda: importlib.import_module("tilewire.iris.experimental.iris_gluon"),
            ImportError,
            "iris.Context",
        ),
        (lambda: importlib.import_module("tilewire.iris.gluon"), ImportError, "iris.Context"),
        (lambda: iris.gluon, NotImplementedError, "iris.Context"),
        (lambda: iris.ccl.Config(use_gluon=True), NotImplementedError, "tw.all_gather"),
        (lambda: iris.hip.malloc_fine_grained, AttributeError, "ctx.empty"),
    ],
)
def test_what_is_left_out_names_our_equivalent(use, kind, instead):
    with pytest.raises(kind, match=instead):
        use()
