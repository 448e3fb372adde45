"""Measures attention across ranks, and prints each figure beside its target. Needs one Hopper GPU.

    python benchmarks/attention.py [--only merge all-to-all causal ring] [--save results.json]

Everything is bf16 in `split` mode, and every result is checked on random data.
"""

import argparse
import dataclasses
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from target_table import AT_LEAST, AT_MOST, RANKS, row

import tilewire as tw
from tilewire.bench.driver import measure
from tilewire.bench.options import Options
from tilewire.runtime import compare_times
from tilewire.runtime.bootstrap.spawn import Ranks
from tilewire.runtime.settings import make_settings

SCALE_MODEL_RANKS, SCALE_MODEL_SMS = (2, 4), 16
MIB = 1 << 20


def run(world, timed, workload, **options):
    """A first run checks a workload and compiles its kernels, and a second times it."""
    options = Options(workload, validate=not timed, benchmark=timed, warmup=1, **options)
    return measure(world, dataclasses.replace(options, graph=options.graph if timed else None))


def merge(world, timed):
    for sequences in (1, 32):
        merged = run(world, timed, "merge-attention", m=sequences, graph=20, baselines=False)
        reduced = run(world, timed, "all-reduce", size=merged["size"], graph=20)
        yield merged | {"all_reduce_ms": reduced.get("total_ms")}


def all_to_all(world, timed):
    def tokens_of(rank):
        generator = torch.Generator(world.device).manual_seed(rank)
        return torch.randn(1, 8192, 32, 128, generator=generator, device=world.device, dtype=torch.bfloat16)

    x = tokens_of(world.rank)
    out = x.new_full((1, 8192 * world.size, 32 // world.size, 128), torch.nan)
    contenders = {
        "flat_ms": lambda _: tw.all_to_all(x.view(-1), world, out=out.view(-1)),
        "total_ms": lambda _: tw.all_to_all(x, world, scatter_dim=2, gather_dim=1, out=out),
    }
    timings = compare_times(contenders, world, warmup=1, repeat=15 if timed else 1)
    wanted = torch.cat([tokens_of(rank).chunk(world.size, 2)[world.rank] for rank in range(world.size)], 1)
    right = all(world._sync_and_gather("a verdict", torch.equal(out, wanted)))
    yield {name: timing.ms for name, timing in timings.items()} | {"success": right}


def causal(world, timed):
    """The shape of Llama 3 8B."""
    yield run(world, timed, "attention", m=32768, heads=32, kv_heads=8, causal=True, backward=True, repeat=3)


def ring(world, timed):
    """Attention grows with the square of the length, and the transfer with the length."""
    step = 256 * world.size
    trial = run(world, timed, "attention", m=8 * step, algorithm="ring", repeat=3)
    if timed:
        tokens = trial["m"] * 2 * trial["comm_alone_ms"] / trial["attention_alone_ms"]
        trial = run(
            world, timed, "attention", m=max(1, round(tokens / step)) * step, algorithm="ring", repeat=7
        )
    yield trial


PARTS = {"merge": merge, "all-to-all": all_to_all, "causal": causal, "ring": ring}


def on_each_rank(world, part, timed):
    world._device.compiles_ahead = False  # no other number of tokens will come, so none is compiled for
    results = [
        result | {"part": part, "ranks": world.size, "timed": timed} for result in PARTS[part](world, timed)
    ]
    torch.cuda.empty_cache()
    return results


class Job:
    """One set of ranks, and the parts that it measures."""

    def __init__(self, ranks, link, parts):
        workspace, sms = (512, None) if link == "device" else (192, SCALE_MODEL_SMS // ranks)
        settings = make_settings("split", link, MIB, workspace * MIB, 60, sms_per_rank=sms)
        self.size, self.parts, self.ranks = ranks, parts, Ranks(ranks, settings)
        self.ranks.run(repr)

    def run(self, timed):
        results = []
        for part in self.parts if self.ranks.alive else ():
            try:
                results += self.ranks.run(on_each_rank, part, timed)[0]
            except Exception as error:  # it has ended the ranks
                return [*results, {"part": part, "ranks": self.size, "timed": False, "error": str(error)}]
        return results


def measure_all(parts):
    on_device = [part for part in parts if part != "ring"]
    jobs = [Job(ranks, "device", on_device) for ranks in RANKS if on_device]  # in turn: each times its link
    jobs += [Job(ranks, "host", ["ring"]) for ranks in SCALE_MODEL_RANKS if "ring" in parts]
    with ThreadPoolExecutor() as pool:  # compiling takes most of the time, and needs no GPU
        results = [result for found in pool.map(lambda job: job.run(False), jobs) for result in found]
        results += [result for job in jobs for result in job.run(True)]
        [*pool.map(Ranks.close, [job.ranks for job in jobs if job.ranks.alive])]
    return results


def print_table(results):
    def timed(part, **wanted):
        return [r for r in results if r["timed"] and (wanted | {"part": part}).items() <= r.items()]

    def ratio(what, chosen, baseline, target):
        times = ", ".join(f"{r['ranks']} ranks {r['total_ms']:.4g} / {r[baseline]:.4g} ms" for r in chosen)
        row(f"{what} ({times})", [r["total_ms"] / r[baseline] for r in chosen], AT_MOST, target, len(RANKS))

    print("| figure | measured | target | met |\n| --- | --- | --- | --- |")
    for m in (1, 32):
        ratio(
            f"`merge_attention` of {m} x 64 x 128 over `all_reduce`",
            timed("merge", m=m),
            "all_reduce_ms",
            1.3,
        )
    ratio("`all_to_all` of 64 MiB, tokens to heads over flat", timed("all-to-all"), "flat_ms", 1.1)
    ratio("Causal `attention`, both passes, over torch's alone", timed("causal"), "attention_alone_ms", 1.1)
    for r in timed("ring"):
        share = r["comm_alone_ms"] / r["attention_alone_ms"]
        what = f"`ring`, scale model, {r['ranks']} ranks, {r['m']} tokens (transfer {share:.2f} of attention)"
        row(f"{what}: `comm_hidden`", [r["comm_hidden"]], AT_LEAST, 0.85)
    checked = [r["success"] for r in results if r.get("success") is not None]
    print(f"\n{sum(checked)} of {len(checked)} checks passed")
    for r in (r for r in results if r.get("error") or r.get("warnings")):
        print(f"{r['part']} at {r['ranks']} ranks: {r.get('error') or r['warnings']}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--save", type=Path, help="write every result here")
    args, start = parser.parse_args(), time.monotonic()
    results = measure_all(args.only)
    if args.save:
        args.save.write_text(json.dumps(results))
    print_table(results)
    print(f"{torch.cuda.get_device_name()}, {time.monotonic() - start:.0f} s")
    return int(any(r.get("error") or r.get("success") is False for r in results))


if __name__ == "__main__":
    sys.exit(main())
