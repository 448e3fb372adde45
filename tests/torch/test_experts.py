"""The experts of models of `transformers`, sharded by us or by that library."""

import copy
import importlib
import sys
from unittest import mock

import pytest
import torch
import transformers

import tilewire as tw
from benchmarks.architectures import TOKENS, compare, local, step, tiny_model
from tests.torch.models import assert_close, process_group
from tests.torch.test_fuse import assert_same_gradients
from tests.torch.test_transformers import IS_OLD, assert_right

pytestmark = pytest.mark.processes

slow = pytest.mark.slow


def one_layer(kind="qwen3_moe", **options):
    return tiny_model(kind, num_hidden_layers=1, **options)


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def compare_experts(world, kind, config, plan=None):
    model = one_layer(kind, **config)
    return compare(world, model, plan), len(local(experts_of(model).down_proj))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gpt_oss", {"swiglu_limit": 0.5}),  # biased, transposed, interleaved and clamped
        pytest.param("qwen3_moe", {}, marks=slow),
        pytest.param("nemotron_h", {"layers_block_type": ["moe"]}, marks=slow),  # no gate
    ],
)
def test_each_rank_holds_its_share_of_the_experts(run, kind, config):
    results, counts = zip(*run(compare_experts, kind, config), strict=True)
    assert_right(results)
    assert counts == (2, 2)


def test_experts_that_do_not_divide_stay_whole_or_are_refused(run):
    model = "mixtral", {"num_local_experts": 3}
    (result, count), _ = run(compare_experts, *model)
    assert (result.verdict, count) == ("right", 3)
    (result, _), _ = run(compare_experts, *model, {"experts": "experts"})
    assert "3 experts do not divide among 2 ranks" in result.detail
    (result, _), _ = run(compare_experts, *model, {"self_attn": "experts"})
    assert "must be experts of transformers" in result.detail


def as_dtensors(world, folder):
    model = one_layer().to(world.device)
    state, config = copy.deepcopy(model.state_dict()), model.config
    with process_group(world, folder):
        assert compare(world, model, {"experts": "experts"}).verdict == "right"
        assert [len(x) for x in (experts_of(model).down_proj, local(experts_of(model).down_proj))] == [4, 2]
        torch.testing.assert_close(tw.nn.full_state_dict(model), state)
        model.save_pretrained(folder / "saved")
        saved = type(model).from_pretrained(folder / "saved").to(world.device)
        torch.testing.assert_close(saved.state_dict(), state)
    with torch.device("meta"):
        blank = transformers.AutoModelForCausalLM.from_config(config)
    tw.nn.parallelize(blank, world).to_empty(device=world.device).init_weights()
    assert 0.01 < experts_of(blank).down_proj.std() < 0.03


@slow
def test_they_are_saved_whole_and_initialised(run, tmp_path):
    run(as_dtensors, tmp_path)


def adapt(world):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=[], target_parameters=["down_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    assert compare(world, adapted(one_layer())).verdict == "right"
    with pytest.raises(tw.TilewireError, match=r"apply it before tw\.nn\.parallelize"):
        adapted(tw.nn.parallelize(one_layer().to(world.device), world))(TOKENS.to(world.device))


@slow
def test_lora_on_experts_comes_before_sharding(run):
    run(adapt)


def compile_whole(world):
    model = one_layer().to(world.device)
    torch.compiler.reset()
    wanted = step(copy.deepcopy(model)).logits
    compiled = torch.compile(tw.nn.parallelize(model, world), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(TOKENS.to(world.device), use_cache=False).logits, wanted)


@slow
def test_they_compile_whole(run):
    run(compile_whole)


def train_by_transformers(world, folder, sizes, suits_moe):
    import tilewire.transformers

    load, batches = transformers.AutoModelForCausalLM.from_pretrained, world.size // sizes["tp_size"]
    whole, tokens = load(folder / "model").to(world.device), TOKENS.to(world.device)
    wanted, own = whole(tokens, labels=tokens), tokens.chunk(batches)[world.rank // sizes["tp_size"]]
    wanted.loss.backward()
    with (
        process_group(world, folder),
        mock.patch.object(tilewire.transformers, "are_experts", return_value=suits_moe),
        mock.patch.object(tw.ops, "moe", wraps=tw.moe) as moe,
    ):
        config = transformers.DistributedConfig(ep_implementation="tilewire", **sizes)
        sharded = load(folder / "model", distributed_config=config)
        got = sharded(own, labels=own)
        got.loss.backward()
        assert moe.called == suits_moe
        assert_close(got.logits, wanted.logits.chunk(batches)[world.rank // sizes["tp_size"]])
        assert_same_gradients(sharded, whole, 1e-3)


@pytest.mark.skipif(IS_OLD, reason="ep_implementation needs transformers 5.27")
@pytest.mark.parametrize(
    ("tp_size", "ep_size", "suits_moe"),
    [
        (2, 2, True),
        *(pytest.param(*case, marks=slow) for case in [(1, 2, True), (2, 2, False), (2, 4, True)]),
    ],
)
def test_as_the_expert_parallelism_of_transformers(run_on, tmp_path, tp_size, ep_size, suits_moe):
    one_layer(vocab_size=62).save_pretrained(tmp_path / "model")
    sizes = {"tp_size": tp_size, "fsdp_size": ep_size // tp_size, "ep_size": ep_size}
    run_on(ep_size)(train_by_transformers, tmp_path, sizes, suits_moe)


def test_a_release_without_it_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.distributed.expert_parallel", None)
    monkeypatch.delitem(sys.modules, "tilewire.transformers", raising=False)
    with pytest.raises(
        ImportError, match=f"transformers {transformers.__version__} has no ep_implementation"
    ):
        importlib.import_module("tilewire.transformers")
