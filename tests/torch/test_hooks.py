"""What a program has attached to a model's layers takes part in the sharded model, or is refused."""

import contextlib
import copy
import functools
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tilewire as tw
from tests.torch.models import BATCH, MLP_PLAN, TOKENS, WIDTH, assert_close, random, seeded
from tests.torch.test_checks import Between, compiled, compiled_in_a_function, eager, unchanged
from tests.torch.test_layers import both_ways, check_model
from tilewire.nn.step.scope import scope_of

pytestmark = pytest.mark.cpu

WRAPS = [eager, *(pytest.param(f, marks=pytest.mark.slow) for f in (compiled, compiled_in_a_function))]


def twins(world):
    model = seeded(world, nn.Sequential(nn.PReLU(), Between(unchanged)))
    return model, copy.deepcopy(model)


def steer(world, is_hooked_first, wrap):
    torch.compiler.reset()
    model, sharded = twins(world)
    if not is_hooked_first:
        tw.nn.parallelize(sharded, world, MLP_PLAN)
    for either in model, sharded:
        either[1].up.register_forward_hook(lambda _, args, h, m=either: m[0](h) * args[0][..., :1])
    if is_hooked_first:
        tw.nn.parallelize(sharded, world, MLP_PLAN)
    wrapped = wrap(sharded)
    check_model(world, model, sharded, False, lambda m, x: wrapped(x) if m is sharded else m(x))


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_a_hook_that_changes_a_shard_is_checked_with_the_model(run, is_hooked_first, wrap):
    run(steer, is_hooked_first, wrap)


def mix(model, _, args, h):
    return model[0](h) * args[0][..., :1]


def steer_between_steps(world, wrap):
    """The hook comes after a check, goes, and comes again on another layer."""
    model, sharded = twins(world)
    tw.nn.parallelize(sharded, world, MLP_PLAN)
    wrapped = wrap(sharded)
    for layer in None, "1", None, "1.up", None, "1.up":
        with contextlib.ExitStack() as hooks:
            for either in model, sharded:
                either.zero_grad()
                if layer:
                    hook = functools.partial(mix, either)
                    hooks.enter_context(either.get_submodule(layer).register_forward_hook(hook))
            torch.compiler.reset()  # whose guards leave hooks out
            check_model(world, model, sharded, False, lambda m, x: wrapped(x) if m is sharded else m(x))


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_hook_that_is_added_between_steps_is_checked(run, wrap):
    run(steer_between_steps, wrap)


def count_checks(world):
    (_, model), x, checks = twins(world), random(world, BATCH, TOKENS, WIDTH), []
    checker = scope_of(tw.nn.parallelize(model, world, MLP_PLAN)).checker
    with mock.patch.object(checker, "check", wraps=checker.check) as check:
        for _ in range(4):
            with model[1].up.register_forward_hook(functools.partial(mix, model)):
                model(x)
            checks.append(check.call_count)
    assert 0 < checks[1] == checks[-1]


def test_a_hook_that_is_added_for_every_step_is_not_checked_at_every_step(run):
    run(count_checks)


def watch_on_one_rank(world):
    (model, sharded), x, seen = twins(world), random(world, BATCH, TOKENS, WIDTH), []
    tw.nn.parallelize(sharded, world, MLP_PLAN)
    for _ in range(2):
        if world.rank == 0:
            sharded[1].down.register_forward_hook(lambda _, args, y: seen.append(y) or y)
        assert_close(sharded(x), model(x))
    assert len(seen) == (3 if world.rank == 0 else 0)


def test_one_rank_may_watch_with_a_hook_that_returns_what_it_was_given(run):
    run(watch_on_one_rank)


def refuse_to_ablate_later(world):
    (_, model), x = twins(world), random(world, BATCH, TOKENS, WIDTH)
    tw.nn.parallelize(model, world, MLP_PLAN)(x)
    model[1].up.register_forward_hook(lambda *given: ablate(*given) or given[-1])
    with pytest.raises(tw.TilewireError, match=r"1\.down would get other numbers"):
        model(x)


def test_a_hook_that_returns_what_it_wrote_to_is_checked(run):
    run(refuse_to_ablate_later)


def scale_in_place(block, _, args, h):
    h.mul_(block.a)


def hook_everything(world, sequence_parallel):
    model, sharded = twins(world)
    for either in model, sharded:
        block = either[1]
        block.up.register_forward_pre_hook(lambda _, args, named: ((2 * args[0],), named), with_kwargs=True)
        block.up.register_forward_hook(functools.partial(scale_in_place, block))
        block.down.register_forward_hook(lambda _, args, y: y.cumsum(1))
        block.down.register_full_backward_pre_hook(lambda _, grads: (grads[0] / 2,))
    tw.nn.parallelize(sharded, world, MLP_PLAN | {"1": "sequence"}, sequence_parallel=sequence_parallel)
    check_model(world, model, sharded, False)


@both_ways
def test_a_shard_keeps_the_hooks_of_its_layer(run, sequence_parallel):
    run(hook_everything, sequence_parallel)


def watch(world):
    (_, model), seen = twins(world), []
    handle = model[1].down.register_forward_hook(lambda _, args, y: seen.append(y.clone().mul_(2)))
    tw.nn.parallelize(model, world, MLP_PLAN)
    y = model(x := random(world, BATCH, TOKENS, WIDTH))
    handle.remove()
    model(x)
    assert_close(*seen, 2 * y)


def test_a_hook_that_watches_sees_only_real_steps_until_its_handle_removes_it(run):
    run(watch)


def ablate(_, args, h):
    h[..., 3] = 0


def ablate_its_data(_, args, h):
    torch.zeros(h.shape[:-1], out=h.data[..., 3])


def refuse_to_ablate(world, hook, grad_mode):
    _, model = twins(world)
    model[1].up.register_forward_hook(hook)
    tw.nn.parallelize(model, world, MLP_PLAN)
    with grad_mode(), pytest.raises(tw.TilewireError, match=r"1\.down would get other numbers"):
        model(random(world, BATCH, TOKENS, WIDTH))


@pytest.mark.parametrize(
    ("hook", "grad_mode"),
    [(ablate, torch.enable_grad), (ablate, torch.inference_mode), (ablate_its_data, torch.no_grad)],
)
def test_a_hook_that_writes_to_one_feature_is_refused(run, hook, grad_mode):
    run(refuse_to_ablate, hook, grad_mode)


def double(layer):
    layer.forward = types.MethodType(lambda self, x: 2 * nn.Linear.forward(self, x), layer)


ATTACHED = {
    "prune.remove": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "remove_spectral_norm": nn.utils.spectral_norm,
    "remove_parametrizations": parametrizations.weight_norm,
    "whole gradient of its weight": lambda layer: layer.weight.register_hook(torch.triu),
    "whole gradient of its bias": lambda layer: layer.bias.register_post_accumulate_grad_hook(print),
    "forward replaced": double,
}


def refuse_to_lose(world):
    for message, attach in ATTACHED.items():
        _, model = twins(world)
        attach(layer := model[1].down)
        with pytest.raises(ValueError, match=rf"1\.down has .*{message}.*a plan that leaves it out"):
            tw.nn.parallelize(model, world, MLP_PLAN)
        assert model[1].down is layer and type(model[1].up) is nn.Linear


def test_what_a_shard_would_lose_is_refused(run):
    run(refuse_to_lose)


def freeze_a_parametrization(world):
    model, sharded = twins(world)
    for either in model, sharded:
        parametrizations.weight_norm(either[1].up).parametrizations.weight.original0.data *= 2
    tw.nn.parallelize(sharded.requires_grad_(False), world, MLP_PLAN)
    assert_close(*(either(random(world, BATCH, TOKENS, WIDTH)) for either in (sharded, model)))


def test_a_frozen_parametrization_gives_the_shard_its_values(run):
    run(freeze_a_parametrization)
