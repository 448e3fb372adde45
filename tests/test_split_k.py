"""Split-K gives the same bits every time, and `batch_invariant` gives a row the same bits in any batch."""

import dataclasses
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.compiling import absent_world, call
from tests.support import GEMM_OPERATIONS, assert_same_bits, forget_calls
from tests.test_matmuls import FUSED, SMALL_TILES, by_columns, check
from tilewire.ops.op import OPS
from tilewire.ops.tuning import tiles

INVARIANT = tw.Config(batch_invariant=True)


def split(world, operation, algorithm):
    flat = tw.Config(block_m=16, block_n=64, block_k=32, split_k=2)
    check(
        world,
        operation,
        algorithm,
        (37, 104),
        40,
        bias=True,
        config=dataclasses.replace(SMALL_TILES, split_k=3),
    )
    check(world, operation, algorithm, (3, 72), 72, config=flat, lay_b=by_columns)


@pytest.mark.parametrize(("operation", "algorithm"), FUSED)
def test_every_algorithm_is_right_with_k_split(ranks, operation, algorithm):
    ranks(2).run(split, operation, algorithm)


def wide(world, operation, algorithm):
    """No Config asks for a tile of two blocks, and the interpreter's menu has none."""
    for split_k, width in [(1, 48), (2, 80)]:
        with mock.patch.object(
            tiles, "_menu", return_value=[tiles.Tile(32, 32, 32), tiles.Tile(32, width, 32, 9)]
        ):
            world._launcher.decisions.clear()
            forget_calls(world)
            config = tw.Config(split_k=split_k, group_m=2, gemm_sms=2)
            check(
                world,
                operation,
                algorithm,
                (37, 72),
                2 * width - 8,
                bias=True,
                config=config,
                lay_b=by_columns,
            )
        if OPS[operation].algorithms[algorithm].any_width:
            assert world._launcher.last_choice.config.block_n == width


@pytest.mark.cpu
@pytest.mark.parametrize(("operation", "algorithm"), FUSED)
def test_every_algorithm_is_right_with_tiles_of_two_blocks(ranks, operation, algorithm):
    ranks(2).run(wide, operation, algorithm)


def normal(world, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(world.device)


def repeated(world):
    k = 256 if world.mode == "cpu" else 8192
    a, b = normal(world, 16, k, seed=world.rank), normal(world, 128, k, seed=9).T
    config = tw.Config(split_k=4)
    results = [tw.matmul_all_reduce(a, b, world, algorithm="one_shot", config=config) for _ in range(4)]
    assert world._launcher.last_choice.config.split_k == 4
    return results


def test_split_sums_have_the_same_bits_in_every_run_and_on_every_rank(ranks):
    (first, *rest), others = ranks(2).run(repeated)
    for result in [*rest, *others]:
        assert_same_bits(result, first)


def in_any_batch(world):
    k, counts = (128, [2, 70]) if world.mode == "cpu" else (4096, [2, 16, 64, 130, 512, 2048])
    x = normal(world, counts[-1], k)
    model = torch.nn.Sequential(
        torch.nn.Linear(k, k, device="meta"), torch.nn.Linear(k, k // 2, device="meta")
    )
    model.load_state_dict(
        {name: normal(world, *p.shape) / 8 for name, p in model.state_dict().items()}, assign=True
    )
    tw.nn.parallelize(model, world, {"0": "colwise", "1": "rowwise"}, config=INVARIANT)
    forget_calls(world)
    with torch.no_grad():
        results = [model(x[:count])[:2] for count in counts]
    ran = [(choice.problem.op.name, choice.algorithm) for choice in world._launcher.choices.values()]
    assert len(ran) == 2 * len(counts) and all(algorithm != "unfused" for _, algorithm in ran)
    for result in results:
        assert_same_bits(result, results[0])


def test_a_batch_invariant_model_gives_a_row_the_same_bits_in_any_batch(ranks):
    ranks(2).run(in_any_batch)


@pytest.mark.parametrize("operation", GEMM_OPERATIONS)
def test_batch_invariant_never_splits_k_or_takes_the_vendors_gemm(operation):
    world, splits = absent_world("sm_90"), set()

    def choice(tokens, **how):
        a, weight = (torch.empty(rows, 16384, dtype=torch.bfloat16, device="meta") for rows in (tokens, 256))
        getattr(tw, operation)(a, weight.T, world, **how)
        return world._launcher.last_choice

    for tokens in [4, 16, 64, 256, 1024, 8192]:
        splits.add(choice(tokens, algorithm="sequential").config.split_k)
        invariant = choice(tokens, config=INVARIANT)
        assert invariant.config.split_k == 1 and invariant.algorithm != "unfused"
    assert max(splits) > 1
    with pytest.raises(ValueError, match="'unfused' is not batch-invariant"):
        call(world, operation, "unfused", config=INVARIANT)


def test_a_config_cannot_ask_for_both():
    with pytest.raises(ValueError, match="never splits K; leave out split_k=2"):
        tw.Config(split_k=2, batch_invariant=True)
