import copy
import functools
from unittest import mock

import pytest
import torch
from torch.library import CustomOpDef
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tilewire as tw
from tests.torch.models import BATCH, MLP_PLAN, TOKENS, WIDTH, Mlp, random
from tests.torch.test_autograd import CASES, check_gradients
from tests.torch.test_layers import both_ways, check_model, with_twin
from tilewire.nn.layers import operators
from tilewire.ops.core import gradients, registration
from tilewire.ops.op import OPS


def train_compiled(world, sequence_parallel, backend):
    torch.compiler.reset()
    model, sharded = with_twin(world, Mlp(), MLP_PLAN, sequence_parallel)
    compiled = torch.compile(sharded, backend=backend, fullgraph=True, dynamic=True)
    check_model(world, model, compiled, sequence_parallel)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_model(world, model, compiled, sequence_parallel, tokens=3 * TOKENS)


@pytest.mark.slow
@both_ways
def test_a_sharded_mlp_compiles_once_for_any_token_count(run_compiled, sequence_parallel):
    run_compiled(train_compiled, sequence_parallel, "inductor")


def train_a_compiled_copy(world):
    torch.compiler.reset()
    model, sharded = with_twin(world, Mlp(), MLP_PLAN, True)
    compiled = torch.compile(copy.deepcopy(sharded), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        check_model(world, model, compiled, True)


@pytest.mark.cpu
def test_a_copy_that_first_runs_compiled_sums_its_gradients_once(run):
    run(train_a_compiled_copy)


def compile_every_case(world):
    for case in CASES:
        torch.compiler.reset()
        check_gradients(world, case, wrap=torch.compile(backend="aot_eager", fullgraph=True))


@pytest.mark.slow
@pytest.mark.cpu
def test_every_operation_compiles_forward_and_backward(run):
    run(compile_every_case)


def keep_collectives(context, operator, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE if operator.namespace == "tilewire" else CheckpointPolicy.PREFER_RECOMPUTE
    )


def train_compiled_checkpoint(world, has_policy):
    torch.compiler.reset()
    contexts = functools.partial(create_selective_checkpoint_contexts, keep_collectives)
    options = {"context_fn": contexts} if has_policy else {}

    def call(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False, **options)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    check_model(world, *with_twin(world, Mlp(), MLP_PLAN, True), True, compiled, tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("has_policy", [False, True])
def test_checkpointing_and_autocast_compile(run, has_policy):
    run(train_compiled_checkpoint, has_policy)


def compile_tempting_calls(world):
    def calls(x):
        tw.all_gather(x, world)  # unused
        first, again = tw.all_reduce(x, world), tw.all_reduce(x, world)  # alike
        work = tw.all_to_all(x, world, async_op=True)
        tw.broadcast(x, world, src=1, out=x, config=tw.Config(comm_sms=1))
        return work.wait(), again, first  # wanted in another order

    x = random(world, TOKENS, WIDTH, seed=world.rank)
    eager_x, compiled = x.clone(), torch.compile(calls, fullgraph=True)
    wanted = calls(eager_x)
    with mock.patch.object(registration, "run", wraps=registration.run) as carried_out:
        torch.testing.assert_close((compiled(x), x), (wanted, eager_x), rtol=0, atol=0)
    return [call.args[0].name for call in carried_out.call_args_list]


@pytest.mark.slow
@pytest.mark.cpu
def test_the_compiler_keeps_every_collective_in_its_place(run):
    order = ["all_gather", "all_reduce", "all_reduce", "all_to_all", "broadcast"]
    assert run(compile_tempting_calls) == [order] * 2


def opcheck(world, name, checks):
    x, b, bias = (random(world, *shape).requires_grad_() for shape in [(BATCH, 4, 8), (8, 6), (6,)])
    setting = (world._name, "auto", None)
    arguments = {
        "all_reduce": (x, "sum", *setting),
        "all_gather": (x, 1, *setting),
        "reduce_scatter": (x, 1, "sum", *setting),
        "all_to_all": (x, 1, 2, [1, 3], None, world.rank, *setting),
        "broadcast": (x, 1, *setting),
        "all_reduce_rms_norm": (x, x.detach() + 1, b.detach()[:, 0].requires_grad_(), 1e-6, 1.0, *setting),
        "merge_attention": (x.detach(), x.detach()[..., 0], b.detach()[:4, 0], 1, 2.0, True, *setting),
        "matmul_all_reduce": (x, b, bias, *setting),
        "matmul_reduce_scatter": (x, b, bias, -2, *setting),
        "matmul_all_gather": (x, b, bias, *setting),
        "all_gather_matmul": (x, [b], [bias], -2, True, *setting),
        "own_slice": (x, 1, world._name),
        "for_shards": (x, world._name),
        "column_linear": (x, b.detach().T.requires_grad_(), bias, world._name),
        "local_linear": (x, b.detach().T.requires_grad_(), bias, world._name, None),
        "all_gather_for_shards": (x, 1, world._name),
    }
    operator = getattr(torch.ops.tilewire, name).default
    return set(torch.library.opcheck(operator, arguments[name], test_utils=checks).values())


@pytest.mark.cpu
@pytest.mark.parametrize(
    "name",
    [
        *OPS,
        *(name for name, op in (vars(gradients) | vars(operators)).items() if isinstance(op, CustomOpDef)),
    ],
)
@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(("test_schema", "test_autograd_registration", "test_faketensor"), id="eager"),
        pytest.param("test_aot_dispatch_dynamic", id="compiled", marks=pytest.mark.slow),
    ],
)
def test_opcheck(run, name, checks):
    assert run(opcheck, name, checks) == [{"SUCCESS"}] * 2
