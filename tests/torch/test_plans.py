"""Models that `parallelize` has to read more closely, and what users do to a model afterwards."""

import copy

import pytest
import torch
import transformers
from torch import nn

import tilewire as tw
from examples.generate import PLAN as LLAMA_PLAN
from tests.torch.models import BATCH, MLP_PLAN, TOKENS, WIDTH, Attention, Mlp, assert_close, random, seeded
from tests.torch.test_layers import PLAN, both_ways, check_model, whole_gradients, with_twin

pytestmark = pytest.mark.cpu


def replace_parameters(world, how):
    model, sharded = with_twin(world, Mlp(), MLP_PLAN, True)
    state = copy.deepcopy(sharded.state_dict())
    if how == "copy":
        sharded = copy.deepcopy(sharded)
    elif how == "assign":
        sharded.load_state_dict(state, assign=True)
    else:
        sharded = tw.nn.parallelize(Mlp().to("meta"), world, MLP_PLAN, sequence_parallel=True)
        sharded.to_empty(device=world.device).load_state_dict(state)
    check_model(world, model, sharded, True)


@pytest.mark.parametrize("how", ["copy", "assign", "meta"])
def test_gradients_are_still_summed_when_parameters_are_replaced(run, how):
    run(replace_parameters, how)


def shard_in_two_calls(world, region):
    model = Loop(nn.ModuleList([Attention(), Mlp(bias=False)]))
    model, sharded = with_twin(world, model, MLP_PLAN | region, True)
    tw.nn.parallelize(
        sharded, world, {key: PLAN[key] for key in ("qkv", "out")} | region, sequence_parallel=True
    )
    check_model(world, model, sharded, sliced=not region)


@pytest.mark.parametrize("region", [{}, {"layers": "sequence"}])
def test_a_model_can_be_sharded_in_two_calls(run, region):
    run(shard_in_two_calls, region)


class Loop(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        for layer in self.layers.children():
            x = layer(x)
        return x


def loop_over(world, container):
    layers = {"a": Attention(), "b": Mlp(bias=False)}
    layers = {"list": nn.ModuleList(layers.values()), "dict": nn.ModuleDict(layers)}.get(
        container, nn.Sequential(*layers.values())
    )
    check_model(world, *with_twin(world, Loop(layers), PLAN | {"layers": "sequence"}, True), sliced=False)


@pytest.mark.parametrize("container", ["list", "dict", "sequential"])
def test_any_container_that_a_model_loops_over_can_work_on_slices(run, container):
    run(loop_over, container)


def learn_an_activation(world, sequence_parallel, is_chain):
    mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.PReLU(), nn.Linear(WIDTH, WIDTH), nn.PReLU())
    model, plan = (mlp, {"0": "colwise", "2": "rowwise"}) if is_chain else (LearningMlp(), MLP_PLAN)
    check_model(world, *with_twin(world, model, plan, sequence_parallel), sequence_parallel)


class LearningMlp(Mlp):
    def __init__(self):
        super().__init__()
        self.act_fn = nn.PReLU()

    def forward(self, x):
        return self.down(self.act_fn(self.up(self.norm(x))))


@both_ways
@pytest.mark.parametrize("is_chain", [False, True])
def test_an_activation_between_shards_gets_its_whole_gradient(run, sequence_parallel, is_chain):
    run(learn_an_activation, sequence_parallel, is_chain)


class Latent(nn.Module):
    """What looks like a multi-query key and an inner activation is neither. Regions share an end."""

    def __init__(self):
        super().__init__()
        self.head_dim, self.act, drop = 8, nn.PReLU(), nn.Dropout(0)
        self.q_proj, self.kv_proj, self.kv_up = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, 16),
            nn.Linear(16, WIDTH),
        )
        self.norms = nn.ModuleList([nn.RMSNorm(8), nn.RMSNorm(8)])
        self.out = nn.Linear(WIDTH, WIDTH)
        self.first, self.second = nn.Sequential(Mlp(), drop), nn.Sequential(Mlp(), drop)

    def forward(self, x):
        heads = [y.unflatten(-1, (-1, 8)) for y in (self.q_proj(x), self.kv_up(self.kv_proj(x)))]
        mixed = self.out((self.norms[0](heads[0]) * self.norms[1](heads[1])).flatten(-2))
        return self.second(self.first(self.act(x + mixed)))


def shard_lookalikes(world):
    plan = {
        "q_proj": "colwise",
        "kv_up": "colwise",
        "out": "rowwise",
        "first": "sequence",
        "second": "sequence",
    }
    check_model(world, *with_twin(world, Latent(), plan | MLP_PLAN, True), sliced=False)


def learn_at_the_models_own_width(world):
    mlp = LearningMlp()
    mlp.up, mlp.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
    check_model(world, *with_twin(world, mlp, MLP_PLAN, False), sliced=False)


def test_an_activation_whose_width_tells_nothing_gets_its_whole_gradient(run):
    run(learn_at_the_models_own_width)


def test_names_alone_decide_nothing(run):
    run(shard_lookalikes)


class Block(Attention, Mlp):
    def forward(self, x):
        return Mlp.forward(self, Attention.forward(self, x))


def shard_only_the_mlp(world):
    check_model(world, *with_twin(world, Block(), MLP_PLAN, False), sliced=False)


def test_attention_that_stays_whole_keeps_its_heads(run):
    run(shard_only_the_mlp)


def encode(world):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
    plan = {"linear1": "colwise", "linear2": "rowwise"}
    model, sharded = with_twin(world, nn.TransformerEncoder(layer, 1).eval(), plan, False)
    x, padding = random(world, BATCH, TOKENS, WIDTH), torch.arange(TOKENS).expand(BATCH, -1) >= 12
    wanted = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_close(sharded(x, src_key_padding_mask=padding), wanted)


def test_torchs_encoder_calls_its_shards_without_gradients_too(run):
    run(encode)


def clip(world, norm_type):
    model, sharded = with_twin(world, Mlp(), MLP_PLAN, False)
    check_model(world, model, sharded, sliced=False)
    wanted = nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type)
    assert wanted > 1
    assert_close(tw.nn.clip_grad_norm_(sharded, 0.5, norm_type), wanted)
    for name, gradient in whole_gradients(sharded).items():
        assert_close(gradient, model.get_parameter(name).grad, name)


@pytest.mark.parametrize("norm_type", [2, 1, float("inf")])
def test_clipping_scales_by_the_whole_models_norm(run, norm_type):
    run(clip, norm_type)


def tiny(family, **options):
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **(sizes | heads | tokens | options))
    return transformers.AutoModelForCausalLM.from_config(config)


def compare_language_models(world, model, plan, sequence_parallel):
    model, sharded = with_twin(world, model, plan, sequence_parallel)
    for either in model, sharded:  # the shards must follow a later change of the config
        either.set_attn_implementation("sdpa" if either.config.model_type == "phi3" else "eager")
    tokens = torch.arange(3, 11).view(2, 4)
    wanted, got = model(tokens, labels=tokens), sharded(tokens, labels=tokens)
    (wanted.loss + got.loss).backward()
    assert_close(got.logits, wanted.logits)
    gradients = whole_gradients(sharded)
    for name, parameter in model.named_parameters():
        if not name.endswith("k_proj.bias"):  # softmax leaves it only rounding errors
            assert_close(gradients[name], parameter.grad, name, 1e-3)


WITHOUT_KEYS = {
    name: style for name, style in LLAMA_PLAN.items() if "k_proj" not in name and "v_proj" not in name
}


@both_ways
def test_multi_query_attention_leaves_its_one_key_and_value_whole(run, sequence_parallel):
    model = tiny("llama", num_key_value_heads=1)
    run(compare_language_models, model, WITHOUT_KEYS | {"layers": "sequence"}, sequence_parallel)


def test_packed_weights_that_are_cut_by_the_config(run):
    plan = {"qkv_proj": tw.nn.Packed(4, 2, 2), "gate_up_proj": tw.nn.Packed(1, 1)}
    run(
        compare_language_models,
        tiny("phi3", attn_implementation="eager"),
        plan | dict.fromkeys(["o_proj", "down_proj"], "rowwise"),
        False,
    )


def test_cross_attention_gives_the_encoder_its_whole_gradient(run):
    sides = {
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    sizes = {"vocab_size": 16, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.0}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sides, **sizes))
    plan = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "colwise") | {"out_proj": "rowwise"}
    run(compare_language_models, model, plan | {"layers": "sequence"}, True)


def refuse(world, model, plan, message):
    with pytest.raises(ValueError, match=message):
        tw.nn.parallelize(seeded(world, model), world, plan, sequence_parallel=True)


def test_what_would_give_wrong_numbers_is_refused(run):
    region = {"layers": "sequence"}
    run(refuse, tiny("llama"), WITHOUT_KEYS | region, "k_proj has 2 heads, and must be sharded")
    run(refuse, tiny("stablelm", qk_layernorm=True), LLAMA_PLAN | region, "norms has a module for each head")
    run(refuse, Loop(nn.ModuleList([nn.GELU()] * 2)), region, "repeats its first or last layer")
