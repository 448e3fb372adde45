"""Models of `transformers` with their own plans. `make sweep` runs all of them."""

import copy
import json
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version

import tilewire as tw
from benchmarks.architectures import TOKENS, compare, step, tiny_config, tiny_model
from tests.torch.models import assert_close, process_group
from tests.torch.test_layers import check_gradients

pytestmark = pytest.mark.cpu

slow = pytest.mark.slow
# Before this release fewer models have a plan, and it names fewer layers: an embedding only if it is tied.
IS_OLD = Version(transformers.__version__) < Version("5.27")
UNLIKE = {
    "llama": 0.99,
    "gemma2": 0.98,  # a scaled embedding that is tied to the head
    "qwen3": 0.99,  # a norm for each head
    "deepseek_v3": 0.85,  # a rotary key that all heads share
    "phi3": 0.99,  # packed layers, gathered
    "olmo2": 0.98,  # a norm across all heads
    "gpt_neox": 0.97,  # queries, keys and values that alternate
    "codegen": 0.98,  # a plan that does not fit its attention
    "granite_swa": 0.98,  # a parameter for each head
    "mixtral": 0.98,  # experts, and a balancing loss
    "qwen3_next": 0.5,  # linear attention
    "lfm2": 0.3,  # convolutions
}
WITH_UNLIKE_LAYERS = ("deepseek_v3", "granite_swa", "qwen3_next", "lfm2")


def assert_right(results):
    if IS_OLD and "has no tp_plan" in results[0].detail:
        pytest.skip("this release of transformers has no plan for the model")
    assert [result.verdict for result in results] == ["right"] * len(results), results


def compare_tiny(world, kind, plan=None, config=(), options=()):
    return compare(world, tiny_model(kind, **dict(config)), plan, **dict(options))


@pytest.mark.parametrize("kind", UNLIKE)
def test_a_models_own_plan(run, kind):
    layers = (
        {} if kind in WITH_UNLIKE_LAYERS else {"n_layer" if kind == "codegen" else "num_hidden_layers": 1}
    )
    assert_right(results := run(compare_tiny, kind, None, layers))
    assert results[0].sharded >= (0.03 if IS_OLD else UNLIKE[kind])


@pytest.mark.parametrize(
    "kind", ["mixtral", *(pytest.param(k, marks=slow) for k in ("deepseek_v3", "qwen3_next", "lfm2"))]
)
def test_its_own_plan_with_sequence_parallelism(run, kind):
    layers = {} if kind in WITH_UNLIKE_LAYERS else {"num_hidden_layers": 1}
    assert_right(run(compare_tiny, kind, None, layers, {"sequence_parallel": True}))


def keeps_its_heads_apart(world, heads, key_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 48}
    model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=IS_OLD, **sizes)
    result = compare(world, model)
    return result, model.model.layers[0].self_attn.q_proj.gather_output


@pytest.mark.parametrize(
    ("size", "heads", "key_heads", "gathers"),
    [(2, 4, 1, False), pytest.param(4, 8, 2, False, marks=slow), pytest.param(2, 3, 3, True, marks=slow)],
)
def test_heads_that_do_not_divide_among_the_ranks(run_on, size, heads, key_heads, gathers):
    results, gathered = zip(*run_on(size)(keeps_its_heads_apart, heads, key_heads), strict=True)
    assert_right(results)
    assert gathered == (gathers,) * size and results[0].sharded > 0.98


def test_conv1d_in_a_plan(run):
    plan = {"c_attn": tw.nn.Packed(1, 1, 1), "c_fc": "colwise", "c_proj": "rowwise"}
    plan |= {"wte": "embedding_rowwise", "lm_head": "colwise_gather"}
    assert_right(run(compare_tiny, "gpt2", plan, {"n_layer": 1}))


@pytest.mark.parametrize(
    "plan",
    [
        {"gate_up_proj": "colwise", "down_proj": "rowwise"},
        {"qkv_proj": tw.nn.Packed(1, 1, 1), "o_proj": "rowwise"},
    ],
)
def test_a_packed_layer_that_is_cut_otherwise_is_refused(run, plan):
    for result in run(
        compare_tiny, "phi3", plan, {"num_attention_heads": 8, "hidden_size": 64, "num_hidden_layers": 1}
    ):
        assert result.verdict == "refused" and "_proj would get other numbers" in result.detail


def keep_logits_sharded(world):
    model = tiny_model("gemma2", num_hidden_layers=1)
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, gather_logits=False)
    assert sharded.lm_head.weight is sharded.model.embed_tokens.weight
    labels = TOKENS.masked_fill(TOKENS == 7, -100)
    wanted, got = (m(TOKENS, labels=labels, num_items_in_batch=20) for m in (model, sharded))
    (wanted.loss + got.loss).backward()
    assert_close(got.loss, wanted.loss)
    assert_close(got.logits, wanted.logits.chunk(2, -1)[world.rank])
    check_gradients(model, sharded, 1e-3)
    with pytest.raises(ValueError, match="generate needs all logits"):
        sharded.generate(TOKENS, max_new_tokens=1)


def test_labels_use_the_sharded_loss(run):
    run(keep_logits_sharded)


def with_lora(model):
    import peft

    torch.manual_seed(1)
    options = {"r": 2, "init_lora_weights": False, "modules_to_save": ["q_norm", "lm_head"]}
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], **options)
    )


def adapt(world, folder, is_sharded_first, sequence_parallel):
    model = tiny_model("qwen3", num_hidden_layers=1, num_key_value_heads=1).to(world.device)
    sharded = copy.deepcopy(model) if is_sharded_first else with_lora(copy.deepcopy(model))
    tw.nn.parallelize(sharded, world, sequence_parallel=sequence_parallel)
    model, sharded = with_lora(model), with_lora(sharded) if is_sharded_first else sharded
    trained = [p for p in sharded.parameters() if p.requires_grad]
    assert_close(step(sharded).logits, step(model).logits)
    assert sum(p.grad is not None for p in trained) == 8
    check_gradients(model, sharded, 1e-3)
    torch.optim.AdamW(trained, lr=0, foreach=True).step()  # with DTensors, later adapters are still plain
    if len(set(map(type, trained))) > 1:
        with pytest.raises(tw.TilewireError, match="leave out fused=True"):
            torch.optim.AdamW(trained, fused=True).step()
    sharded.save_pretrained(folder / "adapter")
    loaded = type(model).from_pretrained(
        tiny_model("qwen3", num_hidden_layers=1, num_key_value_heads=1), folder / "adapter"
    )
    assert_close(loaded(TOKENS).logits, model(TOKENS.to(world.device)).logits.cpu())
    merged = [either.merge_and_unload() for either in (sharded, model)]
    torch.testing.assert_close(tw.nn.full_state_dict(merged[0]), merged[1].state_dict())


def adapt_dtensors(world, folder, *options):
    with process_group(world, folder):
        adapt(world, folder, *options)


@slow
@pytest.mark.parametrize(
    ("how", "is_sharded_first", "sequence_parallel"),
    [
        (adapt, False, False),
        (adapt, True, True),
        (adapt_dtensors, False, True),
        (adapt_dtensors, True, False),
    ],
)
def test_lora(run, tmp_path, how, is_sharded_first, sequence_parallel):
    run(how, tmp_path, is_sharded_first, sequence_parallel)


def adapt_wrongly(world):
    import peft

    for how, error, message in [
        ("pissa", tw.TilewireError, "q_proj was initialised from this rank's shard.*apply it before"),
        (True, ValueError, "different values of .*q_proj.lora_A"),
    ]:
        model = tw.nn.parallelize(tiny_model("llama", num_hidden_layers=1), world)
        torch.manual_seed(world.rank)
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=how)
        )
        with pytest.raises(error, match=message):
            adapted(TOKENS)


@slow
def test_adapters_that_differ_between_ranks_are_refused(run):
    run(adapt_wrongly)


def with_dora(model, target):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=[target], use_dora=True))


def apply_dora(world):
    for target in "q_proj", "embed_tokens":
        model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=True)
        with pytest.raises(ValueError, match=f"{target} has DoRA.*a plan that leaves it out"):
            tw.nn.parallelize(with_dora(copy.deepcopy(model), target), world)
        with pytest.raises(
            tw.TilewireError, match=f"cannot adapt .*{target}.*DoRA.*before tw.nn.parallelize"
        ):
            with_dora(tw.nn.parallelize(model, world), target)


def follow_the_remedy(world, folder):
    apply_dora(world)
    model, plan = tiny_model("llama", num_hidden_layers=1), {"lm_head": "colwise_gather"}
    with process_group(world, folder):
        apply_dora(world)
        with pytest.raises(tw.TilewireError, match="DoRA"):  # its weight is whole, but a DTensor
            with_dora(tw.nn.parallelize(copy.deepcopy(model), world, plan), "q_proj")
        return compare(world, with_dora(model, "q_proj"), plan)


@slow
def test_dora_is_refused_with_a_remedy_that_works(run, tmp_path):
    assert_right(run(follow_the_remedy, tmp_path))


def add_noise(world, shard, is_hooked_first):
    """The largest of NEFTune's noise, as a share of its bound in the whole model."""
    from transformers.integrations.neftune import activate_neftune

    model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=True)
    clean = model.model.embed_tokens(TOKENS)
    for is_hooking in is_hooked_first, not is_hooked_first:
        activate_neftune(model, 0.01) if is_hooking else shard(model, world)
    with torch.no_grad():
        noisy = model.model(TOKENS, use_cache=False, output_hidden_states=True).hidden_states[0]
    return (noisy - clean).abs().max().item() / (0.01 / clean[0].numel() ** 0.5)


def in_slices(model, world):
    tw.nn.parallelize(model, world, sequence_parallel=True)


@pytest.mark.parametrize(
    ("shard", "is_hooked_first"), [(tw.nn.context_parallel, False), (in_slices, False), (in_slices, True)]
)
def test_neftune_adds_the_noise_of_the_whole_sequence(run, shard, is_hooked_first):
    first, second = run(add_noise, shard, is_hooked_first)
    assert 0.97 < first == second < 1.001


def add_noise_with_one_generator(world):
    with (
        mock.patch.object(world, "mode", "split"),
        pytest.raises(tw.TilewireError, match="ranks in split mode share one generator"),
    ):
        add_noise(world, tw.nn.parallelize, False)


def test_it_is_refused_where_ranks_cannot_draw_alike(run):
    run(add_noise_with_one_generator)


def resize_and_sample(world):
    model = tw.nn.parallelize(
        tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=IS_OLD).eval(), world
    )
    assert len(model.resize_token_embeddings(61).weight) == 31 - world.rank
    for options in {"new_num_tokens": 62}, {"pad_to_multiple_of": 8}:
        with pytest.raises(ValueError, match=r"resize it before tw\.nn\.parallelize"):
            model.resize_token_embeddings(**options)
    torch.manual_seed(world.rank)
    tokens = model.generate(TOKENS, max_new_tokens=1, do_sample=True)
    with pytest.raises(tw.TilewireError, match="different tokens on different ranks"):
        model.generate(TOKENS + world.rank * (TOKENS == 5), max_new_tokens=1)
    return tokens


def test_a_sharded_vocabulary_keeps_its_size_and_ranks_sample_alike(run):
    assert torch.equal(*run(resize_and_sample))


def on_meta(world):
    with torch.device("meta"):
        config = tiny_config("llama", num_hidden_layers=1, tie_word_embeddings=True)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model if world is None else tw.nn.parallelize(model, world)


def initialise_save_and_load(world, folder):
    model, sharded = (on_meta(ranks).to_empty(device=world.device) for ranks in (None, world))
    for either in model, sharded:
        torch.manual_seed(0)
        either.tie_weights()
        either.init_weights()
    sharded.save_pretrained(folder / "model", max_shard_size="20KB")
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "model").to(world.device)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    tw.nn.load_safetensors(loaded := on_meta(world), folder / "model")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_close(*(either(TOKENS.to(world.device)).logits for either in (loaded, model)))


def do_so_with_dtensors(world, folder):
    with process_group(world, folder):
        initialise_save_and_load(world, folder)


@pytest.mark.parametrize("how", [initialise_save_and_load, pytest.param(do_so_with_dtensors, marks=slow)])
def test_a_meta_model_is_initialised_saved_and_loaded(run, tmp_path, how):
    run(how, tmp_path)


def load_bad_files(world, folder):
    model = on_meta(world)
    for name, error, message in [
        ("absent", FileNotFoundError, "absent"),
        ("cut", ValueError, "no complete safetensors file"),
        ("wider", ValueError, r"embed_tokens.weight is \(61, 64\) in .*wider, and \(61, 32\) in the model"),
        ("other", ValueError, "other lacks model.embed_tokens.weight and 11 more"),
        ("index", ValueError, "is no index of safetensors files"),
    ]:
        with pytest.raises(error, match=message):
            tw.nn.load_safetensors(model, folder / name)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_checkpoint_that_does_not_fit_is_named_and_changes_nothing(run, tmp_path):
    tiny_model("llama", hidden_size=64).save_pretrained(tmp_path / "wider")
    tiny_model("gpt2").save_pretrained(tmp_path / "other")
    (tmp_path / "cut").write_bytes((tmp_path / "wider/model.safetensors").read_bytes()[:-8])
    (tmp_path / "index").mkdir()
    (tmp_path / "index/model.safetensors.index.json").write_text(json.dumps({"weights": {}}))
    run(load_bad_files, tmp_path)


def use_a_trainer(world, folder):
    model = tiny_model("llama", num_hidden_layers=1)
    sharded = tw.nn.parallelize(copy.deepcopy(model), world)
    options = {"max_steps": 2, "per_device_train_batch_size": 1, "max_grad_norm": 0.01, "optim": "sgd"}
    for name, either in {f"whole_{world.rank}": model, "sharded": sharded}.items():
        arguments = transformers.TrainingArguments(folder / name, learning_rate=10, use_cpu=True, **options)
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(either, arguments, train_dataset=data).train()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "sharded/checkpoint-2")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@slow
def test_a_trainer_on_each_rank_trains_and_saves_the_whole_models_weights(run, tmp_path):
    run(use_a_trainer, tmp_path)


def compile_with_checkpoints(world):
    torch.compiler.reset()
    model = tiny_model("qwen3", num_hidden_layers=1)
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, sequence_parallel=True)
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    assert_close(step(compiled).logits, step(model).logits)
    check_gradients(model, sharded, 1e-3)


@slow
def test_it_compiles_whole(run):
    run(compile_with_checkpoints)


def decode_by_hand(world, sequence_parallel):
    model = tiny_model("llama", num_hidden_layers=1).eval()
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, sequence_parallel=sequence_parallel)
    logits = []
    with torch.inference_mode():
        for either in model, sharded:
            cache = either(TOKENS[:, :-1]).past_key_values
            output = either(TOKENS[:, -1:], past_key_values=cache, output_hidden_states=True)
            logits.append([output.logits, *output.hidden_states])
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sequence_parallel", [False, pytest.param(True, marks=slow)])
def test_a_later_step_may_be_given_a_cache_of_this_ranks_heads(run, sequence_parallel):
    run(decode_by_hand, sequence_parallel)


def recompute_with_dropout(world, folder, reentrant):
    model, gradients = tiny_model("qwen3", attention_dropout=0.5).to(world.device), []
    with process_group(world, folder):
        tw.nn.parallelize(model, world, sequence_parallel=True)
        for _ in range(2):
            torch.manual_seed(0)
            model.zero_grad()
            step(model)
            gradients.append([p.grad.to_local() for p in model.parameters()])
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*gradients)


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(run, tmp_path, reentrant):
    run(recompute_with_dropout, tmp_path, reentrant)
