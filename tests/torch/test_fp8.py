"""Models in fp8: the block-scaled checkpoints of `transformers`, and training with `fp8=True`."""

import copy
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tilewire as tw
from benchmarks.architectures import TOKENS, gradient, local, own_gradients, tiny_config
from examples import train
from tests.torch.models import assert_close, own, process_group, random, seeded
from tests.torch.test_layers import both_ways
from tilewire.ops import fp8
from tilewire.ops.core import OperatorMode

slow = pytest.mark.slow

WIDTH = 256
PLAN = {"gate": "colwise", "up": "colwise", "down": "rowwise"}
PACKED = {"gate": tw.nn.Packed(1, 1), "down": "rowwise"}


class Gated(nn.Module):
    def __init__(self, inner=WIDTH):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner, bias=False)
        self.down = nn.Linear(inner, WIDTH)

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


class Packed(nn.Module):
    def __init__(self, inner=WIDTH):
        super().__init__()
        self.gate, self.down = nn.Linear(WIDTH, 2 * inner), nn.Linear(inner, WIDTH)

    def forward(self, x):
        return self.down(torch.mul(*self.gate(x).chunk(2, -1)))


class Watched(Gated):
    """Something other than its layers reads their input."""

    def forward(self, x):
        self.seen = x.detach().clone()
        return super().forward(x)


class Operators(OperatorMode):
    """Counts our operators by name and by the type of their first operand. Backward passes are included."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tilewire" and "matmul" in func.__name__:
            self.counts[func.overloadpacket.__name__, args[0].dtype in fp8.FP8] += 1
        return func(*args, **(kwargs or {}))


def error(got, wanted):
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


def tolerance(world, on_a_gpu):
    """Tensor cores add in fewer bits, which flips some roundings in each later layer."""
    return 0.005 if world.mode == "cpu" else on_a_gpu


def in_torch(x, weight, scale, bias=None, **_):
    """What the kernels of `transformers` compute, which cannot be had without a network."""
    rounded = fp8.dequantize(*fp8.by_torch(x.detach(), 128, weight.dtype), 128)
    wide = fp8.dequantize(weight.detach(), scale.detach().float(), fp8.BLOCK)
    y = (x - x.detach() + rounded) @ wide.T
    return (y if bias is None else y + bias).to(x.dtype)


def linear_in_torch(layer, x):
    return in_torch(x, layer.weight, layer.weight_scale_inv, layer.bias)


def quantized(world, model, **options):
    """As `from_pretrained` loads it. Each block has a scale of its own, so a misplaced one shows."""
    wide = seeded(world, model).state_dict()
    config = FineGrainedFP8Config(**options)
    finegrained_fp8.replace_with_fp8_linear(model, ["lm_head"], config)
    state = dict(wide)
    for name, scale in model.state_dict().items():
        if name.endswith("_scale_inv"):
            key = name.removesuffix("_scale_inv")
            state[key], found = fp8.by_torch(wide[key], fp8.BLOCK, torch.float8_e4m3fn)
            state[name] = (found * random(world, *found.shape, seed=name).tanh().exp2() / 2).to(scale.dtype)
    model.load_state_dict(state, assign=True)
    finegrained_fp8.FP8Linear.forward = linear_in_torch  # in this rank's process
    for module in model.modules():
        if isinstance(module, finegrained_fp8.FP8Experts):
            module.linear = in_torch
    return model


def language_model(kind):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "num_attention_heads": 2}
    config = tiny_config(kind, **sizes, moe_intermediate_size=128, num_hidden_layers=1)
    config._experts_implementation = "eager"
    return AutoModelForCausalLM.from_config(config)


def steps(world, model, sharded, sliced, tokens=8, dtype=torch.float32):
    """The outputs and the input's gradients, as pairs of the sharded model's and the whole one's."""
    x, grad = (random(world, 2, tokens, WIDTH, seed=seed).to(dtype) for seed in range(2))
    share = partial(own, world, dim=1) if sliced else (lambda tensor: tensor)
    x_share = share(x).clone().requires_grad_()
    wanted, got = model(x.requires_grad_()), sharded(x_share)
    wanted.backward(grad)
    got.backward(share(grad).contiguous())
    return (got, share(wanted)), (x_share.grad, share(x.grad))


def assert_same_bits(got, wanted):
    assert list(got) == list(wanted)
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name].float(), tensor.float()), name


# Checkpoints


def run_checkpoint(world, kind, plan, sequence_parallel, options, wrap=lambda model: model):
    model = quantized(world, kind(), **options).requires_grad_(False)
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, plan, sequence_parallel=sequence_parallel)
    assert local(sharded.down.weight_scale_inv).shape == (2, 1)
    for got, wanted in steps(world, model, wrap(sharded), sequence_parallel):
        assert error(got, wanted) < tolerance(world, 0.02)
    assert_same_bits(tw.nn.full_state_dict(sharded), model.state_dict())


@pytest.mark.parametrize(
    ("kind", "plan", "sequence_parallel", "options"),
    [
        (Gated, PLAN, True, {}),
        pytest.param(Packed, PACKED, False, {}, marks=slow),
        pytest.param(Gated, PLAN, False, {"scale_fmt": "ue8m0"}, marks=slow),
        pytest.param(Gated, {"up": "colwise_gather", "down": "rowwise_split_input"}, False, {}, marks=slow),
    ],
)
def test_a_checkpoint_is_sharded_with_its_scales(run, kind, plan, sequence_parallel, options):
    run(run_checkpoint, kind, plan, sequence_parallel, options)


def run_language_model(world, model, sequence_parallel):
    model = quantized(world, model).to(world.device)
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, sequence_parallel=sequence_parallel)
    assert not any(type(module).__name__.startswith("FP8") for module in sharded.modules())
    tokens = TOKENS.to(world.device)
    output = sharded(tokens, labels=tokens)
    assert error(output.logits, model(tokens).logits) < tolerance(world, 0.1)
    assert_same_bits(tw.nn.full_state_dict(sharded), model.state_dict())
    with pytest.raises(tw.TilewireError, match=r"layers\.0\.mlp\.\w+ has .* in fp8.*dequantize=True"):
        output.loss.backward()


@slow
@pytest.mark.parametrize(("kind", "sequence_parallel"), [("qwen3", True), ("qwen3_moe", False)])
def test_a_language_model_runs_by_its_own_plan_and_refuses_training(run, kind, sequence_parallel):
    run(run_language_model, language_model(kind), sequence_parallel)


def save_and_load(world, folder):
    model = quantized(world, Packed()).requires_grad_(False)
    state, file = model.state_dict(), folder / f"{world.rank}.safetensors"
    save_file(state, file)
    plain = tw.nn.parallelize(copy.deepcopy(model), world, PACKED).state_dict()
    with process_group(world, folder):
        for load in partial(tw.nn.load_safetensors, path=file), lambda model: model.load_state_dict(plain):
            blank = tw.nn.parallelize(copy.deepcopy(model).to("meta"), world, PACKED)
            load(blank.to_empty(device=world.device))
            assert blank.gate.weight_scale_inv.shape == (4, 2)
            assert_same_bits(tw.nn.full_state_dict(blank), state)
        assert all(error(*pair) < 0.005 for pair in steps(world, model, blank, False))
    with pytest.raises(ValueError, match=r"gate\.weight has scales in .*replace_with_fp8_linear"):
        tw.nn.load_safetensors(tw.nn.parallelize(seeded(world, Packed()), world, PACKED), file)


@slow
@pytest.mark.cpu
def test_scales_are_saved_and_loaded_as_dtensors(run, tmp_path):
    run(save_and_load, tmp_path)


def save_pretrained(world, model, folder):
    model = quantized(world, model)
    model.config.quantization_config = FineGrainedFP8Config()
    model.save_pretrained(folder / str(world.rank), save_original_format=False)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # on a CPU it would dequantize
        loaded = AutoModelForCausalLM.from_pretrained(folder / str(world.rank))
        tw.nn.parallelize(loaded, world).save_pretrained(folder / "saved")
        assert local(loaded.model.layers[0].mlp.experts.down_proj_scale_inv).shape == (2, 1, 1)
        assert_same_bits(
            AutoModelForCausalLM.from_pretrained(folder / "saved").state_dict(), model.state_dict()
        )


@pytest.mark.cpu
def test_a_pretrained_checkpoint_is_saved_whole(run, tmp_path):
    run(save_pretrained, language_model("qwen3_moe"), tmp_path)


def refuse(world, mixture):
    def blank(model, **options):
        return finegrained_fp8.replace_with_fp8_linear(model, [], FineGrainedFP8Config(**options))

    for model, plan, message in [
        (blank(Gated(384)), PLAN, r"gate: 384 features among 2 ranks would cut a block .* use 1 or 3 ranks"),
        (blank(Gated(384)), {"down": "rowwise"}, "down: 384 features"),
        (blank(Packed(128)), PACKED, r"gate: 128 \+ 128 features"),
        (blank(Gated(), activation_scheme="static"), PLAN, "gate: its activations have static scales"),
        (blank(Gated(), weight_block_size=(64, 64)), PLAN, r"gate: .* each block of \(64, 64\)"),
        (blank(Gated(), weight_block_size=None), PLAN, "gate: it has a scale for a tensor"),
        (blank(Gated()).bfloat16(), PLAN, "gate: its weights are torch.bfloat16"),
        (blank(mixture, activation_scheme="static"), {"experts": "experts"}, "static"),
    ]:
        before = list(model.modules())
        with pytest.raises(ValueError, match=f"{message}.*dequantize=True"):
            tw.nn.parallelize(model, world, plan)
        assert list(model.modules()) == before


def test_what_would_be_wrong_is_refused(run):
    run(refuse, language_model("qwen3_moe"))


# Training


def train_in_fp8(world, sequence_parallel, wrap=None):
    model = seeded(world, Gated()).bfloat16()
    options = {"sequence_parallel": sequence_parallel, "fp8": True}
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, PLAN, **options)
    pairs = steps(world, model, wrap(sharded) if wrap else sharded, sequence_parallel, dtype=torch.bfloat16)
    assert all(0.02 < error(*pair) < 0.12 for pair in pairs)
    wanted = own_gradients(model, sharded)
    for name, parameter in sharded.named_parameters():
        assert parameter.dtype == parameter.grad.dtype == torch.bfloat16
        assert error(local(gradient(parameter)), wanted[name]) < 0.12, name
    with Operators() as operators:
        steps(world, model, sharded, sequence_parallel, dtype=torch.bfloat16)
    return operators.counts


@both_ways
def test_the_forward_gemms_and_the_inputs_gradients_are_in_fp8(run, sequence_parallel):
    on_slices = {"all_gather_matmul": 1, "matmul_reduce_scatter": 2, "matmul": 1}
    wanted = on_slices if sequence_parallel else {"matmul": 3, "matmul_all_reduce": 3}
    counts, _ = run(train_in_fp8, sequence_parallel)
    assert counts == {(f"scaled_{name}", True): count for name, count in wanted.items()}


def find_weight_gradients(world, sequence_parallel):
    model = seeded(world, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)))
    plan, hidden = {"0": "colwise", "1": "rowwise"}, []
    tw.nn.parallelize(model, world, plan, sequence_parallel=sequence_parallel, fp8=True)
    model[0].register_forward_hook(lambda _, inputs, y: (y.retain_grad(), hidden.append(y))[1])
    x, grad = (random(world, 16, WIDTH, seed=seed) for seed in range(2))
    share = partial(own, world, dim=0) if sequence_parallel else (lambda tensor: tensor)
    model(share(x)).backward(share(grad))
    assert_close(model[0].weight.grad, hidden[-1].grad.T @ x)
    assert_close(model[1].weight.grad, grad.T @ hidden[-1])


@slow
@both_ways
def test_the_weights_gradients_are_not_rounded_to_fp8(run, sequence_parallel):
    run(find_weight_gradients, sequence_parallel)


def read_beside_the_layers(world):
    model = seeded(world, Watched())
    sharded = tw.nn.parallelize(copy.deepcopy(model), world, PLAN, sequence_parallel=True, fp8=True)
    assert all(error(*pair) < 0.12 for pair in steps(world, model, sharded, True))
    assert torch.equal(sharded.seen, model.seen)


@slow
def test_tokens_are_gathered_unrounded_if_anything_else_reads_them(run):
    run(read_beside_the_layers)


def compile_both(world, sequence_parallel, backend):
    torch.compiler.reset()
    wrap = partial(torch.compile, backend=backend, fullgraph=True, dynamic=True)
    train_in_fp8(world, sequence_parallel, wrap)
    if backend != "inductor":  # which takes long
        run_checkpoint(world, Gated, PLAN, True, {}, wrap)


@slow
@pytest.mark.parametrize(("sequence_parallel", "backend"), [(False, "aot_eager"), (True, "inductor")])
def test_models_in_fp8_compile_whole(run_compiled, sequence_parallel, backend):
    run_compiled(compile_both, sequence_parallel, backend)


def follow_the_curve(world, model, sequence_parallel):
    alone = train.fit(copy.deepcopy(model).to(world.device), 12)
    tw.nn.parallelize(model.to(world.device), world, sequence_parallel=sequence_parallel, fp8=True)
    losses = train.fit(model, 12)
    with Operators() as operators:
        train.fit(model, 1)
    return losses, alone, sum(count for (_, is_fp8), count in operators.counts.items() if is_fp8)


@slow
@both_ways
def test_the_loss_follows_that_in_bf16(run, sequence_parallel):
    model = train.small_llama(layers=1).bfloat16()
    for losses, alone, in_fp8 in run(follow_the_curve, model, sequence_parallel):
        assert losses == pytest.approx(alone, rel=0.02) and losses != alone
        assert losses[-1] < 0.8 * losses[0]
        assert in_fp8 == (8 if sequence_parallel else 14)  # seven layers, of which five share two gathers
