"""Shard every causal language model of `transformers` that has a `tp_plan`, and compare it with the whole.

Each model is built at a tiny size with random weights. One training step must give the unsharded model's
logits, loss and gradients. The script fails if a model is wrong or crashes, or if under 90% are right with
their own plan. A refusal that names its cause is not a failure. `make sweep` runs it, and needs no GPU.
"""

import argparse
import copy
import dataclasses
import sys
import warnings
from typing import NamedTuple

import torch
import transformers
from torch.distributed.tensor import DTensor

import tilewire as tw
from tilewire.runtime.bootstrap.spawn import Ranks
from tilewire.runtime.settings import make_settings

WAYS = ["own", "sequence", "usual", "context"]
TOLERANCE = 1e-3
MOST_PARAMETERS = 10_000_000
TOKENS = torch.tensor([[5, 9, 33, 60, 7, 21, 48], [3, 14, 15, 26, 35, 8, 41]])  # an odd length

# A config takes those of these that it has.
SIZES = {
    61: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd d_model",
    48: "intermediate_size n_inner ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size "
    "prefix_dense_intermediate_size",
    64: "max_position_embeddings n_positions",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size index_head_dim",
    24: "q_lora_rank",
    8: "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "hidden_size_per_layer_input global_head_dim laurel_rank mamba_head_dim mamba_n_heads mamba_num_heads "
    "mamba_d_head ssm_state_size mamba_chunk_size chunk_size swa_head_dim",
    4: "num_attention_heads n_head num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "qk_rope_head_dim index_topk swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads "
    "num_hidden_layers n_layer index_n_heads zero_expert_num eos_token_id swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace bos_token_id n_groups",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
EXCEPTIONS = {
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
USUAL_PLAN = {
    **dict.fromkeys(
        ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "q_b_proj", "kv_b_proj"], "colwise"
    ),
    **dict.fromkeys(["o_proj", "down_proj"], "rowwise"),
}


class Result(NamedTuple):
    verdict: str  # right, refused, wrong or crashed
    detail: str = ""
    sharded: float = 0  # the share of the weights


def tiny_config(kind, **options):
    """The config of that `model_type`, shrunk. Lists with an entry for each layer keep unlike entries."""
    default = transformers.AutoConfig.for_model(kind)
    fields = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in fields}
    if "kv_lora_rank" in fields:
        sizes |= {"num_key_value_heads": 4, "head_dim": sizes.get("qk_rope_head_dim", 8)}
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            unlike = next((entry for entry in value if entry != value[0]), value[0])
            sizes[name] = [sizes[name]] * 2 if name in sizes else [value[0], unlike]
            sizes[name] = sizes[name][: options.get("num_hidden_layers")]
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            sizes[name] = 0.0
    return transformers.AutoConfig.for_model(kind, **sizes | EXCEPTIONS.get(kind, {}) | options)


def tiny_model(kind, **options):
    """Every weight is random, since one that starts as zero would hide a wrong gradient behind it."""
    config = tiny_config(kind, **options)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 8
    return model


def step(model):
    tokens = TOKENS.to(model.device)
    has_router = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
    output = model(tokens, labels=tokens, use_cache=False, **has_router)
    output.loss.backward()
    return output


def own_gradients(whole, sharded):
    """This rank's share of the whole model's gradients, by name."""
    twin = copy.deepcopy(sharded)
    gradients = {name: gradient(p) for name, p in whole.named_parameters(remove_duplicate=False)}
    assert not twin.load_state_dict(gradients, strict=False).unexpected_keys
    return {name: local(parameter) for name, parameter in twin.named_parameters()}


def gradient(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def error(got, wanted):
    """The floor is for gradients that are zero but for rounding, such as that of the keys' bias."""
    return float((got - wanted).norm().detach() / wanted.norm().detach().clamp_min(1e-3))


def compare(world, model, plan=None, by_context=False, **options):
    transformers.logging.set_verbosity_error()
    whole = copy.deepcopy(model.to(world.device))
    wanted = step(whole)
    try:
        if by_context:
            tw.nn.context_parallel(model, world, **options)
        else:
            tw.nn.parallelize(model, world, plan, **options)
    except (ValueError, TypeError) as refusal:
        return Result("refused", str(refusal))
    try:
        got = step(model)
    except tw.TilewireError as refusal:
        if type(refusal) is not tw.TilewireError:
            raise
        return Result("refused", str(refusal))
    gradients = own_gradients(whole, model)
    errors = {"loss": error(got.loss, wanted.loss)}
    if not by_context:  # which gives no logits beside a loss
        errors["logits"] = error(got.logits, wanted.logits)
    errors |= {name: error(local(gradient(p)), gradients[name]) for name, p in model.named_parameters()}
    if wrong := {name: round(size, 3) for name, size in errors.items() if not size <= TOLERANCE}:
        return Result("wrong", str(wrong))
    sizes = {name: parameter.numel() for name, parameter in whole.named_parameters()}
    sharded = sum(size for name, size in sizes.items() if gradients[name].numel() < size)
    return Result("right", sharded=sharded / sum(sizes.values()))


def compare_with_plan(world, kind, way):
    """The model is built here: a pickled one records no router logits, and so has no balancing loss."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    model = tiny_model(kind)
    if way == "context":
        return compare(world, model, by_context=True)
    plan = None
    if way == "usual":
        linears = {
            name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)
        }
        plan = {name: style for name, style in USUAL_PLAN.items() if name in linears}
    return compare(world, model, plan, sequence_parallel=way == "sequence")


def kinds_with_a_plan():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # takes seconds

    configs = {kind: transformers.CONFIG_MAPPING[kind] for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    return [kind for kind, config in configs.items() if getattr(config, "base_model_tp_plan", None)]


def sweep(kinds, ways, size):
    """The results of each model that runs unsharded at a tiny size, in each way."""
    settings, ranks = make_settings(mode="cpu", heap_size=16 << 20, workspace_size=1 << 20, timeout=60), None
    for kind in kinds:
        try:
            step(tiny_model(kind))
        except Exception as reason:
            print(f"{kind} does not run at a tiny size: {str(reason).strip()[:100]!r}", file=sys.stderr)
            continue
        results = {}
        for way in ways:
            ranks = ranks if ranks and ranks.alive else Ranks(size, settings)
            try:
                each = ranks.run(compare_with_plan, kind, way)
                results[way] = next((result for result in each if result.verdict == "wrong"), each[0])
            except Exception as crash:
                results[way] = Result("crashed", f"{type(crash).__name__}: {crash}")
        yield kind, results
    if ranks:
        ranks.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types, such as llama; by default all")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=WAYS,
        default=WAYS,
        help="the model's own plan, that with sequence parallelism, the plan that is usual for a Llama, and "
        "context_parallel",
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    verdicts = {way: [] for way in options.ways}
    print(f"| model | sharded weights | {' | '.join(options.ways)} |\n{'| --- ' * (len(options.ways) + 2)}|")
    for kind, results in sweep(options.kinds or kinds_with_a_plan(), options.ways, options.ranks):
        share = results[options.ways[0]].sharded
        print(
            f"| {kind} | {share:.0%} | {' | '.join(result.verdict for result in results.values())} |",
            flush=True,
        )
        for way, result in results.items():
            verdicts[way].append(result.verdict)
            if result.detail:
                print(f"{kind}, {way}: {result.detail[:300]}", file=sys.stderr)
    for way, found in verdicts.items():
        print(
            f"{way}: " + ", ".join(f"{found.count(v)} {v}" for v in ("right", "refused", "wrong", "crashed"))
        )
    is_safe = all(verdict in ("right", "refused") for found in verdicts.values() for verdict in found)
    own = verdicts.get("own", ["right"])
    sys.exit(0 if is_safe and own and own.count("right") >= 0.9 * len(own) else 1)


if __name__ == "__main__":
    main()
