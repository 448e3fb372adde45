"""The tile views and the tile collectives, on shapes that no tile divides."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tests.compiling import compiling_for
from tests.iris.assembly import accesses, assemble
from tests.support import assert_equal, exact
from tilewire import iris

BLOCK_M, BLOCK_N = tl.constexpr(8), tl.constexpr(16)
SIGNALLED = ["one_shot", "two_shot", "reduce_scatter"]
METHODS = [*SIGNALLED, "atomic", "spinlock", "ring", "rows", "columns", "gather", "all_to_all"]


@triton.jit
def collect(x, staged, out, locks, context, M, N, RANK: tl.constexpr, W: tl.constexpr, HOW: tl.constexpr):
    ctx = iris.Context.initialize(context, RANK, W)
    across = tl.cdiv(N, BLOCK_N)
    number = tl.program_id(0)
    place = iris.TileView(number // across, number % across, BLOCK_M, BLOCK_N)
    src, dst = iris.make_tensor_view(x, M, N, N, 1), iris.make_tensor_view(out, M, N, N, 1)
    pointers, mask = src.tile_ptr(place)
    tile = iris.Tile(place.pid_m, place.pid_n, BLOCK_M, BLOCK_N, tl.load(pointers, mask=mask, other=99))
    if HOW == "atomic":
        ctx.all_reduce_atomic(tile, dst)
    elif HOW == "spinlock":
        ctx.all_reduce_spinlock(tile, dst, locks)
    elif HOW == "ring":
        ctx.all_reduce_ring(place, src, dst)
    elif HOW == "rows":
        ctx.all_gather(tile, iris.make_tensor_view(out, W * M, N, N, 1), 0)
    elif HOW == "columns":
        ctx.all_gather(tile, iris.TensorView(out, M, W * N, W * N, 1), 1)
    elif HOW == "gather":
        tl.store(dst.tile_ptr(tile)[0], ctx.gather(place, src, (RANK + 1) % W), mask=mask)
    elif HOW == "all_to_all":
        ctx.all_to_all(place, src, dst, N // W)
    else:
        stage = iris.make_tensor_view(staged, M, N, 1, M)
        tl.store(stage.tile_ptr(tile)[0], tile.data, mask=mask)
        tl.debug_barrier()
        tl.atomic_xchg(locks + number, 1, sem="release", scope="sys")
        if HOW == "one_shot":
            ctx.all_reduce_one_shot(tile, stage, dst, locks)
        elif HOW == "two_shot":
            ctx.all_reduce_two_shot(tile, stage, dst, locks)
        else:
            ctx.reduce_scatter(tile, stage, dst, locks)


def expected(how, inputs, rank):
    size, (m, n) = len(inputs), inputs[0].shape
    if how in ("rows", "columns"):
        return torch.cat(inputs, dim=int(how == "columns"))
    if how == "gather":
        return inputs[(rank + 1) % size]
    if how == "all_to_all":
        return torch.cat([x.chunk(size, dim=1)[rank] for x in inputs], dim=1)
    if how != "reduce_scatter":
        return sum(inputs)
    number = torch.arange(m)[:, None] // 8 * triton.cdiv(n, 16) + torch.arange(n) // 16
    run = (int(number.max()) + 1) // size
    owner = (number // run).clamp(max=size - 1) if run else torch.full_like(number, size - 1)
    return sum(inputs) * (owner == rank)


def run_every_method(world, shape, dtype):
    ctx = iris.iris(world=world)
    inputs, tiles = exact(world, shape, dtype), triton.cdiv(shape[0], 8) * triton.cdiv(shape[1], 16)
    x = ctx.as_symmetric(inputs[world.rank].to(world.device))
    for how in METHODS:
        wanted = expected(how, inputs, world.rank)
        staged, out = ctx.zeros_like(x), ctx.zeros(wanted.shape, dtype=dtype)
        locks = ctx.zeros(tiles, dtype=torch.int32)
        arguments = (x, staged, out, locks, ctx.get_device_context(), *shape, world.rank, world.size, how)
        world.launch(collect, (tiles,), *arguments)
        ctx.barrier()
        assert_equal(out, wanted, how)
        assert locks.tolist() == [int(how in SIGNALLED)] * tiles, how


@pytest.mark.parametrize(
    ("size", "shape", "dtype"),
    [
        (2, (19, 42), torch.float16),
        pytest.param(3, (11, 21), torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(3, (5, 9), torch.int32, marks=pytest.mark.slow),  # fewer tiles than ranks
    ],
)
def test_tile_collectives_are_right_and_free_of_races(ranks, mode, size, shape, dtype):
    ranks(size, check=mode == "cpu").run(run_every_method, shape, dtype)


@triton.jit
def describe(x, out):
    view, tile = iris.make_tensor_view(x, 5, 6, 6, 1), iris.TileView(1, 0, 4, 8)
    rows, columns, mask = tile.layout(5, 6)
    config = iris.AllReduceConfig(3, out)
    tl.store(out, tl.min(rows))
    tl.store(out + 1, tl.max(columns))
    tl.store(out + 2, tl.sum(mask.to(tl.int32)))
    tl.store(out + 3, view.number_of_tiles(4, 4))
    tl.store(out + 4, tl.load(view.offset(2, 3).ptr))
    tl.store(config.locks_ptr + 5, config.variant_code)


def describe_views(world):
    out = torch.zeros(6, dtype=torch.int32, device=world.device)
    world.launch(describe, (1,), torch.arange(30, dtype=torch.int32, device=world.device), out)
    return out.tolist()


def test_views_of_constants(ranks):
    assert ranks(2).run(describe_views)[0] == [4, 7, 6, 4, 15, 3]


def arguments_for(how):
    x, words = torch.zeros(8, dtype=torch.float16), torch.zeros(8, dtype=torch.int64)
    return x, x, x, words.int(), words, 64, 64, 1, 2, how


@pytest.mark.cpu
@pytest.mark.parametrize(
    "how", [METHODS[1], *(pytest.param(how, marks=pytest.mark.slow) for how in METHODS[2:])]
)
def test_every_atomic_has_system_scope(how):
    found = accesses(
        assemble(collect, *arguments_for(how)), "atom", "red.", "ld.global.acquire", "ld.global.sys"
    )
    assert all(".sys." in access for access in found)
    assert bool(found) == (how in (*SIGNALLED, "atomic", "spinlock"))


@pytest.mark.cpu
@pytest.mark.other_targets
def test_tile_collectives_compile_for_amd():
    with compiling_for("gfx942"):
        assert "global_atomic" in collect.warmup(*arguments_for("two_shot"), grid=(1,)).asm["amdgcn"]


@pytest.mark.cpu
@pytest.mark.slow
def test_views_work_under_tritons_own_switch_for_its_interpreter():
    program = (
        "import tilewire as tw, tests.iris.test_tiles as t; print(tw.spawn(t.describe_views, 1, mode='cpu'))"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[[4, 7, 6, 4, 15, 3]]\n", done.stderr
