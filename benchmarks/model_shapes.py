"""Speed on the shapes of real models, each figure beside its target. Needs one Hopper GPU.

    python benchmarks/model_shapes.py [PART ...] [--save results.json] [--load results.json ...]

The parts are gemm, host, overlap and decoding. Each takes under 8 minutes. Everything is bf16,
contenders are timed in turn in one run, and every timed result is checked. The rows for `auto` come from
overlap and decoding, together with any results of targets.py that are loaded.
"""

import dataclasses
import itertools
import statistics
import sys
import time

import torch
from model_tables import OTHER_WEIGHTS, TOKENS, WEIGHTS, print_tables
from parts import measured, run_parts

import tilewire as tw
from tilewire.bench.options import Options
from tilewire.ops.matmul.local import local_matmul
from tilewire.runtime import compare_times

BACKWARD_TOKENS = 4096
HOST_ROUNDS, HOST_CALLS = 5, 31


def normal(world, *shape, scale=1.0):
    return (torch.randn(shape, device=world.device) * scale).bfloat16()


def is_close(got, wanted):
    return bool((got.float() - wanted).norm() < 0.01 * wanted.norm())


def time_gemm(world, a, b, **about):
    ours, vendors = (a.new_full((len(a), b.shape[1]), torch.nan) for _ in range(2))
    contenders = {
        "vendor_ms": lambda _: torch.mm(a, b, out=vendors),
        "our_ms": lambda _: local_matmul(a, b, world, out=ours),
    }
    timings = compare_times(contenders, world, warmup=1, repeat=15)
    success = is_close(ours, a.float() @ b.float()) and torch.equal(ours, local_matmul(a, b, world))
    config = world._launcher.last_choice.config
    return (
        about | {name: timing.ms for name, timing in timings.items()} | {"success": success, "config": config}
    )


def gemm(world):
    results = []
    for n, k in [*WEIGHTS, *OTHER_WEIGHTS]:
        weight = normal(world, n, k, scale=k**-0.5)
        for m in TOKENS:
            results.append(time_gemm(world, normal(world, m, k), weight.T, tag="forward", m=m, n=n, k=k))
        if (n, k) in WEIGHTS:
            x, grad = normal(world, BACKWARD_TOKENS, k), normal(world, BACKWARD_TOKENS, n)
            world._launcher.compiles_ahead = False  # no other number of tokens will come
            results += [
                time_gemm(world, *pair, tag="backward", n=n, k=k) for pair in [(grad, weight), (grad.T, x)]
            ]
            world._launcher.compiles_ahead = True
    return results


def gemm_without_tma(world):
    """The loads and tiles that an A100 gets, run on this card."""
    launcher = world._launcher
    launcher.hardware = dataclasses.replace(launcher.hardware, arch="sm_80", shared_memory=166912)
    return [
        time_gemm(world, normal(world, 8192, k), normal(world, n, k, scale=k**-0.5).T, tag="without TMA")
        for n, k in [(7168, 8192), (8192, 3584), (4096, 3584)]
    ]


def host(world):
    """Microseconds for a call to return. The queue is deep enough that none waits for the device."""
    x, weight, many = normal(world, 256, 256), normal(world, 256, 256), normal(world, 2048, 256)
    plain = torch.nn.Linear(256, 256, bias=False, dtype=x.dtype, device=world.device)
    sharded = tw.nn.RowParallelLinear(256 * world.size, 256, world, bias=False, dtype=x.dtype)
    row, b = x[0], weight.T
    unseen = iter([many[:count] for count in range(1, len(many), 7)])
    calls = {
        "torch.mm": lambda: torch.mm(x, b),
        "all_reduce": lambda: tw.all_reduce(row, world),
        "fused": lambda: tw.matmul_all_reduce(x, b, world, algorithm="two_shot"),
        "unfused": lambda: tw.matmul_all_reduce(x, b, world, algorithm="unfused"),
        "pipelined": lambda: tw.matmul_all_reduce(x, b, world, algorithm="pipelined"),
        "new token count": lambda: tw.matmul_all_reduce(next(unseen), b, world),
        "Linear": lambda: plain(x),
        "RowParallelLinear": lambda: sharded(x),
        "Linear with grad": lambda: plain(x),
        "RowParallelLinear with grad": lambda: sharded(x),
    }
    laps = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(HOST_ROUNDS), calls.items()):  # in turns, as hosts drift
        with torch.set_grad_enabled("grad" in name):
            call()
            world.barrier()
            for _ in range(HOST_CALLS):
                start = time.perf_counter()
                call()
                laps[name].append((time.perf_counter() - start) * 1e6)
    wanted = tw.all_gather(torch.mm(x, b)[None], world).float().sum(0)
    success = all(is_close(calls[name](), wanted) for name in ("fused", "unfused", "pipelined"))
    return [
        {"tag": "host", "success": success, "us": {name: statistics.median(laps[name]) for name in calls}}
    ]


def generate(world):
    """An 8-layer Llama-3-8B with random weights, whole and sharded over one rank."""
    import copy

    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device(world.device):
        plain = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, **sizes)).bfloat16().eval()
    plan = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "colwise")
    sharded = tw.nn.parallelize(
        copy.deepcopy(plain), world, plan | {"o_proj": "rowwise", "down_proj": "rowwise"}
    )
    prompt = torch.randint(128256, (1, 32), device=world.device)
    seconds, texts = {"plain": [], "sharded": []}, {}
    for _, (name, model) in itertools.product(range(8), [("plain", plain), ("sharded", sharded)]):
        start = time.perf_counter()
        texts[name] = model.generate(prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False).tolist()
        seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(laps[1:]) for name, laps in seconds.items()}
    return [{"tag": "generate", "success": texts["plain"] == texts["sharded"], "seconds": medians}]


def scale_model_cases(ranks):
    """Llama-70B's layers on 8 ranks. What a rank sends grows as (W-1)/W, so its GEMM is scaled to match."""

    def whole(share):
        return round(share * (ranks - 1) / ranks * 8 / 7 / 256) * 256 * ranks

    return {
        "down + reduce-scatter": ("gemm-reduce-scatter", 8192 // ranks, 1024, whole(3584)),
        "o + reduce-scatter": ("gemm-reduce-scatter", 8192 // ranks, 1024, whole(1024)),
        "down + all-reduce": ("gemm-all-reduce", 8192 // ranks, 1024, whole(3584)),
        # K stays whole, as a short one would inflate what each tile pays for waiting.
        "gather + gate_up": ("all-gather-gemm", 1024, whole(7168), 8192),
        "gather + qkv": ("all-gather-gemm", 1024, whole(1280), 8192),
    }


def overlap(world):
    results = []
    for case, (workload, m, n, k) in scale_model_cases(world.size).items():
        by_kernels = {"gemm-all-reduce": "two_shot", "gemm-reduce-scatter": "push"}.get(
            workload, "overlapped"
        )
        options = Options(
            workload, m=m, n=n, k=k, algorithm=f"auto,{by_kernels},pipelined", repeat=7, warmup=1
        )
        results += measured(world, options, tag="scale model", case=case)
    return results


def decoding(world):
    options = [Options("gemm-all-reduce", m=m, n=8192, k=8192, graph=20, repeat=15) for m in (1, 16)]
    return [result for one in options for result in measured(world, one, tag="decoding")]


SMALL = {"heap_size": 1 << 24, "timeout": 30}
ANY_TOKENS = SMALL | {"compile_ahead": True}
SPLIT = {"mode": "split", "heap_size": 1 << 27, "timeout": 30}
PARTS = {
    "gemm": [(gemm, 1, ANY_TOKENS), (gemm_without_tma, 1, SMALL)],
    "host": [(host, 2, ANY_TOKENS), (generate, 1, ANY_TOKENS)],
    "overlap": [
        (overlap, ranks, SPLIT | {"link": "host", "sms_per_rank": 16 // ranks}) for ranks in (2, 4, 8)
    ],
    "decoding": [(decoding, ranks, SPLIT) for ranks in (2, 4, 8)],
}

if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, print_tables))
