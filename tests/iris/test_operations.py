"""`ctx.ccl` and `ctx.ops`, with Iris's shapes."""

import pytest
import torch

from tests.support import assert_equal, exact
from tilewire import iris
from tilewire.iris.ccl import Config, ReduceOp
from tilewire.iris.ops import FusedConfig

UNTOUCHED = 999.0


def blank(world, *shape):
    return torch.full(shape, UNTOUCHED, dtype=torch.float16, device=world.device)


def own_tiles(whole, owners, block, rank):
    owner = torch.tensor(owners).repeat_interleave(block, 0).repeat_interleave(block, 1)
    return whole.where(owner[: whole.shape[0], : whole.shape[1]] == rank, UNTOUCHED)


def run_collectives(world):
    ctx, xs = iris.iris(world=world), exact(world, (40, 32), torch.float16)
    x = ctx.as_symmetric(xs[world.rank].to(world.device))
    variants = ["two_shot", "one_shot", "ring", "atomic", "spinlock"]
    for config in [None, *(Config(all_reduce_variant=variant) for variant in variants)]:
        workspace = ctx.ccl.all_reduce_preamble(out := blank(world, 40, 32), x, config)
        assert ctx.ccl.all_reduce(out, x, ReduceOp.SUM, None, False, config, workspace) is workspace
        assert_equal(out, sum(xs), config)
    iris.ccl.all_gather(out := blank(world, 80, 32), x, ctx)
    assert_equal(out, torch.cat(xs))
    ctx.ccl.all_to_all(out := blank(world, 40, 32), x, async_op=True)
    assert_equal(out, torch.cat([theirs.chunk(2, 1)[world.rank] for theirs in xs], 1))
    # In groups of two rows, the tiles are numbered [[0, 2], [1, 3], [4, 5]].
    for distribution, owners in enumerate([[[0, 0], [1, 1], [0, 1]], [[0, 0], [0, 1], [1, 1]]]):
        config = Config(16, 16, 2, all_reduce_distribution=distribution)
        ctx.ccl.reduce_scatter(out := blank(world, 40, 32), x, config=config)
        assert_equal(out, own_tiles(sum(xs), owners, 16, world.rank))
    with pytest.raises(ValueError, match="SUM"):
        ctx.ccl.all_reduce(out, x, ReduceOp.MAX)
    with pytest.raises(ValueError, match=r"\(80, 32\)"):
        ctx.ccl.all_gather(out, x)


def test_collectives(ranks, mode):
    ranks(2, check=mode == "cpu").run(run_collectives)


def run_gemms(world):
    ctx, shapes = iris.iris(world=world), [(48, 32), (32, 64), (64, 64), (48,)]
    lefts, rights, (whole_b, _), biases = (exact(world, shape, torch.float16, largest=2) for shape in shapes)
    a, b, bias = (shards[world.rank].to(world.device) for shards in (lefts, rights, biases))
    products, by_row = [left @ right for left, right in zip(lefts, rights, strict=True)], bias.cpu()[:, None]
    # A GPU compiles each variant for many sizes, and the operations' own tests cover those.
    for variant in ["two_shot", "one_shot", "ring", "atomic", "spinlock"][: 5 if world.mode == "cpu" else 1]:
        config = FusedConfig(all_reduce_variant=variant)
        workspace = ctx.ops.matmul_all_reduce(out := blank(world, 48, 64), a, b, bias, config=config)
        assert_equal(out, sum(products) + by_row, variant)
        assert workspace.matches("matmul_all_reduce", (48, 64, 32), torch.float16, 2, variant)
    ctx.ops.matmul_reduce_scatter(out := blank(world, 48, 64), a, b, config=FusedConfig(32, 32))
    assert_equal(out, own_tiles(sum(products), [[0, 0], [1, 1]], 32, world.rank))
    ctx.ops.matmul_all_gather(out := blank(world, 96, 64), a, b, bias)
    assert_equal(out, torch.cat([c + offset[:, None] for c, offset in zip(products, biases, strict=True)]))
    ctx.ops.all_gather_matmul(out := blank(world, 48, 64), a, whole_b.to(world.device), bias)
    assert_equal(out, torch.cat(lefts, 1) @ whole_b + by_row)
    iris.ops.all_gather_matmul_hbm_buffer(
        ctx, out := blank(world, 48, 64).float(), a, whole_b.to(world.device)
    )
    assert_equal(out, (torch.cat(lefts, 1) @ whole_b).float())
    with pytest.raises(ValueError, match="each row"):
        ctx.ops.matmul_all_reduce(out, a, b, b[0])


def test_fused_gemms(ranks, mode):
    ranks(2, check=mode == "cpu").run(run_gemms)


def forbid_tf32(world):
    ctx, (out, a, b) = iris.iris(world=world), torch.ones(3, 16, 16, device=world.device)
    matmul, config = torch.backends.cuda.matmul, FusedConfig(allow_tf32=False)
    ctx.ops.matmul_all_reduce(out, a, b, config=config)
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with pytest.raises(ValueError, match="allow_tf32=False"):
            ctx.ops.matmul_all_reduce(out, a, b, config=config)
    finally:
        matmul.fp32_precision = before


@pytest.mark.cpu
def test_tf32_is_never_used_against_the_config(ranks):
    ranks(2).run(forbid_tf32)


def scatter_bands(world):
    ctx, shapes = iris.iris(world=world), [(64, 32), (32, 32), (64,)]
    xs, weights, biases = (exact(world, shape, torch.float16, largest=2) for shape in shapes)
    x, weight, bias = (shards[world.rank].to(world.device) for shards in (xs, weights, biases))
    bands = [[0, 0], [0, 0], [1, 1], [1, 1]]

    ctx.ccl.reduce_scatter(out := blank(world, 64, 32), x, config=Config(16, 16, 2))
    assert_equal(out, own_tiles(sum(xs), bands, 16, world.rank))
    operations = [world._launcher.last_choice.problem.op.name]

    whole = sum(a @ b for a, b in zip(xs, weights, strict=True)) + bias.cpu()[:, None]
    # In groups of three rows, the tiles are numbered [[0, 3], [1, 4], [2, 5], [6, 7]].
    for group, owners in [(2, bands), (3, [[0, 0], [0, 1], [0, 1], [1, 1]])]:
        config = FusedConfig(16, 16, group_size_m=group)
        ctx.ops.matmul_reduce_scatter(out := blank(world, 64, 32), x, weight, bias, config=config)
        assert_equal(out, own_tiles(whole, owners, 16, world.rank))
        operations.append(world._launcher.last_choice.problem.op.name)
    return operations


def test_tiles_that_make_bands_need_no_all_reduce(ranks, mode):
    operations, _ = ranks(2, check=mode == "cpu").run(scatter_bands)
    assert operations == ["reduce_scatter", "matmul_reduce_scatter", "matmul_all_reduce"]
