"""Models of `transformers` on split sequences. `make sweep` runs every architecture."""

import copy

import pytest
import torch
import transformers

import tilewire as tw
from benchmarks.architectures import TOKENS, step, tiny_config, tiny_model
from tests.torch.models import assert_close, process_group
from tests.torch.test_fuse import assert_same_gradients

slow = pytest.mark.slow
PADDING = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]])
LONG_ROPE = {  # only the last rank has a position that calls for the long factors
    "rope_type": "longrope",
    "rope_theta": 10.0,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 5,
    "factor": 2.0,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 10.0, "factor": 2.0}


def one_layer(kind="llama", **options):
    return tiny_model(kind, num_hidden_layers=1, **options)


def with_twin(world, model, **options):
    whole = copy.deepcopy(model.to(world.device))
    return whole, tw.nn.context_parallel(model, world, **options)


def assert_same_step(world, whole, split, **given):
    given = {
        name: x.to(world.device) for name, x in ({"input_ids": TOKENS, "labels": TOKENS} | given).items()
    }
    wanted, got = whole(**given, use_cache=False), split(**given)
    assert_close(got.loss, wanted.loss, "loss")
    wanted.loss.backward()
    got.loss.backward()
    for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
        if theirs.requires_grad:
            assert_close(ours.grad, theirs.grad, name, 1e-3)
    return got, wanted


def train(world, model, given, algorithm="auto"):
    got, _ = assert_same_step(world, *with_twin(world, model, algorithm=algorithm), **given)
    return got.logits


@pytest.mark.parametrize(
    ("size", "algorithm"),
    [(2, "auto"), pytest.param(2, "all_gather", marks=slow), pytest.param(3, "auto", marks=slow)],
)
def test_a_step_gives_the_whole_models_loss_and_gradients(run_on, size, algorithm):
    model = one_layer(tie_word_embeddings=True)
    assert run_on(size)(train, model, {}, algorithm) == [None] * size


CASES = {
    "padding": ("llama", {}, {"attention_mask": PADDING, "labels": TOKENS.where(PADDING > 0, -100)}),
    "packed": ("llama", {}, {"position_ids": PACKED}),
    "window": ("mistral", {"sliding_window": 3}, {}),
    "packed window": ("mistral", {"sliding_window": 2}, {"position_ids": PACKED}),
    "sinks": ("gpt_oss", {"sliding_window": 3}, {}),
    "long rope": ("llama", {"rope_parameters": LONG_ROPE}, {}),
    "dynamic rope": ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 5}, {}),
    "accumulation": ("llama", {}, {"num_items_in_batch": torch.tensor(40)}),
}


@pytest.mark.parametrize("algorithm", [pytest.param("auto", marks=slow), "ring"])
@pytest.mark.parametrize("case", [*[*CASES][:2], *(pytest.param(case, marks=slow) for case in [*CASES][2:])])
def test_masks_and_positions_are_those_of_the_whole_sequence(run, case, algorithm):
    kind, config, given = CASES[case]
    run(train, one_layer(kind, **config), given, algorithm)


def pad_without_positions(world, model):
    whole, split = with_twin(world, model)
    with pytest.raises(tw.TilewireError, match=r"makes positions of its own.*pass position_ids"):
        split(TOKENS.to(world.device), attention_mask=PADDING.to(world.device))
    assert_same_step(world, whole, split, attention_mask=PADDING, position_ids=PADDING.cumsum(1))


def test_a_model_that_skips_the_padding_must_be_given_its_positions(run):
    run(pad_without_positions, one_layer("opt", word_embed_proj_dim=32, enable_bias=False))


@slow
@pytest.mark.parametrize("rows", [(), (4,)])
def test_packed_sequences_see_each_other_only_if_they_do_in_the_whole_model(run, rows):
    """Qwen2-VL keeps them apart by a fourth row of positions, and by nothing else."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    text = tiny_config("qwen2_vl_text", num_hidden_layers=1, rope_parameters=rope)
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    model = transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    )
    model.model.visual.requires_grad_(False)
    run(train, model, {"position_ids": PACKED.expand(*rows, -1, -1)})


def balance(world):
    model = one_layer("mixtral", router_aux_loss_coef=1.0, output_router_logits=True)
    got, wanted = assert_same_step(world, *with_twin(world, model), attention_mask=PADDING)
    assert_close(got.aux_loss, wanted.aux_loss)
    assert got.logits is None


@pytest.mark.cpu
def test_the_balancing_loss_is_that_of_all_tokens(run):
    run(balance)


def evaluate_then_train(world):
    whole, split = with_twin(world, one_layer(tie_word_embeddings=True).eval())
    got, wanted = assert_same_step(world, whole, split)
    assert_close(got.logits, wanted.logits)
    assert_same_step(world, whole.train(), split.train())
    tokens = TOKENS.to(world.device)
    with torch.no_grad():
        states = (m.model(tokens, output_hidden_states=True).hidden_states for m in (split, whole))
        for ours, theirs in zip(*states, strict=True):
            assert_close(ours, theirs)


@slow
@pytest.mark.cpu
def test_outputs_are_whole(run):
    run(evaluate_then_train)


@slow
def test_another_head_sees_all_tokens(run):
    model = transformers.AutoModelForSequenceClassification.from_config(
        tiny_config("llama", num_hidden_layers=1)
    )
    run(train, model, {"labels": torch.tensor([0, 1])})


class WithItsOwnCode(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, **options):
        inputs = {"input_ids": input_ids}
        if self.own_code == "embeds":
            inputs = {"inputs_embeds": self.model.embed_tokens(input_ids)}
        output = super().forward(**inputs, labels=labels, **options)
        if self.own_code == "z-loss in training" and self.training:
            output.loss += output.logits.logsumexp(-1).square().mean()
        if self.own_code == "weight decay":
            output.loss += self.lm_head.weight.square().sum()
        if self.own_code == "loss":
            output.loss = torch.nn.functional.cross_entropy(output.logits.mT, labels)
        return output


@pytest.mark.parametrize(
    "own_code",
    ["z-loss in training", *(pytest.param(code, marks=slow) for code in ("embeds", "weight decay", "loss"))],
)
def test_so_does_a_model_that_uses_its_logits_or_weights_itself(run, own_code):
    model = WithItsOwnCode(tiny_config("llama", num_hidden_layers=1))
    model.own_code = own_code
    assert all(logits is not None for logits in run(train, model, {}))


def adapt_and_checkpoint(world, model, use_reentrant):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        model.enable_input_require_grads()
        config = peft.LoraConfig(target_modules=["k_proj", "embed_tokens"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    whole, split = with_twin(world, model)
    split(TOKENS)
    assert_same_step(world, adapted(whole), adapted(copy.deepcopy(split)), attention_mask=PADDING)


@slow
@pytest.mark.cpu
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_copy_with_later_adapters_and_checkpoints(run, use_reentrant):
    run(adapt_and_checkpoint, one_layer(), use_reentrant)


def train_with_fsdp(world, model, folder):
    from torch.distributed.fsdp import fully_shard

    whole, split = with_twin(world, model)
    with process_group(world, folder):
        for module in split.model.layers[0], split:
            fully_shard(module)
        assert_close(step(split).loss, step(whole).loss)
        assert_same_gradients(split, whole, 1e-3)


@slow
@pytest.mark.processes
def test_fsdp2_shards_the_weights_over_the_same_ranks(run, tmp_path):
    run(train_with_fsdp, one_layer(), tmp_path)


def drop(world, model):
    masks = []
    model.transformer.drop.register_forward_hook(lambda _, args, y: masks.append(y == 0))
    step(tw.nn.context_parallel(model, world))
    return masks[-1], torch.rand(1)


@slow
@pytest.mark.cpu
def test_dropout_draws_differently_for_each_ranks_tokens(run):
    first, second = run(drop, tiny_model("gpt2", n_layer=1, embd_pdrop=0.5, attn_pdrop=0.5))
    assert not torch.equal(first[0], second[0]) and first[1] == second[1]


def drop_in_the_head(world, model):
    model.lm_head.register_forward_pre_hook(lambda _, args: torch.nn.functional.dropout(args[0]))
    ids, results = torch.arange(8, device=world.device)[None], []
    tw.nn.context_parallel(model, world)
    for _ in range(2):
        results.append(model(ids).logits)
        torch.manual_seed(world.rank)
    return results[-1]


@slow
@pytest.mark.cpu
def test_a_head_drops_alike_on_ranks_that_are_seeded_apart(run):
    assert torch.equal(*run(drop_in_the_head, one_layer()))


def train_compiled(world, model):
    torch.compiler.reset()
    whole, split = with_twin(world, model)
    got, _ = assert_same_step(world, whole, torch.compile(split, backend="aot_eager"))
    assert got.logits is None
    for model in whole, split:  # outside a step, all ranks find the whole gradient
        ends = torch.nn.Sequential(model.model.embed_tokens, model.lm_head)
        model.model(TOKENS)
        torch.compile(ends, backend="aot_eager")(TOKENS).square().sum().backward()
    assert_same_gradients(split, whole, 1e-3)


@slow
@pytest.mark.cpu
def test_it_compiles(run):
    run(train_compiled, one_layer())


def refuse(world, model, message, given=()):
    tw.nn.context_parallel(model.to(world.device), world)
    for _ in range(2):
        with pytest.raises(tw.TilewireError, match=message):
            model(TOKENS.to(world.device), **dict(given))


def test_a_layer_that_mixes_tokens_is_refused_whatever_its_weights(run):
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    model.model.layers[0].conv.conv.weight.data.zero_()
    run(refuse, model, r"model\.layers\.0\.conv mixes tokens.*tw\.nn\.parallelize")


class ByNeighbour(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward((ids + ids.roll(1, -1)) % self.num_embeddings)


def test_so_is_one_that_mixes_ids(run):
    model = one_layer()
    model.model.embed_tokens = ByNeighbour(61, 32)
    run(refuse, model, "depends on its neighbours")


@slow
@pytest.mark.parametrize(
    ("kind", "message"), [("llama4_text", "counts the tokens"), ("doge", "mask of its own")]
)
def test_so_are_positions_and_masks_of_a_models_own(run, kind, message):
    run(refuse, tiny_model(kind), message)


class BatchNorm(torch.nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Counting(torch.nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            self.running_mean += x.detach().sum((0, 1))
        return x


def refuse_in_training(world, model, message):
    tw.nn.context_parallel(model.to(world.device).eval(), world)(tokens := TOKENS.to(world.device))
    with pytest.raises(tw.TilewireError, match=message):
        model.train()(tokens)
    assert not model.model.norm.running_mean.any()


@pytest.mark.parametrize(("norm", "message"), [(BatchNorm, "mixes tokens"), (Counting, "updates a buffer")])
def test_so_is_what_happens_only_in_training(run, norm, message):
    model = one_layer()
    model.model.norm = norm(32)
    run(refuse_in_training, model, rf"model\.norm {message}")


def test_so_is_a_loop_over_experts(run):
    model = one_layer("mixtral")
    model.set_experts_implementation("eager")
    run(refuse, model, "reads other weights for other tokens")


def misuse(world, model):
    tokens, twin = TOKENS.to(world.device), type(model)(model.config).to(world.device)
    tw.nn.context_parallel(model.to(world.device), world)
    twin(tokens)  # it shares the config
    with pytest.raises(tw.TilewireError, match="different inputs on different ranks"):
        model(tokens[:, 3 * world.rank :][:, :3])
    for message, given in {
        "keeps no cache": {"use_cache": True},
        "cannot split the argument cu_seq_lens_q": {"cu_seq_lens_q": tokens[0, :2]},
        "only an attention_mask of shape": {"attention_mask": tokens.new_ones(2, 1, 7, 7)},
    }.items():
        with pytest.raises(tw.TilewireError, match=message):
            model(tokens, **given)
    for shard in tw.nn.parallelize, tw.nn.context_parallel:
        with pytest.raises(ValueError, match="context_parallel"):
            shard(model, world)
    with pytest.raises(ValueError, match=r"takes a model of transformers.*tw\.attention"):
        tw.nn.context_parallel(torch.nn.Linear(2, 2), world)
    model.added = torch.nn.Linear(2, 2, device=world.device)
    model.added.weight.data.fill_(world.rank)
    with pytest.raises(ValueError, match=r"different values of added\.weight"):
        model(tokens)
    model.config._attn_implementation = "sdpa"
    with pytest.raises(tw.TilewireError, match="another attention implementation"):
        model(tokens)


def test_what_cannot_be_split_is_refused(run):
    run(misuse, one_layer())
