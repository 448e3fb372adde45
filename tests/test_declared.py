"""What follows from an operation's declaration. A new operation gets these tests without writing any."""

import contextlib
import inspect
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilewire as tw
from tests.compiling import EVERY_ALGORITHM
from tests.samples import as_tuple, assert_matches, draw, on_device
from tests.support import on_heap
from tilewire.ops.op import OPS


@pytest.mark.parametrize("name", OPS)
def test_the_function_takes_what_the_schema_names_and_its_docstring_names_every_algorithm(name):
    op = OPS[name]
    assert getattr(tw, name) is op.function
    parameters = set(inspect.signature(op.function).parameters) - {"async_op"}
    names = (f"{form}{name}" for form in ("", "scaled_", "compressed_", "quantized_"))
    forms = [getattr(torch.ops.tilewire, each) for each in names if hasattr(torch.ops.tilewire, each)]
    declared = {argument.name for form in forms for argument in form.default._schema.arguments}
    assert parameters == declared - {"rank"} | {"out"}
    assert all(f'"{algorithm}"' in op.function.__doc__ for algorithm in op.algorithms)


def samples(world, name, algorithm):
    served = 0
    for index in range(len(OPS[name].samples(world.size))):
        arguments, wanted = draw(world, name, index)
        if algorithm == "pipelined" and arguments.get("op", "sum") != "sum":
            continue
        got = getattr(tw, name)(**on_device(world, arguments), world=world, algorithm=algorithm)
        assert_matches(got, wanted, (name, algorithm, index))
        served += 1
    return served


@pytest.mark.parametrize(("name", "algorithm"), EVERY_ALGORITHM)
def test_every_algorithm_gives_the_reference_on_the_samples(ranks, name, algorithm):
    assert all(ranks(2).run(samples, name, algorithm))


def traced(world, name):
    arguments, _ = draw(world, name, 0)
    inputs = {key: x for key, x in on_device(world, arguments).items() if torch.is_tensor(x)}

    def call(tensors):
        return getattr(tw, name)(**arguments | tensors, world=world)

    with FakeTensorMode() as mode:
        fakes = as_tuple(call({key: mode.from_tensor(x) for key, x in inputs.items()}))
    others, wanted = draw(world, name, 0, seed=1)
    assert [(x.shape, x.dtype) for x in fakes] == [(x.shape, x.dtype) for x in wanted]
    assert_matches(make_fx(call)(inputs)({key: others[key].to(world.device) for key in inputs}), wanted, name)


@pytest.mark.cpu
@pytest.mark.parametrize("name", OPS)
def test_a_tracer_sees_the_operation_and_its_shapes(ranks, name):
    ranks(2).run(traced, name)


def _strided(x):
    return x.new_zeros(*x.shape[:-1], 2 * x.shape[-1])[..., ::2].copy_(x)


def _misaligned(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _by_columns(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x


def _negated(x):
    return x.neg()._neg_view()


def _overlapping(x, like):
    """A copy of `x`, and an output that starts within it but has a storage of its own."""
    buffer = x.new_zeros(x.numel() + like.numel() + 8)
    return buffer[: x.numel()].view(x.shape).copy_(x), torch.from_dlpack(buffer[8:])[: like.numel()].view(
        like.shape
    )


def mixed(world, seed):
    """All ranks make the same calls, but each lays its own tensors out as it likes."""
    common, own, pending = random.Random(seed), random.Random(f"{seed} {world.rank}"), []
    layouts = [torch.clone, _strided, _misaligned, _by_columns, _negated]
    kinds = [
        (*common.choice(EVERY_ALGORITHM), common.choice([torch.bfloat16, torch.float32])) for _ in range(8)
    ]
    for turn in range(24):
        name, algorithm, dtype = common.choice(kinds)
        op, symmetric = OPS[name], common.random() < 0.3
        arguments, wanted = draw(world, name, 0, dtype, (seed, turn))
        mode = common.choice([contextlib.nullcontext, torch.no_grad, torch.inference_mode])
        with mode():
            place = (lambda x: on_heap(world, x)) if symmetric else (lambda x: own.choice(layouts)(x))
            arguments, first = on_device(world, arguments, place), op.input_names[0]
            outs = [own.choice(layouts)(torch.full_like(x, 99, device=world.device)) for x in wanted]
            aliasing = own.choice(["apart", "overlapping", "same"])
            if aliasing == "same" and arguments[first].shape == wanted[0].shape:
                outs[0] = arguments[first]
            elif aliasing == "overlapping":
                arguments[first], outs[0] = _overlapping(arguments[first], wanted[0])
            if own.random() < 0.7:
                arguments["out"] = outs[0] if len(outs) == 1 else tuple(outs)
            if "async_op" in inspect.signature(op.function).parameters and common.random() < 0.5:
                arguments["async_op"] = True
            result = op.function(**arguments, world=world, algorithm=algorithm)
        pending.append((arguments, result, wanted, (turn, name, algorithm, aliasing)))
    world.barrier()
    for arguments, result, wanted, case in pending:
        if "out" in arguments:  # without a wait
            assert_matches(arguments["out"], wanted, case)
        assert_matches(result.wait() if isinstance(result, tw.Work) else result, wanted, case)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))]
)
def test_calls_mix_with_any_layouts_aliasing_and_grad_modes(ranks, seed):
    ranks(2).run(mixed, seed)
