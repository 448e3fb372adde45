"""The speed of sharded layers.

    python benchmarks/layers.py transformer-layer   # needs one Hopper GPU; with --mode cpu it only checks
    python benchmarks/layers.py dtensors            # the host's time; with --mode gpu it needs two GPUs

`transformer-layer` times a Llama layer with sequence parallelism, forward and backward, beside the same
shards with separate collectives and GEMMs. `dtensors` times the host with DTensors and with plain shards.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import tilewire as tw
from tilewire.nn.layers.operators import all_gather_for_shards
from tilewire.runtime import compare_times

PLAN = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "colwise"),
    **dict.fromkeys(["o_proj", "down_proj"], "rowwise"),
}
# One of 8 ranks of Llama-70B has 8 query heads, 1 key head and 3584 features of the MLP. Each of 2 ranks
# sends
# 4/7 as much as that rank, so the scale model gives it 4/7 of the work.
SCALE_MODEL = {"tokens": 1024, "hidden": 8192, "head": 128, "heads": 8, "inner": 4096}
DEVICE_LINK = {"tokens": 4096, "hidden": 8192, "head": 128, "heads": 16, "inner": 7168}
TINY = {"tokens": 16, "hidden": 32, "head": 8, "heads": 4, "inner": 64}


def attend(q, k, v, head):
    q, k, v = (x.unflatten(-1, (-1, head)).transpose(1, 2) for x in (q, k, v))
    return (
        functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        .transpose(1, 2)
        .flatten(2)
    )


class Attention(nn.Module):
    def __init__(self, hidden, head, heads):
        super().__init__()
        self.head_dim = head
        self.q_proj, self.o_proj = (
            nn.Linear(hidden, heads * head, False),
            nn.Linear(heads * head, hidden, False),
        )
        self.k_proj, self.v_proj = (nn.Linear(hidden, 2 * head, False) for _ in range(2))

    def forward(self, x):
        return self.o_proj(attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), self.head_dim))


class Mlp(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden, inner, False) for _ in range(2))
        self.down_proj = nn.Linear(inner, hidden, False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, hidden, head, heads, inner):
        super().__init__()
        self.attention, self.mlp = Attention(hidden, head, heads), Mlp(hidden, inner)
        self.first_norm, self.second_norm = nn.RMSNorm(hidden, 1e-6), nn.RMSNorm(hidden, 1e-6)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def unfused(layer, x, world):
    """As Megatron does it: one gather and one scatter for each half. It keeps the gathered tokens."""

    def gathered(norm, x):
        return all_gather_for_shards(
            functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps), -2, world._name
        )

    def scattered(linear, x):
        return tw.reduce_scatter(functional.linear(x, linear.weight), world, dim=-2)

    attention, mlp, y = layer.attention, layer.mlp, gathered(layer.first_norm, x)
    q, k, v = (functional.linear(y, p.weight) for p in (attention.q_proj, attention.k_proj, attention.v_proj))
    x = x + scattered(attention.o_proj, attend(q, k, v, attention.head_dim))
    y = gathered(layer.second_norm, x)
    gate, up = (functional.linear(y, p.weight) for p in (mlp.gate_proj, mlp.up_proj))
    return x + scattered(mlp.down_proj, functional.silu(gate) * up)


def transformer_layer(world, layer, tokens):
    """Milliseconds for each contender. Their outputs and gradients must agree."""
    layer = tw.nn.parallelize(layer.to(world.device), world, PLAN, sequence_parallel=True)
    norms = [layer.first_norm.weight, layer.second_norm.weight]
    parameters = [*norms, *layer.attention.parameters(), *layer.mlp.parameters()]
    generator = torch.Generator().manual_seed(world.rank)
    x, grad = torch.randn(2, 1, tokens // world.size, len(norms[0]), generator=generator).to(norms[0])
    x.requires_grad_()

    def fused_step(_):
        return [y := layer(x), *torch.autograd.grad(y, [x, *parameters], grad)]

    def unfused_step(_):
        grad_x, *grads = torch.autograd.grad(y := unfused(layer, x, world), [x, *parameters], grad)
        return [y, grad_x, *(tw.all_reduce(part, world) for part in grads[:2]), *grads[2:]]

    for got, wanted in zip(fused_step(None), unfused_step(None), strict=True):
        assert (got - wanted).float().norm() < 0.03 * wanted.float().norm()
    timings = compare_times({"fused": fused_step, "unfused": unfused_step}, world, warmup=1, repeat=7)
    return {name: timing.ms for name, timing in timings.items()}


def compare_transformer_layers(mode):
    split = {"mode": "split", "heap_size": 1 << 24, "timeout": 60}
    cases = {
        "scale model, target 1.25": (SCALE_MODEL, split | {"link": "host", "sms_per_rank": 8}),
        "device link, target 1.00": (DEVICE_LINK, split),
    }
    for case, (sizes, options) in (
        {"interpreter": (TINY, {"mode": mode})} if mode == "cpu" else cases
    ).items():
        tokens, *shape = sizes.values()
        ms, _ = tw.spawn(transformer_layer, 2, args=(Layer(*shape).bfloat16(), tokens), **options)
        print(
            f"{case}: fused {ms['fused']:.2f} ms, unfused {ms['unfused']:.2f} ms, "
            f"{ms['unfused'] / ms['fused']:.2f}x"
        )


def host_times(world, folder):
    """Median microseconds. In the interpreter only a column-parallel layer runs no kernel of ours."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512, False), nn.Linear(512, 256, False)).to(world.device)
    plan = {"0": "colwise", "1": "rowwise"}
    models = {"plain": tw.nn.parallelize(copy.deepcopy(model), world, plan)}
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=world.rank, world_size=world.size
    )
    models["DTensors"] = tw.nn.parallelize(model, world, plan)
    x, laps = torch.randn(8, 256, device=world.device), {}
    layers = ["column"] if world.mode == "cpu" else ["column", "row"]
    ways = ["no grad", "forward", "forward and backward"]
    for _, (index, name), way, kind in itertools.product(range(9), enumerate(layers), ways, models):
        layer, times = models[kind][index], laps.setdefault((name, way), {}).setdefault(kind, [])
        world.barrier()
        with torch.set_grad_enabled(way != "no grad"):
            for _ in range(31):
                layer.zero_grad()
                start = time.perf_counter()
                y = layer(x)
                if way == "forward and backward":
                    y.backward(x)
                times.append((time.perf_counter() - start) * 1e6)
    dist.destroy_process_group()
    return {case: [statistics.median(times) for times in kinds.values()] for case, kinds in laps.items()}


def compare_dtensors(mode):
    with tempfile.TemporaryDirectory() as folder:
        results, _ = tw.spawn(host_times, 2, args=(folder,), mode=mode, heap_size=1 << 24)
    for (layer, way), (plain, dtensors) in results.items():
        print(f"{layer}, {way}: plain {plain:.1f} us, DTensors {dtensors:.1f} us, {dtensors / plain:.2f}x")


def main():
    parts = {"transformer-layer": compare_transformer_layers, "dtensors": compare_dtensors}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "--mode", choices=["cpu", "gpu"], default="gpu" if torch.cuda.is_available() else "cpu"
    )
    args = parser.parse_args()
    parts[args.part](args.mode)


if __name__ == "__main__":
    main()
