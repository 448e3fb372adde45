"""Models that torch or transformers has sharded."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilewire as tw
from benchmarks.architectures import TOKENS, step, tiny_model
from tests.torch.models import BATCH, WIDTH, assert_close, own, process_group, random, seeded

pytestmark = pytest.mark.processes

PLANS = {
    "plain": lambda: (ColwiseParallel(), RowwiseParallel()),
    "sequence": lambda: (ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))),
    "gathered": lambda: (
        ColwiseParallel(output_layouts=Replicate()),
        RowwiseParallel(input_layouts=Replicate()),
    ),
    "dtensors": lambda: (ColwiseParallel(use_local_output=False), RowwiseParallel()),
}


def assert_same_gradients(fused, model, tolerance=1e-4):
    for (name, got), wanted in zip(fused.named_parameters(), model.parameters(), strict=True):
        grad = got.grad.full_tensor() if hasattr(got.grad, "full_tensor") else got.grad
        assert_close(grad, wanted.grad, name, tolerance)


def fuse_torchs(world, folder, plan):
    model = seeded(world, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)))
    x = random(world, BATCH, 4, WIDTH).requires_grad_()
    share = (lambda tensor: own(world, tensor, 1)) if plan == "sequence" else (lambda tensor: tensor)
    with process_group(world, folder):
        styles = dict(zip("02", PLANS[plan](), strict=True))
        sharded = parallelize_module(copy.deepcopy(model), init_device_mesh(world.device.type, (2,)), styles)
        parameters = list(sharded.parameters())
        assert tw.nn.fuse(tw.nn.fuse(sharded, world if plan != "plain" else None), world) is sharded
        assert all(a is b for a, b in zip(sharded.parameters(), parameters, strict=True))
        x_share = share(x).detach().requires_grad_()
        with CommDebugMode() as torchs_collectives:
            wanted, got = model(x), sharded(x_share)
            (wanted.square().sum() + got.square().sum()).backward()
        assert torchs_collectives.get_total_counts() == 0
        assert_close(got, share(wanted))
        assert_close(x_share.grad, share(x.grad))
        assert_same_gradients(sharded, model)


@pytest.mark.parametrize("plan", PLANS)
def test_torchs_styles_run_on_our_operations(run, tmp_path, plan):
    run(fuse_torchs, tmp_path, plan)


def fuse_pretrained(world, folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model").to(world.device)
    tokens = TOKENS.to(world.device)
    with process_group(world, folder):
        sharded = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", tp_plan="auto")
        tw.nn.fuse(sharded, world)
        with mock.patch.object(tw.ops, "matmul_all_reduce", wraps=tw.matmul_all_reduce) as fused:
            assert_close(step(sharded).logits, step(model).logits)
        assert fused.call_count == 2
        assert_same_gradients(sharded, model, 1e-3)
        with torch.no_grad():
            assert_close(sharded(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_so_does_a_model_that_from_pretrained_has_sharded(run, tmp_path):
    tiny_model("qwen3", num_hidden_layers=1, vocab_size=62).save_pretrained(tmp_path / "model")
    run(fuse_pretrained, tmp_path)


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(ValueError, match=r"found no Linear layer.*tw\.nn\.parallelize"):
        tw.nn.fuse(nn.Sequential(nn.Linear(2, 2)))
