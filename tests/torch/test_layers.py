import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewire as tw
from benchmarks.architectures import gradient, local, own_gradients
from tests.torch.models import (
    BATCH,
    MLP_PLAN,
    TOKENS,
    WIDTH,
    Attention,
    Mlp,
    assert_close,
    own,
    random,
    seeded,
)

PLAN = {**MLP_PLAN, "qkv": tw.nn.Packed(4, 2, 2), "out": "rowwise"}
both_ways = pytest.mark.parametrize("sequence_parallel", [False, True])


def whole_gradients(model):
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for copied, original in zip(twin.parameters(), model.parameters(), strict=True):
            copied.copy_(gradient(original))
    return tw.nn.full_state_dict(twin)


def check_model(world, model, sharded, sliced, call=lambda model, x: model(x), tokens=TOKENS, tolerance=1e-4):
    """Compare outputs and all gradients. `sliced` says that `sharded` takes and gives this rank's tokens."""

    def share(tensor):
        return own(world, tensor, 1) if sliced else tensor

    x, grad = (random(world, BATCH, tokens, WIDTH, seed=seed) for seed in range(2))
    x_share = share(x).clone().requires_grad_()
    wanted, got = call(model, x.requires_grad_()), call(sharded, x_share)
    wanted.backward(grad)
    got.backward(share(grad).contiguous())
    assert_close(got, share(wanted), "output", tolerance)
    assert_close(x_share.grad, share(x.grad), "input", tolerance)
    check_gradients(model, getattr(sharded, "_orig_mod", sharded), tolerance)


def check_gradients(model, sharded, tolerance=1e-4):
    """Each rank compares its own share, which needs no collective."""
    wanted, wholes = own_gradients(model, sharded), dict(model.named_parameters())
    for name, parameter in sharded.named_parameters():
        assert (parameter.grad is None) == (wholes[name].grad is None), name
        assert_close(local(gradient(parameter)), wanted[name], name, tolerance)


def with_twin(world, model, plan, sequence_parallel):
    model = seeded(world, model)
    return model, tw.nn.parallelize(copy.deepcopy(model), world, plan, sequence_parallel=sequence_parallel)


def train_block(world, sequence_parallel):
    model, sharded = with_twin(world, nn.Sequential(Attention(), Mlp()), PLAN, sequence_parallel)
    assert sharded[0].qkv.weight.shape == (WIDTH, WIDTH) and sharded[1].down.weight.shape == (
        WIDTH,
        WIDTH // 2,
    )
    state = tw.nn.full_state_dict(sharded)
    assert list(state) == list(model.state_dict())
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    for _ in range(2):  # the second pass adds to the first one's gradients
        check_model(world, model, sharded, sequence_parallel)


@both_ways
def test_a_sharded_block_has_the_weights_outputs_and_gradients_of_the_whole(run, sequence_parallel):
    run(train_block, sequence_parallel)


def train_with_region(world, head_is_inside):
    model = nn.Sequential(nn.LayerNorm(WIDTH), Mlp(), nn.Linear(WIDTH, WIDTH))
    plan = {**MLP_PLAN, "2": "colwise_gather"}
    if not head_is_inside:
        check_model(world, *with_twin(world, model, {**plan, "1": "sequence"}, True), sliced=False)
        return
    model, sharded = with_twin(world, model, plan, True)
    x = random(world, BATCH, TOKENS, WIDTH)
    wanted, got = model(x), sharded(own(world, x, 1))
    assert_close(got, wanted)
    (got.square().sum() + wanted.square().sum()).backward()
    assert_close(sharded[0].weight.grad, model[0].weight.grad)


@pytest.mark.parametrize("head_is_inside", [False, True])
def test_a_gathered_head_after_sequence_parallelism(run, head_is_inside):
    run(train_with_region, head_is_inside)


def train_checkpointed(world, sequence_parallel, reentrant):
    def call(model, x):
        return checkpoint(model, x, use_reentrant=reentrant)

    check_model(world, *with_twin(world, Mlp(), MLP_PLAN, sequence_parallel), sequence_parallel, call)


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(run, sequence_parallel, reentrant):
    run(train_checkpointed, sequence_parallel, reentrant)


def train_under_autocast(world, sequence_parallel):
    def call(model, x):
        with torch.autocast(world.device.type, torch.bfloat16):
            y = model(x)
        assert y.dtype == torch.bfloat16
        return y.float()

    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    model, sharded = with_twin(world, layers, {"0": "colwise", "2": "rowwise"}, sequence_parallel)
    check_model(world, model, sharded, sequence_parallel, call, tolerance=2e-2)
    with torch.no_grad():
        call(sharded, random(world, BATCH, TOKENS, WIDTH))


@both_ways
def test_autocast(run, sequence_parallel):
    run(train_under_autocast, sequence_parallel)


def construct(world):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 4))
    torch.manual_seed(0)
    sharded = nn.Sequential(
        tw.nn.ColumnParallelLinear(6, 8, world, bias=False), tw.nn.RowParallelLinear(8, 4, world)
    )
    for shape in [(6,), (3, 6)]:
        assert_close(sharded(random(world, *shape)), model(random(world, *shape)))


@pytest.mark.cpu  # it needs a generator for each rank
def test_new_layers_start_as_the_shards_of_a_new_linear(run):
    run(construct)


def refuse_plans(world):
    model = nn.ModuleDict({"attention": Attention(kv_heads=1), "mlp": Mlp(), "odd": nn.Linear(4, 7)})
    model["tied"] = nn.Linear(4, 7)
    model["tied"].weight = model["odd"].weight
    model["uneven"] = nn.Linear(5, 4)
    before = repr(model)
    for plan, error, message in [
        (
            {"qkv": tw.nn.Packed(4, 1, 1)},
            ValueError,
            r"attention.qkv has 4 \+ 1 \+ 1 heads of 16 features, so 2",
        ),
        ({"qkv": tw.nn.Packed(3, 2, 2)}, ValueError, "96 output features cannot be cut"),
        (
            {"uneven": "rowwise"},
            ValueError,
            "uneven: RowParallelLinear: 5 input features do not divide among 2",
        ),
        ({"p": "colwise"}, ValueError, "'p' names no module.*down, odd, out"),
        ({"out": "rows"}, ValueError, "must be 'colwise'.*got 'rows'"),
        ({"mlp.norm": "colwise"}, TypeError, "mlp.norm is a LayerNorm"),
        ({"mlp.u*": "rowwise"}, ValueError, "mlp.up two styles"),
        ({"tied": "colwise"}, ValueError, "odd.weight and tied.weight are tied"),
    ]:
        with pytest.raises(error, match=message):
            tw.nn.parallelize(model, world, MLP_PLAN | plan)
        assert repr(model) == before


def test_a_bad_plan_is_refused_and_changes_nothing(run):
    run(refuse_plans)


def misuse_layers(world):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        tw.nn.parallelize(Mlp, world, MLP_PLAN)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        tw.nn.full_state_dict(Mlp().state_dict())
    with pytest.raises(ValueError, match="4 features, and got all 8; make the layer before it column"):
        tw.nn.RowParallelLinear(8, 4, world)(random(world, 3, 8))


def test_misused_layers_name_the_mistake(run):
    run(misuse_layers)


PATCHES = """
import torch, tilewire as tw
from torch._higher_order_ops import wrap
from torch.optim.optimizer import _global_optimizer_pre_hooks as steps

def of_torch():
    modules = torch.nn.modules.module._global_module_registration_hooks
    return torch.nn.utils.get_total_norm, vars(wrap).get("_always_prefer_recompute"), len(steps), len(modules)

def main(world):
    before, layer = of_torch(), tw.nn.RowParallelLinear
    assert of_torch() == before
    layer(4, 4, world)
    assert all(old != new for old, new in zip(before, of_torch()))

if __name__ == "__main__":
    tw.spawn(main, 1, mode="cpu")
"""


@pytest.mark.slow
@pytest.mark.cpu
def test_torch_is_patched_only_once_a_layer_is_sharded(tmp_path):
    (script := tmp_path / "patches.py").write_text(PATCHES)
    subprocess.run([sys.executable, script], check=True)
