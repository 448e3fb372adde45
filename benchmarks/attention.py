"""Attention across ranks, each figure beside its target. Needs one Hopper GPU.

    python benchmarks/attention.py [PART ...] [--save results.json] [--load results.json ...]

The parts are merge, all-to-all, causal and ring. Everything is in bf16, and every result is checked.
"""

import sys

import torch
from model_tables import at_least, at_most, table
from parts import measured, run_parts

import tilewire as tw
from tilewire.bench.options import Options
from tilewire.runtime import compare_times

SEQUENCES = (1, 32)
ACTIVATIONS = (1, 8192, 32, 128)  # a rank's batch, tokens, heads and D: 64 MiB
LLAMA_8B = {"m": 32768, "heads": 32, "kv_heads": 8}
RING_STEP = 256  # tokens on each rank


def merge(world):
    cases = [Options("merge-attention", m=sequences, graph=20, warmup=1) for sequences in SEQUENCES]
    return [result for options in cases for result in measured(world, options, tag="merge")]


def all_to_all(world):
    def tokens_of(rank):
        generator = torch.Generator(world.device).manual_seed(rank)
        return torch.randn(ACTIVATIONS, generator=generator, device=world.device, dtype=torch.bfloat16)

    x = tokens_of(world.rank)
    wanted = torch.cat([tokens_of(rank).chunk(world.size, 2)[world.rank] for rank in range(world.size)], 1)
    out, flat_out = torch.full_like(wanted, torch.nan), x.new_empty(x.numel())
    contenders = {
        "flat_ms": lambda _: tw.all_to_all(x.view(-1), world, out=flat_out),
        "total_ms": lambda _: tw.all_to_all(x, world, scatter_dim=2, gather_dim=1, out=out),
    }
    times = {name: t.ms for name, t in compare_times(contenders, world, warmup=1, repeat=15).items()}
    success = all(world._sync_and_gather("a verdict", torch.equal(out, wanted)))
    return [{"tag": "all-to-all", "world_size": world.size, "success": success, **times}]


def causal(world):
    options = Options("attention", **LLAMA_8B, causal=True, backward=True, repeat=3, warmup=1)
    return measured(world, options, tag="causal")


def ring(world):
    """Attention grows with the square of the length, and the transfer with the length.

    So one trial tells the length at which the transfer takes half as long as the attention.
    """

    def with_steps(count, tag):
        options = Options("attention", m=count * RING_STEP * world.size, algorithm="ring", repeat=7, warmup=1)
        return measured(world, options, tag=tag)[0]

    trial = with_steps(steps := 8, "ring's trial")
    steps *= 2 * trial["comm_alone_ms"] / trial["attention_alone_ms"]
    return [trial, with_steps(max(1, round(steps)), "ring")]


SPLIT = {"mode": "split", "heap_size": 1 << 24, "workspace_size": 1 << 28, "timeout": 30}
SCALE_MODEL = SPLIT | {"link": "host"}
PARTS = {
    "merge": [(merge, ranks, SPLIT) for ranks in (2, 4, 8)],
    "all-to-all": [(all_to_all, ranks, SPLIT) for ranks in (2, 4, 8)],
    "causal": [(causal, ranks, SPLIT) for ranks in (2, 4, 8)],
    "ring": [(ring, ranks, SCALE_MODEL | {"sms_per_rank": 16 // ranks}) for ranks in (2, 4)],
}


def rows(results):
    def of(tag, **match):
        return [r for r in results if r["tag"] == tag and match.items() <= r.items()]

    def over(r, baseline, what, target):
        times = f"{r['world_size']} ranks: {r['total_ms']:.4g} and {r[baseline]:.4g} ms"
        return at_most(f"{what} ({times})", r["total_ms"] / r[baseline], target)

    for sequences in SEQUENCES:
        for r in of("merge", m=sequences):
            yield over(r, "all_reduce_ms", f"merge_attention of {sequences} sequences over all_reduce", 1.3)
    for r in of("all-to-all"):
        yield over(r, "flat_ms", "all_to_all from tokens to heads over a flat one", 1.1)
    for r in of("causal"):
        yield over(r, "attention_alone_ms", "causal attention, both passes, over torch's alone", 1.1)
    for r in of("ring"):
        share = r["comm_alone_ms"] / r["attention_alone_ms"]
        case = f"{r['world_size']} ranks, {r['m']:,} tokens, transfer {share:.2f} of attention"
        yield at_least(f"ring on the scale model: comm_hidden ({case})", r["comm_hidden"], 0.85)


def print_tables(results):
    table(["figure", "measured", "target", "met"], [*rows(results)])


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, print_tables))
