"""Mixtures of experts, and collectives in fp8, each figure beside its target. Needs one Hopper GPU.

    python benchmarks/experts.py [PART ...] [--save results.json] [--load results.json ...]

The parts are exchange, layer, overlap, norm and compress. H is 7168, I is 2048, each token goes to 8 of 64
experts, and every timed result is checked.
"""

import math
import sys

import torch
from model_tables import at_least, at_most, table
from parts import measured, run_parts
from targets import time_raw_copies

import tilewire as tw
from tilewire.bench.options import Options

PREFILL = 2048
LAYERS = {
    "1 token": {"m": 1, "graph": 2},
    "128 tokens": {"m": 128, "graph": 2},
    "2,048 tokens": {"m": PREFILL, "max_tokens": PREFILL},
    "2,048 tokens, skewed": {"m": PREFILL, "max_tokens": PREFILL, "skew": 1.0},
}
ON_SCALE_MODEL = {"m": 512, "max_tokens": 512, "experts": 16, "algorithm": "overlapped"}


def run(world, tag, workload, **options):
    results = measured(world, Options(workload, repeat=5, warmup=1, **options), tag=tag)
    torch.cuda.empty_cache()  # all ranks share one card's memory, and graphs keep theirs apart
    return results


def decoding(world):
    (there,), (back,) = (run(world, "1 token", w, m=1, graph=20) for w in ("moe-dispatch", "moe-combine"))
    return [there | {"both_ms": there["total_ms"] + back["total_ms"]}, back]


def rows_over_the_link(result):
    """For each token. It goes up to the host once, and comes down for each other rank that needs it."""
    ranks, experts, top_k = result["world_size"], result["experts"], result["top_k"]
    if result["workload"] == "moe-combine":
        return top_k * (ranks - 1) / ranks
    is_needed = 1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k)
    return max(1, (ranks - 1) * is_needed)


def prefill(world):
    """On the host link, the copy to compare with is that of the bytes that cross."""
    results = [r for w in ("moe-dispatch", "moe-combine") for r in run(world, "prefill", w, m=PREFILL)]
    for r in results if world.link == "host" else ():
        r["copy_ms"] = time_raw_copies(world, int(rows_over_the_link(r) * r["m"]) * r["n"] * 2)
    return results


def on_the_device_link(world):
    return decoding(world) + prefill(world)


def layer(world):
    """`auto` overlaps by an estimate, so what it may have passed over is timed as well."""
    results = []
    for case, options in LAYERS.items():
        auto, overlapped = run(world, case, "moe", algorithm="auto,overlapped", **options)
        results += [auto | {"overlapped_ms": overlapped["total_ms"]}, overlapped]
    return results


def overlap(world):
    return run(world, "scale model", "moe", **ON_SCALE_MODEL)


def norm(world):
    how = {"datatype": "fp8", "graph": 20}
    return [r for s in ("row", "block") for r in run(world, "norm", "all-reduce-rms-norm", scaling=s, **how)]


def errors_of_compression(world):
    """The RMS error over that of the sum. An outlier is one channel in 128, and is not counted."""
    generator = torch.Generator(world.device).manual_seed(world.rank)
    for data, factor in [("normal", 1), ("outliers", 100)]:
        x = torch.randn(4096, 128, generator=generator, device=world.device).bfloat16()
        x[:, 0] *= factor
        for collective in (tw.all_reduce, tw.reduce_scatter):
            exact = collective(x.float(), world)[:, 1:]
            for dtype in (None, torch.float8_e4m3fn, torch.float8_e5m2):
                error = (collective(x, world, compress=dtype)[:, 1:] - exact).norm() / exact.norm()
                case = f"{collective.__name__}, {dtype or x.dtype}, {data}"
                yield {"tag": "error", "world_size": world.size, "case": case, "percent": 100 * error.item()}


def compress(world):
    timed = [r for w in ("all-reduce", "reduce-scatter") for r in run(world, "compress", w, compress=True)]
    return [*timed, *errors_of_compression(world)]


RANKS = (2, 4, 8)
DEVICE = {"mode": "split", "heap_size": 1 << 24, "workspace_size": 1 << 28, "timeout": 30}
HOST = DEVICE | {"link": "host"}
PARTS = {
    "exchange": [
        *((on_the_device_link, ranks, DEVICE) for ranks in RANKS),
        *((prefill, ranks, HOST) for ranks in RANKS),
    ],
    "layer": [(layer, ranks, DEVICE) for ranks in RANKS],
    "overlap": [(overlap, ranks, HOST | {"sms_per_rank": 16 // ranks}) for ranks in RANKS],
    "norm": [(norm, ranks, DEVICE) for ranks in RANKS],
    "compress": [(compress, ranks, HOST) for ranks in RANKS],
}


def rows(results):
    def each(bound, target, what, figure, **match):
        for r in (r for r in results if match.items() <= r.items()):
            yield bound(f"{what} ({r['world_size']} ranks)", figure(r), target)

    def ratio(numerator, denominator):
        return lambda r: r[numerator] / r[denominator]

    first = {"tag": "1 token", "workload": "moe-dispatch"}
    yield from each(at_most, 30, "dispatch and combine of 1 token, us", lambda r: 1e3 * r["both_ms"], **first)
    for link, for_combine in [("device", 1.6), ("host", 1.25)]:
        for what, workload, timed, target in [
            ("dispatch", "moe-dispatch", "total_ms", 1.25),
            ("its kernels alone", "moe-dispatch", "kernels_ms", 1.25),
            ("combine", "moe-combine", "total_ms", for_combine),
        ]:
            match = {"tag": "prefill", "link": link, "workload": workload}
            yield from each(
                at_most, target, f"{link} link: {what} over a copy", ratio(timed, "copy_ms"), **match
            )
    for case in LAYERS:
        for bound, target, what, figure in [
            (at_least, 0.97, "torch's GEMMs over ours", ratio("vendor_gemm_ms", "our_gemm_ms")),
            (at_most, 1.15, "over its GEMMs", ratio("total_ms", "gemm_alone_ms")),
            (at_least, 0.95, "speedup", ratio("unfused_ms", "total_ms")),
            (at_least, 0.95, "overlapped over auto", ratio("overlapped_ms", "total_ms")),
            (at_least, 1, "vendor_speedup", ratio("vendor_unfused_ms", "total_ms")),
        ]:
            match = {"tag": case, "workload": "moe", "requested_algorithm": "auto"}
            yield from each(bound, target, f"moe of {case}: {what}", figure, **match)
    yield from each(at_least, 0.8, "scale model: comm_hidden", lambda r: r["comm_hidden"], tag="scale model")
    for scaling in ("row", "block"):
        what, match = f"norm by {scaling}: more us than in bf16", {"tag": "norm", "scaling": scaling}
        yield from each(at_most, 1, what, lambda r: 1e3 * (r["total_ms"] - r["plain_ms"]), **match)
    for workload in ("all-reduce", "reduce-scatter"):
        what, match = f"{workload}: speed with compress", {"tag": "compress", "workload": workload}
        yield from each(at_least, 1.7, what, ratio("plain_ms", "total_ms"), **match)


def print_tables(results):
    table(["figure", "measured", "target", "met"], [*rows(results)])
    if errors := [(r["case"], r["world_size"], r["percent"]) for r in results if r["tag"] == "error"]:
        table(["compression", "ranks", "error, %"], sorted(errors))


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, print_tables))
