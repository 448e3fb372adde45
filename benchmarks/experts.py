"""Mixtures of experts, and collectives in fp8, each figure beside its target. Needs one Hopper GPU.

    python benchmarks/experts.py [PART ...] [--ranks 2 4 8] [--save results.json]

The parts are device, host and scale_model. H is 7168, I is 2048, each token goes to 8 of 64 experts, and
every timed result is checked.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
from model_tables import at_least, at_most, table
from parts import measured
from targets import time_raw_copies

import tilewire as tw
from tilewire.bench.options import Options

HIDDEN, TOP_K, EXPERTS, PREFILL = 7168, 8, 64, 2048
DECODING = {"m": 1, "graph": 20}


def run(world, cases):
    """`cases` maps a name to a workload and its options."""
    results = {}
    for name, (workload, options) in cases.items():
        (results[name],) = measured(world, Options(workload, **{"repeat": 5, "warmup": 1} | options))
    return results


def error_of_compression(world):
    """The RMS error over that of the sum. An outlier is one channel in 128, and is not counted."""
    generator, errors = torch.Generator(world.device).manual_seed(world.rank), {}
    for name, factor in [("normal", 1), ("outliers", 100)]:
        x = torch.randn(4096, 128, generator=generator, device=world.device).bfloat16()
        x[:, 0] *= factor
        for collective in (tw.all_reduce, tw.reduce_scatter):
            exact = collective(x.float(), world)[:, 1:]
            for dtype in (None, torch.float8_e4m3fn, torch.float8_e5m2):
                wrong = collective(x, world, compress=dtype)[:, 1:] - exact
                errors[f"{collective.__name__}, {dtype or x.dtype}, {name}"] = (
                    wrong.norm() / exact.norm()
                ).item()
    return errors


def device(world):
    prefill = {"m": PREFILL, "max_tokens": PREFILL}
    norm = {"datatype": "fp8", "graph": 20}
    return run(
        world,
        {
            "dispatch 1": ("moe-dispatch", DECODING),
            "combine 1": ("moe-combine", DECODING),
            "dispatch": ("moe-dispatch", {"m": PREFILL}),
            "combine": ("moe-combine", {"m": PREFILL}),
            "moe, 1 token": ("moe", {"m": 1, "graph": 2}),
            "moe, 128 tokens": ("moe", {"m": 128, "graph": 2}),
            "moe, 2,048 tokens": ("moe", prefill),
            "moe, 2,048 tokens, skewed": ("moe", prefill | {"skew": 1.0}),
            "norm by row": ("all-reduce-rms-norm", norm),
            "norm by block": ("all-reduce-rms-norm", norm | {"scaling": "block"}),
        },
    ) | {"errors": error_of_compression(world)}


def host(world):
    """A token goes up to the host once, and comes down for each other rank that needs it."""
    results = run(
        world,
        {
            "dispatch": ("moe-dispatch", {"m": PREFILL, "repeat": 3}),
            "combine": ("moe-combine", {"m": PREFILL, "repeat": 3}),
            "all-reduce": ("all-reduce", {"compress": True}),
            "reduce-scatter": ("reduce-scatter", {"compress": True}),
        },
    )
    others, elsewhere = world.size - 1, EXPERTS - EXPERTS // world.size
    is_needed = 1 - math.comb(elsewhere, TOP_K) / math.comb(EXPERTS, TOP_K)
    for name, rows in [("dispatch", max(1, others * is_needed)), ("combine", TOP_K * others / world.size)]:
        results[name]["link_ms"] = time_raw_copies(world, int(rows * PREFILL) * HIDDEN * 2)
    return results


def scale_model(world):
    options = {"m": 512, "max_tokens": 512, "experts": 16, "algorithm": "overlapped", "repeat": 3}
    return run(world, {"moe": ("moe", options)})


def ratio(case, numerator, denominator):
    return lambda results: results[case][numerator] / results[case][denominator]


def figures():
    """Each figure's part, name, bound, target, and how to get it from a world's results."""
    yield (
        "device",
        "dispatch and combine of 1 token, us",
        at_most,
        30,
        lambda r: 1e3 * (r["dispatch 1"]["total_ms"] + r["combine 1"]["total_ms"]),
    )
    for part, copy in [("device", "copy_ms"), ("host", "link_ms")]:
        yield part, f"{part} link: dispatch over a copy", at_most, 1.25, ratio("dispatch", "total_ms", copy)
        yield part, f"{part} link: its kernels alone", at_most, 1.25, ratio("dispatch", "kernels_ms", copy)
        yield (
            part,
            f"{part} link: combine over a copy",
            at_most,
            1.6 if part == "device" else 1.25,
            ratio("combine", "total_ms", copy),
        )
    for case in ("moe, 1 token", "moe, 128 tokens", "moe, 2,048 tokens", "moe, 2,048 tokens, skewed"):
        yield (
            "device",
            f"{case}: torch's GEMMs over ours",
            at_least,
            0.97,
            ratio(case, "vendor_gemm_ms", "our_gemm_ms"),
        )
        yield "device", f"{case}: over its GEMMs", at_most, 1.15, ratio(case, "total_ms", "gemm_alone_ms")
        yield "device", f"{case}: speedup", at_least, 0.95, ratio(case, "unfused_ms", "total_ms")
        yield "device", f"{case}: vendor_speedup", at_least, 1, ratio(case, "vendor_unfused_ms", "total_ms")
    yield "scale_model", "scale model: comm_hidden", at_least, 0.8, lambda r: r["moe"]["comm_hidden"]
    for case in ("norm by row", "norm by block"):
        yield (
            "device",
            f"{case}: more us than in bf16",
            at_most,
            1,
            lambda r, case=case: 1e3 * (r[case]["total_ms"] - r[case]["plain_ms"]),
        )
    for case in ("all-reduce", "reduce-scatter"):
        yield "host", f"{case}: speed with compress", at_least, 1.7, ratio(case, "plain_ms", "total_ms")


def print_tables(results, sizes):
    rows, counts = [], [f"{ranks} ranks" for ranks in sizes]
    for part, name, bound, target, figure in figures():
        if part in results:
            values = [figure(of_world) for of_world in results[part]]
            rows.append([name, *values, *bound(name, (max if bound is at_most else min)(values), target)[2:]])
    table(["figure", *counts, "target", "met"], rows)
    if errors := [of_world["errors"] for of_world in results.get("device", [])]:
        table(["error, %", *counts], [[name, *(100 * each[name] for each in errors)] for name in errors[0]])


def world_for(part, ranks):
    options = {"mode": "split", "heap_size": 1 << 24, "workspace_size": 1 << 28, "timeout": 30}
    options["link"] = "device" if part == "device" else "host"
    return options | ({"sms_per_rank": 16 // ranks} if part == "scale_model" else {})


def main():
    parts = {part.__name__: part for part in (device, host, scale_model)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--ranks", type=int, nargs="+", choices=(2, 4, 8), default=(2, 4, 8))
    parser.add_argument("--save", type=Path, help="write every result here, as it comes")
    args, results = parser.parse_args(), {}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; use {', '.join(parts)}")
    for part in args.parts or parts:
        for ranks in args.ranks:
            results.setdefault(part, []).append(tw.spawn(parts[part], ranks, **world_for(part, ranks))[0])
            if args.save:
                args.save.write_text(json.dumps(results))
    print_tables(results, args.ranks)
    every = (result for worlds in results.values() for of_world in worlds for result in of_world.values())
    wrong = [result for result in every if result.get("success") is False]
    print(*(f"wrong result: {result}" for result in wrong), sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
