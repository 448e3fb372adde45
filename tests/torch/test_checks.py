"""A sharded model is right or refused, whatever its code does between the sharded layers."""

import copy
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import tilewire as tw
from tests.torch.models import BATCH, MLP_PLAN, TOKENS, WIDTH, assert_close, random, seeded
from tests.torch.test_layers import both_ways, check_model, whole_gradients, with_twin
from tilewire.nn.check import checker

pytestmark = pytest.mark.cpu


class Between(nn.Module):
    """An MLP with `how(self, hidden, x)` between its layers. No name says what anything is for."""

    def __init__(self, how):
        super().__init__()
        self.how, self.is_on = how, False
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.a, self.b, self.c = nn.Parameter(torch.ones(1)), nn.Linear(WIDTH, 1), nn.PReLU()

    def forward(self, x):
        return self.down(self.how(self, self.up(x), x))


def scale(m, h, x):
    return h * m.a


def gate(m, h, x):
    return h * m.b(x).sigmoid()


def gate_in_place(m, h, x):
    h = h.clone()
    h[..., :].mul_(x[..., :1])
    return h


def gate_into_a_buffer(m, h, x):
    both = torch.zeros(*h.shape, 2, device=h.device)
    both[..., 0], both[..., 1] = h, m.b(x)
    return both.prod(-1)


def twice(m, h, x):
    return m.c(h) * m.c(m.b(x))


class Outside(nn.Module):
    """It uses a parameter and a result of the MLP's, and the MLP a result of its own, behind the calls."""

    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Between(Outside.remember)

    @staticmethod
    def remember(m, h, x):
        m.seen = m.b(x)
        return h * m.a * m.seen * m.given

    def forward(self, x):
        self.mlp.given = self.norm(x)[..., :1]
        y = self.mlp(x) * self.mlp.a + self.mlp.seen
        self.mlp.given = self.mlp.seen = None
        return y


def compare(world, model, sequence_parallel=False):
    model = nn.Sequential(nn.LayerNorm(WIDTH), model)
    check_model(world, *with_twin(world, model, MLP_PLAN, sequence_parallel), sequence_parallel)


@pytest.mark.parametrize("how", [scale, gate, gate_in_place, gate_into_a_buffer, twice])
def test_a_whole_tensor_that_meets_a_shard_gets_its_whole_gradient(run, how):
    run(compare, Between(how))


@both_ways
def test_tensors_that_pass_behind_the_calls(run, sequence_parallel):
    run(compare, Outside(), sequence_parallel)


def softmax(m, h, x):
    return h.softmax(-1)


def normalise(m, h, x):
    return nn.functional.rms_norm(h, h.shape[-1:])


def halves(m, h, x):
    first, second = h.chunk(2, -1)
    return torch.cat([first * second, second], -1)


def add_whole(m, h, x):
    return h + x


def read_weight(m, h, x):
    return h * m.up.weight.norm()


def refuse(world, how, message):
    model = Between(how)
    nn.init.zeros_(seeded(world, model).up.weight)  # which would hide the fault from a real step
    sharded = tw.nn.parallelize(nn.Sequential(model), world, MLP_PLAN)
    for _ in range(2):
        with pytest.raises(tw.TilewireError, match=message):
            sharded(random(world, BATCH, TOKENS, WIDTH))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (softmax, r"0\.down would get other numbers.*colwise_gather"),
        (normalise, r"0\.down would get other numbers"),
        (halves, r"0\.down would get other numbers.*tw\.nn\.Packed"),
        (add_whole, "0 cannot work on this rank's share.*must match.*leave them out of the plan"),
        (read_weight, r"0 reads the weight of 0\.up itself"),
    ],
)
def test_what_mixes_the_ranks_features_is_refused(run, how, message):
    run(refuse, how, message)


def only_in_training(m, h, x):
    return gate(m, h, x) if m.training else h


def only_with_gradients(m, h, x):
    return gate(m, h, x) if torch.is_grad_enabled() else h


def module_when_on(m, h, x):
    return m.c(h) if m.is_on else h


def parameter_when_on(m, h, x):
    return h * m.a if m.is_on else h


def change_after_the_first_step(world, how, wrap):
    torch.compiler.reset()
    model, sharded = with_twin(world, nn.Sequential(Between(how)), MLP_PLAN, False)
    wrapped = wrap(sharded)
    sharded.train(how is not only_in_training)
    with torch.set_grad_enabled(how is not only_with_gradients):
        wrapped(random(world, BATCH, TOKENS, WIDTH).requires_grad_())
    model[0].is_on = sharded.train()[0].is_on = True
    check_model(world, model, sharded, False, lambda m, x: wrapped(x) if m is sharded else m(x))


def eager(model):
    return model


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def compiled_in_a_function(model):
    return torch.compile(lambda x: model(x * 1), backend="aot_eager", fullgraph=True)


def compiled_layer_by_layer(model):
    model[0].compile(backend="aot_eager", fullgraph=True)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        eager,
        *(
            pytest.param(f, marks=pytest.mark.slow)
            for f in (compiled, compiled_in_a_function, compiled_layer_by_layer)
        ),
    ],
)
@pytest.mark.parametrize("how", [only_in_training, only_with_gradients, module_when_on, parameter_when_on])
def test_a_new_kind_of_step_is_checked_again(run, how, wrap):
    run(change_after_the_first_step, how, wrap)


def refuse_compiled(world, wrap):
    torch.compiler.reset()
    model = wrap(tw.nn.parallelize(seeded(world, nn.Sequential(Between(softmax))), world, MLP_PLAN))
    with pytest.raises(tw.TilewireError, match="would get other numbers"):
        model(random(world, BATCH, TOKENS, WIDTH))


@pytest.mark.parametrize("wrap", [compiled, compiled_in_a_function])
def test_a_compiled_model_is_refused_too(run, wrap):
    run(refuse_compiled, wrap)


def thaw(world):
    model, sharded = with_twin(world, Between(scale), MLP_PLAN, False)
    sharded.requires_grad_(False)(random(world, BATCH, TOKENS, WIDTH))
    check_model(world, model, sharded.requires_grad_(), False)


def test_a_parameter_that_is_thawed_later_is_summed(run):
    run(thaw)


def sum_by_hand(world, when):
    model, seen = seeded(world, Between(scale)), []
    sharded = copy.deepcopy(model)

    def add_hooks():
        sharded.a.register_hook(seen.append)
        sharded.a.register_hook(lambda grad: tw.all_reduce(grad, world))

    if when == "before":
        add_hooks()
    tw.nn.parallelize(sharded, world, MLP_PLAN)
    if when == "later":
        sharded(random(world, BATCH, TOKENS, WIDTH))
        add_hooks()
    check_model(world, model, sharded, False)
    assert_close(*seen, model.a.grad)


@pytest.mark.parametrize("when", ["before", "later"])
def test_a_hook_of_the_users_does_not_sum_a_second_time(run, when):
    run(sum_by_hand, when)


def leave_no_mark(world):
    model = nn.Sequential(Between(gate), nn.BatchNorm1d(TOKENS), nn.Dropout(0.5))
    model, sharded = with_twin(world, model, MLP_PLAN, False)
    x, seen, results = random(world, BATCH, TOKENS, WIDTH), [], []
    sharded[0].register_forward_hook(lambda *arguments: seen.append(arguments[-1]))
    with mock.patch.object(checker, "rehearse", wraps=checker.rehearse) as rehearse:
        for either in model, sharded:
            torch.manual_seed(0)
            results.append([either(x) for _ in range(2)])
    assert rehearse.call_count == 1 and len(seen) == 2
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(sharded[1].state_dict(), model[1].state_dict())


def test_the_check_runs_once_and_leaves_no_mark(run):
    run(leave_no_mark)


def give_different_batches(world):
    sharded = tw.nn.parallelize(seeded(world, Between(scale)), world, MLP_PLAN)
    with pytest.raises(tw.TilewireError, match="Between was given different inputs on different ranks"):
        sharded(random(world, BATCH, TOKENS, WIDTH, seed=world.rank))
    with pytest.raises(ValueError, match=rf"takes {WIDTH} features, and got a tensor of shape \(2, 3\)"):
        sharded(random(world, 2, 3))


def test_bad_inputs_are_named(run):
    run(give_different_batches)


class Dropping(nn.Module):
    """With weights that pass ones through, its results are its masks."""

    def __init__(self, is_functional):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.is_functional, self.inner, self.outer = is_functional, nn.Dropout(), nn.Dropout()

    def forward(self, x):
        inner, outer = [nn.functional.dropout] * 2 if self.is_functional else [self.inner, self.outer]
        hidden = inner(self.up(x))
        return outer(self.down(hidden)), hidden


def drop(world, is_functional, sequence_parallel):
    model = nn.Sequential(seeded(world, Dropping(is_functional)))
    model = tw.nn.parallelize(model, world, MLP_PLAN, sequence_parallel=sequence_parallel)
    x, results = random(world, BATCH, TOKENS, WIDTH).requires_grad_(), []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(0)
        y, hidden = call(x)
        results.append((torch.autograd.grad(y.square().sum(), x), torch.rand(4)))
    torch.testing.assert_close(*results)  # a checkpoint draws the same again
    assert not torch.equal(model(x)[1] == 0, hidden == 0)
    return y == 0, hidden == 0, torch.rand(4)


@pytest.mark.parametrize(
    ("is_functional", "sequence_parallel"), [(False, False), (True, False), (False, True)]
)
def test_dropout_draws_alike_on_whole_tensors_and_differently_on_shards(
    run, is_functional, sequence_parallel
):
    first, second = run(drop, is_functional, sequence_parallel)
    assert torch.equal(first[0], second[0]) != sequence_parallel
    assert 0.4 < (first[1] == second[1]).float().mean() < 0.6
    assert torch.equal(first[2], second[2])


def drop_after_reseeding(world, wrap):
    torch.compiler.reset()
    model = wrap(tw.nn.parallelize(nn.Sequential(seeded(world, Dropping(False))), world, MLP_PLAN))
    x = random(world, BATCH, TOKENS, WIDTH)
    model(x)
    torch.manual_seed(world.rank)
    return [(model(x)[0] == 0, torch.rand(4)) for _ in range(2)]


@pytest.mark.parametrize("wrap", [eager, pytest.param(compiled, marks=pytest.mark.slow)])
def test_ranks_that_are_seeded_apart_between_steps_drop_alike_and_keep_their_own_draws(run, wrap):
    first, second = run(drop_after_reseeding, wrap)
    own = torch.Generator().manual_seed(1)
    for (mask, _), (same_mask, drawn) in zip(first, second, strict=True):
        assert torch.equal(mask, same_mask) and torch.equal(drawn, torch.rand(4, generator=own))
    assert not torch.equal(first[0][0], first[1][0])


def drop_compiled(world):
    torch.compiler.reset()
    model = compiled(tw.nn.parallelize(nn.Sequential(seeded(world, Dropping(False))), world, MLP_PLAN))
    return [y == 0 for y in model(random(world, BATCH, TOKENS, WIDTH))]


@pytest.mark.slow
def test_so_does_a_compiled_dropout_module(run):
    first, second = run(drop_compiled)
    assert torch.equal(first[0], second[0]) and 0.4 < (first[1] == second[1]).float().mean() < 0.6


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.chosen = nn.ModuleList([Between(gate), Between(scale)]), 0

    def forward(self, x):
        return self.experts[self.chosen](x)


def choose_another_expert(world):
    model, sharded = with_twin(world, Experts(), MLP_PLAN, False)
    sharded(random(world, BATCH, TOKENS, WIDTH))
    model.chosen = sharded.chosen = 1
    check_model(world, model, sharded, False)
    assert_close(whole_gradients(sharded)["experts.1.a"], model.experts[1].a.grad)


def test_a_block_that_first_runs_later_is_checked_then(run):
    run(choose_another_expert)


class GathersByHand(Between):
    def forward(self, x, lock):
        hidden = self.how(self, self.up(x), x)
        return self.down(tw.all_gather(hidden, self.up.world, dim=-1) if lock else hidden)


def unchanged(m, h, x):
    return h


def call_own_collectives(world):
    model, sharded = with_twin(world, GathersByHand(unchanged), {"up": "colwise"}, False)
    check_model(world, model, sharded, False, lambda m, x: m(x, threading.Lock() if m is sharded else None))
    _, sharded = with_twin(world, GathersByHand(scale), {"up": "colwise"}, False)
    with pytest.raises(tw.TilewireError, match=r"calls all_gather itself.*a module of its own"):
        sharded(random(world, BATCH, WIDTH), True)


def give_shards(world):
    model, sharded = with_twin(world, nn.Sequential(nn.PReLU(), nn.Linear(WIDTH, 4)), {"1": "rowwise"}, False)
    x = random(world, BATCH, WIDTH)
    wanted, got = model(x), sharded(x.chunk(world.size, -1)[world.rank])
    (wanted.square().sum() + got.square().sum()).backward()
    assert_close(got, wanted)
    assert_close(sharded[0].weight.grad, model[0].weight.grad)


@pytest.mark.parametrize("program", [call_own_collectives, give_shards])
def test_a_model_that_is_written_for_shards_runs(run, program):
    run(program)


def flex(m, h, x):
    heads = h.unflatten(-1, (-1, 16)).transpose(1, 2)
    return flex_attention(heads, heads, heads).transpose(1, 2).flatten(2)


@torch.no_grad()
def attend_flexibly(world):
    model, sharded = with_twin(world, Between(flex), MLP_PLAN, False)
    assert_close(*(either(random(world, BATCH, TOKENS, WIDTH)) for either in (sharded, model)))


@pytest.mark.slow
def test_an_operator_that_takes_functions_is_checked_as_one_step(run):
    run(attend_flexibly)
