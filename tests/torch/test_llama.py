"""The examples, on a tiny Llama."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tilewire as tw
from examples import finetune, generate, train


def test_sharded_generation_gives_the_same_tokens(run, tmp_path):
    model = train.small_llama(layers=1)
    for name, parameter in model.named_parameters():
        if "proj" in name:  # so that the sharded layers, and not the embedding, choose the tokens
            parameter.data *= 20
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    first, second = run(generate.generate, tmp_path, [5, 18, 9, 40, 7], 8)
    assert first == second and len(set(first)) > 4


@pytest.mark.slow
def test_sharded_training_gives_the_same_losses(run):
    for losses in run(train.train, train.small_llama(layers=1)):
        assert len(losses) == 20 and losses[-1] < 0.8 * losses[0]


def test_training_without_sequence_parallelism(run):
    for losses in run(train.train, train.small_llama(layers=1), 3, False):
        assert losses[-1] < losses[0]


def test_a_fine_tuned_model_has_the_same_loss_when_it_is_loaded_unsharded(run, tmp_path):
    tokens = torch.arange(9)[None]
    first, second = run(finetune.finetune, train.small_llama(layers=1), tokens, tmp_path, 1)
    assert first == second and first[-1] < first[0]
    assert finetune.unsharded_loss(tmp_path, tokens) == pytest.approx(first[-1], rel=1e-5)


def refuse(world, model):
    with pytest.raises(ValueError, match=r"k_proj has 3 heads of 8 features, so 2 ranks.*use 1 or 3 ranks"):
        tw.nn.parallelize(model, world, generate.PLAN)
    with pytest.raises(ValueError, match=r"'model\.layers': 'sequence'"):
        tw.nn.parallelize(model, world, generate.PLAN, sequence_parallel=True)


@pytest.mark.cpu
def test_plans_that_cannot_work_are_refused(run):
    sizes = {"vocab_size": 8, "hidden_size": 48, "intermediate_size": 8, "num_hidden_layers": 1}
    run(refuse, LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=3)))
