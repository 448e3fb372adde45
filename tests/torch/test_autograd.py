"""Each operation's gradients, against torch's for the same computation on one device."""

import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tilewire as tw
from tests.torch.models import BATCH, TOKENS, WIDTH, assert_close, own, random
from tilewire.ops.op import OPS

X, EACH = (BATCH, TOKENS, WIDTH), "each"
WEIGHT, BIAS, STACK = (WIDTH, WIDTH), (WIDTH,), (2, TOKENS, WIDTH)


def rms_norm(xs, residual, weight):
    added = xs.sum(0) + residual
    return torch.nn.functional.rms_norm(added, BIAS, weight, 1e-6), added


def gather_for_three(w, a, q, k, v, q_bias, v_bias):
    products, gathered = tw.all_gather_matmul(
        a, [q.T, k.T, v.T], w, bias=[q_bias, None, v_bias], return_gathered=True
    )
    return *products, gathered


# The whole inputs, as (shape, the dimension that is split); the sharded and the whole computation; and
# how each output is split. None is replicated, and EACH gives each rank one tensor of a stack.
CASES = {
    "all_reduce": ([(STACK, EACH)], lambda w, x: tw.all_reduce(x, w), lambda xs: xs.sum(0), [None]),
    "all_reduce avg": (
        [(STACK, EACH)],
        lambda w, x: tw.all_reduce(x, w, op="avg"),
        lambda xs: xs.mean(0),
        [None],
    ),
    "all_reduce max with ties": (
        [(STACK, EACH)],
        lambda w, x: tw.all_reduce(x.relu() + x.clamp(max=0) - x.detach().frac(), w, op="max"),
        lambda xs: (xs.relu() + xs.clamp(max=0) - xs.detach().frac()).amax(0),
        [None],
    ),
    "reduce_scatter": ([(STACK, EACH)], lambda w, x: tw.reduce_scatter(x, w), lambda xs: xs.sum(0), [0]),
    "reduce_scatter min": (
        [(STACK, EACH)],
        lambda w, x: tw.reduce_scatter(x, w, dim=-1, op="min"),
        lambda xs: xs.amin(0),
        [-1],
    ),
    "all_gather": ([(X, 1)], lambda w, x: tw.all_gather(x, w, dim=1), lambda x: x * 1, [None]),
    "all_to_all": (
        [((2, *STACK), EACH)],
        lambda w, x: tw.all_to_all(x, w),
        lambda xs: xs.transpose(0, 1),
        [EACH],
    ),
    "broadcast": ([(STACK, EACH)], lambda w, x: tw.broadcast(x, w, src=1), lambda xs: xs[1], [None]),
    "all_reduce_rms_norm": (
        [(STACK, EACH), (STACK[1:], None), (BIAS, None)],
        lambda w, *inputs: tw.all_reduce_rms_norm(*inputs, w),
        rms_norm,
        [None, None],
    ),
    "matmul_all_reduce": (
        [(X, -1), (WEIGHT, 1), (BIAS, None)],
        lambda w, a, b, bias: tw.matmul_all_reduce(a, b.T, w, bias=bias),
        torch.nn.functional.linear,
        [None],
    ),
    "matmul_reduce_scatter": (
        [(X, -1), (WEIGHT, 1), (BIAS, None)],
        lambda w, a, b, bias: tw.matmul_reduce_scatter(a, b.T, w, bias=bias),
        torch.nn.functional.linear,
        [1],
    ),
    "matmul_all_gather": (
        [(X, None), (WEIGHT, 0), (BIAS, None)],
        lambda w, a, b, bias: tw.matmul_all_gather(a, b.T, w, bias=bias),
        torch.nn.functional.linear,
        [None],
    ),
    "all_gather_matmul": (
        [(X, 1), (WEIGHT, 0), (BIAS, 0)],
        lambda w, a, b, bias: tw.all_gather_matmul(a, b.T, w, bias=bias),
        torch.nn.functional.linear,
        [-1],
    ),
    "all_gather_matmul of a list": (
        [(X, 1), *[(WEIGHT, 0)] * 3, *[(BIAS, 0)] * 2],
        gather_for_three,
        lambda a, q, k, v, q_bias, v_bias: (a @ q.T + q_bias, a @ k.T, a @ v.T + v_bias, a * 1),
        [-1, -1, -1, None],
    ),
}


def share(world, whole, dim):
    return whole if dim is None else whole[world.rank] if dim == EACH else own(world, whole, dim)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def make_inputs(world, inputs, frozen=()):
    wholes = [
        random(world, *shape, seed=i).requires_grad_(i not in frozen) for i, (shape, _) in enumerate(inputs)
    ]
    shards = [
        share(world, whole, dim).detach().clone().requires_grad_(whole.requires_grad)
        for whole, (_, dim) in zip(wholes, inputs, strict=True)
    ]
    return wholes, shards


def check_gradients(world, case, frozen=(), wrap=lambda fn: fn):
    inputs, sharded, unsharded, splits = CASES[case]
    wholes, shards = make_inputs(world, inputs, frozen)
    wanted, got = as_tuple(unsharded(*wholes)), as_tuple(wrap(sharded)(world, *shards))
    grads = [random(world, *output.shape, seed=("grad", i)) for i, output in enumerate(wanted)]
    torch.autograd.backward(wanted, grads)
    torch.autograd.backward(got, [share(world, grad, dim) for grad, dim in zip(grads, splits, strict=True)])
    for output, whole, dim in zip(got, wanted, splits, strict=True):
        assert_close(output, share(world, whole, dim), case)
    for i, (shard, whole, (_, dim)) in enumerate(zip(shards, wholes, inputs, strict=True)):
        if i not in frozen:
            assert_close(shard.grad, share(world, whole.grad, dim), f"{case}, input {i}")


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_the_unsharded_computation(run, case):
    run(check_gradients, case)


@pytest.mark.parametrize("frozen", [(0,), (1, 2)])
@pytest.mark.parametrize("case", ["matmul_reduce_scatter", "all_gather_matmul"])
def test_some_inputs_need_no_gradient(run, case, frozen):
    run(check_gradients, case, frozen)


def penalise_gradients(outputs, inputs):
    loss = sum(output.square().sum() for output in as_tuple(outputs))
    sum(grad.square().sum() for grad in torch.autograd.grad(loss, inputs, create_graph=True)).backward()


def check_second_derivatives(world, case):
    inputs, sharded, unsharded, _ = CASES[case]
    wholes, shards = make_inputs(world, inputs)
    penalise_gradients(unsharded(*wholes), wholes)
    penalise_gradients(sharded(world, *shards), shards)
    for i, (shard, whole, (_, dim)) in enumerate(zip(shards, wholes, inputs, strict=True)):
        assert_close(shard.grad, share(world, whole.grad, dim), f"{case}, input {i}")


@pytest.mark.cpu
@pytest.mark.parametrize("case", CASES)
def test_second_derivatives_match_too(run, case):
    run(check_second_derivatives, case)


def push_a_tangent(world):
    x = random(world, TOKENS, WIDTH)
    with forward_ad.dual_level():
        assert_close(tw.all_reduce(x, world), world.size * x)
        with pytest.raises(RuntimeError, match="all_reduce has no forward-mode derivative"):
            tw.all_reduce(forward_ad.make_dual(x, x), world)


def test_a_tangent_is_refused_and_not_dropped(run_on, mode):
    run_on(1 if mode == "split" else 2)(push_a_tangent)  # a process has one dual level


class Operators(TorchDispatchMode):
    """Notes the operators of ours that pass through torch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tilewire" and func._opname != "own_slice":
            self.seen.append(func._opname)
        return func(*args, **kwargs or {})


def operators_of(world, case):
    with Operators() as operators:
        check_gradients(world, case)
    return operators.seen


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("case", "backward"),
    [
        ("matmul_all_reduce", []),
        ("matmul_reduce_scatter", ["all_gather_matmul"]),
        ("all_gather_matmul", ["matmul_reduce_scatter", "all_gather"]),
        ("matmul_all_gather", ["matmul_all_reduce"]),
    ],
)
def test_backward_passes_use_the_matching_fused_operation(run, case, backward):
    assert run(operators_of, case) == [[case, *backward]] * 2


def call_without_gradients(world):
    x = random(world, TOKENS, WIDTH)
    with Operators() as operators:
        tw.all_reduce(x, world)
        with torch.no_grad():
            tw.all_reduce(x.requires_grad_(), world)
    return operators.seen


@pytest.mark.cpu
def test_plain_calls_bypass_the_dispatcher(run):
    assert run(call_without_gradients) == [[], []]


def write_through_out(world):
    x, scale = random(world, TOKENS, WIDTH), random(world, WIDTH).requires_grad_()
    loss = (x * scale).sum()
    tw.all_reduce(x, world, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="all_reduce: out= does not support automatic differentiation"):
        tw.all_reduce(x * scale, world, out=x)
    with pytest.raises(RuntimeError, match="all_gather: async_op=True does not support automatic"):
        tw.all_gather(x * scale, world, async_op=True)
    with pytest.raises(ValueError, match="algorithm='fast' does not exist"):
        tw.all_reduce(x * scale, world, algorithm="fast")
    with pytest.raises(TypeError, match=r"world must be a tw\.World"):
        tw.all_reduce(x * scale, None)


def test_out_and_async_op_keep_to_the_rules_of_autograd(run):
    run(write_through_out)


@pytest.mark.parametrize("name", OPS)
def test_public_functions_are_the_declared_ones_and_can_be_sent_to_ranks(name):
    public = getattr(tw, name)
    assert public is OPS[name].function and public.__doc__
    assert pickle.loads(pickle.dumps(public)) is public
