"""Sequence parallelism: any length, and any module among the layers."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewire as tw
from tests.torch.models import BATCH, MLP_PLAN, WIDTH, Attention, Mlp, assert_close, random
from tests.torch.test_checks import compiled, eager
from tests.torch.test_layers import PLAN, check_model, whole_gradients, with_twin
from tilewire.nn.layers import projections
from tilewire.ops.core import registration, routing

pytestmark = pytest.mark.cpu

REGION = {"layers": "sequence"}


class Stack(nn.Module):
    def __init__(self, *layers, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call, self.skipped = nn.ModuleList(layers), call, None

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = x if index == self.skipped else self.call(layer, x)
        return x


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.RMSNorm(WIDTH), inner

    def forward(self, x):
        return x + self.inner(self.norm(x))


def any_length(world, tokens):
    model = Stack(Residual(Attention()), Residual(Gated()), Mlp())
    model.layers[0].inner.q_norm.requires_grad_(tokens > 1)  # one token's query has no effect
    model, sharded = with_twin(world, model, PLAN | REGION | {"gate": "colwise"}, True)
    lengths = []
    for layer in sharded.layers:
        layer.norm.register_forward_hook(lambda _, args, y: lengths.append(y.shape[1]))
    check_model(world, model, sharded, sliced=False, tokens=tokens)
    assert lengths == [(tokens + 1) // 2] * 3


@pytest.mark.parametrize("tokens", [1, 7])
def test_any_length_works_on_slices(run, tokens):
    run(any_length, tokens)


def two_lengths(world, reentrant):
    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=reentrant)

    model, sharded = with_twin(
        world, Stack(Mlp(bias=False), Residual(Attention()), call=call), PLAN | REGION, True
    )
    for either in model, sharded:
        outputs = [either(random(world, BATCH, tokens, WIDTH).requires_grad_()) for tokens in (5, 6)]
        sum(y.square().sum() for y in outputs).backward()
    gradients = whole_gradients(sharded)
    for name, parameter in model.named_parameters():
        assert_close(gradients[name], parameter.grad, name)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpoint_recomputes_with_the_length_of_its_own_pass(run, reentrant):
    run(two_lengths, reentrant)


def compile_checkpoints(world):
    torch.compiler.reset()
    model = Stack(Residual(Gated()), Mlp(), call=lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    model, sharded = with_twin(world, model, MLP_PLAN | REGION | {"gate": "colwise"}, True)
    for tokens in 6, 7:
        check_model(world, model, compiled(sharded), sliced=False, tokens=tokens)


@pytest.mark.slow
def test_checkpoints_compile_for_any_length(run):
    run(compile_checkpoints)


class Mixer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.scale = how, nn.Parameter(torch.ones(WIDTH))
        self.table = nn.Parameter(torch.ones(8, WIDTH))

    def forward(self, x):
        return self.how(self, x) * self.scale


def running_sum(m, x):
    return x.cumsum(1)


def centre(m, x):
    return x - x.mean(-2, keepdim=True) / 2


def add_positions(m, x):
    return x + m.table[: x.shape[1]]


def count_positions(m, x):
    return x * torch.arange(x.shape[1], device=x.device)[:, None]


def mix(world, how):
    model, sharded = with_twin(world, Stack(Residual(Mixer(how)), Mlp(bias=False)), MLP_PLAN | REGION, True)
    sharded(random(world, 1, 1, WIDTH).requires_grad_())  # one token shows no mixing
    check_model(world, model, sharded, sliced=False, tokens=7)


@pytest.mark.parametrize("how", [running_sum, centre, add_positions, count_positions])
def test_a_module_that_is_not_tokenwise_sees_all_tokens(run, how):
    run(mix, how)


def roll_after(layer, x):
    return layer(x).roll(1, 1)


def mix_between_layers(world):
    check_model(
        world,
        *with_twin(world, Stack(Mlp(bias=False), Mlp(bias=False), call=roll_after), MLP_PLAN | REGION, True),
        False,
    )


def test_so_does_the_code_between_the_layers(run):
    run(mix_between_layers)


def skip_a_layer(world, index, wrap):
    torch.compiler.reset()
    model, sharded = with_twin(world, Stack(Mlp(bias=False), Mlp(bias=False)), MLP_PLAN | REGION, True)
    wrapped = wrap(sharded)
    wrapped(random(world, BATCH, 4, WIDTH))
    model.skipped = sharded.skipped = index
    check_model(world, model, wrapped, sliced=False)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("wrap", [eager, pytest.param(compiled, marks=pytest.mark.slow)])
def test_a_layer_may_be_left_out_of_a_later_step(run, index, wrap):
    run(skip_a_layer, index, wrap)


def give_slices_to_a_mixer(world):
    _, sharded = with_twin(world, Stack(Mlp(), call=roll_after), MLP_PLAN, True)
    with pytest.raises(tw.TilewireError, match=r"Stack is given this rank's tokens.*uses roll.*'sequence'"):
        sharded(random(world, BATCH, 4, WIDTH))


def test_a_model_that_takes_slices_and_mixes_them_is_refused(run):
    run(give_slices_to_a_mixer)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = Mlp()

    def forward(self, x, target):
        return (self.mlp(x) - target).square().sum()


def sum_own_losses(world):
    model, sharded = with_twin(world, WithLoss(), MLP_PLAN, True)
    x, target = (random(world, BATCH, 8, WIDTH, seed=seed) for seed in range(2))
    wanted, got = model(x, target), sharded(*(t.chunk(world.size, 1)[world.rank] for t in (x, target)))
    (wanted + got).backward()
    assert_close(tw.all_reduce(got.detach(), world), wanted.detach())
    assert_close(sharded.mlp.norm.weight.grad, model.mlp.norm.weight.grad)


def test_the_losses_of_a_model_that_takes_slices_add_up(run):
    run(sum_own_losses)


def operations_of_a_step(world):
    _, sharded = with_twin(world, Stack(Residual(Gated())), MLP_PLAN | REGION | {"gate": "colwise"}, True)
    sharded.requires_grad_(False).layers[0].inner.requires_grad_()
    calls, run = [], registration.run

    def note(op, world, inputs, options, outs, algorithm, config, async_op=False):
        calls.append(f"async {op.name}" if async_op else op.name)
        return run(op, world, inputs, options, outs, algorithm, config, async_op)

    with mock.patch.object(registration, "run", note), mock.patch.object(routing, "run", note):
        sharded(random(world, BATCH, 8, WIDTH).requires_grad_()).sum().backward()
    return calls


def test_layers_with_one_input_share_a_fused_gather_and_hide_it_in_the_backward_pass(run):
    forward = ["all_gather_matmul", "matmul_reduce_scatter", "all_gather"]
    backward = ["all_gather_matmul", "async all_gather", "async reduce_scatter", "all_gather"]
    assert run(operations_of_a_step) == [forward + backward] * 2


class WithItsInput(Gated):
    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x) * x.mean(-1, keepdim=True))


class Narrow(Gated):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)


def train_gated(world, block, can_hide):
    models = with_twin(world, Stack(Residual(block)), MLP_PLAN | REGION | {"gate": "colwise"}, True)
    with (
        mock.patch.object(projections, "_can_hide", return_value=can_hide) as asked,
        mock.patch.object(projections, "_multiply_as_one", wraps=projections._multiply_as_one) as joined,
    ):
        check_model(world, *models, sliced=False, tokens=7)
    assert asked.called and joined.called == (can_hide and type(block) is Narrow)


@pytest.mark.parametrize("can_hide", [False, True])
@pytest.mark.parametrize("block", [Narrow, WithItsInput])
def test_either_backward_pass_gives_the_whole_models_gradients(run, block, can_hide):
    run(train_gated, block(), can_hide)


def gathers_of_each_block(world, call, backward):
    """How many gathers have begun when each block's weight gets its gradient, from the last block on."""
    blocks = Stack(Residual(Narrow()), Residual(Gated()), call=call)
    model, sharded = with_twin(world, blocks, MLP_PLAN | REGION | {"gate": "colwise"}, True)
    check_model(world, model, sharded, sliced=False, tokens=7)
    y, counts = sharded(random(world, BATCH, 8, WIDTH)), []
    weights = [layer.inner.gate.weight for layer in sharded.layers]
    with mock.patch.object(projections, "ops", wraps=projections.ops) as ops:
        for weight in weights:
            weight.register_hook(lambda _: counts.append(ops.all_gather.call_count))
        backward(y.sum(), weights)
    return counts


def directly(layer, x):
    return layer(x)


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def once(loss, weights):
    loss.backward()


def twice(loss, weights):
    loss.backward(retain_graph=True)
    loss.backward()


def for_the_last_block(loss, weights):
    loss.backward(inputs=weights[1:])


@pytest.mark.parametrize(
    ("call", "backward", "wanted"),
    [
        (directly, once, [2, 2]),
        (directly, twice, [2, 2, 4, 4]),
        (directly, for_the_last_block, [1]),
        (checkpointed, once, [1, 2]),
    ],
)
def test_a_wide_block_prefetches_the_gather_of_a_narrow_one_before_it(run, call, backward, wanted):
    assert run(gathers_of_each_block, call, backward) == [wanted] * 2
