"""Ranks of a sharded model start alike, or are refused."""

import pytest
import torch
from torch import nn

import tilewire as tw
from tests.torch.models import MLP_PLAN, Mlp, random, seeded


def refusals(world):
    def swap_two_rows(model):
        model.up.weight.data[[0, 1]] = model.up.weight.data[[1, 0]]

    for name, change in [
        ("up.weight", swap_two_rows),
        ("norm.bias", lambda model: model.norm.bias.data[-1].neg_()),
        ("scale", lambda model: model.scale.add_(1)),
    ]:
        model = seeded(world, Mlp())
        model.register_buffer("scale", torch.ones(3, dtype=torch.bfloat16))
        if world.rank == 1:
            change(model)
        with pytest.raises(
            ValueError, match=rf"0 and 1 hold different values of {name}, .*(manual_seed|args)"
        ):
            tw.nn.parallelize(model, world, MLP_PLAN)
        assert type(model.up) is nn.Linear
    torch.manual_seed(world.rank)
    for layer in (tw.nn.ColumnParallelLinear, tw.nn.RowParallelLinear):
        with pytest.raises(ValueError, match="different values of weight"):
            layer.from_linear(nn.Linear(8, 8), world)
    return True


def test_different_weights_are_refused(run):
    assert run(refusals) == [True] * 2


def with_dropout(world):
    torch.manual_seed(world.rank)
    model = nn.Sequential(seeded(world, Mlp()), nn.Dropout(0.5))
    tw.nn.parallelize(model, world, MLP_PLAN)
    torch.manual_seed(world.rank)
    return model(random(world, 8, 64))


def test_dropout_on_whole_activations_draws_alike_whatever_the_seeds(run, mode):
    if mode == "split":
        pytest.skip("threads share one generator")
    first, second = run(with_dropout)
    assert torch.equal(first, second) and first.eq(0).any()


def new_layer(world):
    torch.manual_seed(world.rank)
    return tw.nn.full_state_dict(tw.nn.RowParallelLinear(8, 8, world))


def test_a_new_layer_is_one_layer_whatever_the_seeds(run):
    torch.testing.assert_close(*run(new_layer), rtol=0, atol=0)
