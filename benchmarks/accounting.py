"""Do the benchmark's times add up? Prints each figure beside its limit. Needs one NVIDIA GPU with 80 GB.

python benchmarks/accounting.py
"""

import dataclasses
import functools
import itertools
import json
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from parts import require_a_gpu

from tilewire import cli
from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.data import Inputs
from tilewire.bench.driver import measure
from tilewire.bench.options import Options
from tilewire.bench.runner import settings_for
from tilewire.language import layout
from tilewire.runtime.bootstrap.spawn import Ranks
from tilewire.runtime.measure.timer import compare_times

RANK_COUNTS = (2, 8)
INDEPENDENT = ("gemm-all-scatter-independent", "gemm-all-reduce-independent")
PROBLEM = {
    "m": 3840,
    "n": 3840,
    "k": 4352,
    "datatype": "bf16",
    "mode": "split",
    "repeat": 15,
    "baselines": False,
}
LINE_FOR_A_LARGER_CARD = (
    "-r 8 -m 3840 -n 3840 -k 4352 --datatype bf16 --BLK_M 256 --BLK_N 64 --BLK_K 64 --gsize_m 6 "
    "--gemm_sms 256 --comm_sms 48 --heap_size 8589934592 -v -b"
)
HOPS, HOP_WORDS = 1024, 256
SPANS = 1 << 18


class Figure(NamedTuple):
    what: str
    value: str
    limit: str
    holds: bool


def within(what, ms, reference_ms, share, at_least_ms=0.0):
    limit = f"{share:.0%}" + (f" or {at_least_ms * 1e3:g} us" if at_least_ms else "")
    value = f"{ms:.4f} / {reference_ms:.4f} ms: {ms / reference_ms - 1:+.2%}"
    return Figure(what, value, limit, abs(ms - reference_ms) <= max(share * reference_ms, at_least_ms))


def measured(world, workload, **options):
    result = measure(world, Options(workload, **PROBLEM, **options))
    if result["success"] is False:
        raise AssertionError(result["warnings"])
    if result["warnings"] and world.rank == 0:
        print(f"warning: {result['warnings']}")
    return result


def sums(world, workload):
    gemm, comm = measured(world, workload, only_gemm=True), measured(world, workload, only_comm=True)
    serial, both = measured(world, workload, schedule="serial"), measured(world, workload)
    idle = both["idle_ms"] / both["total_ms"]
    parts = "{total_ms:.4f} = {gemm_ms:.4f} + {communication_ms:.4f} - {overlap_ms:.4f} + {idle_ms:.4f}"
    name = workload.removeprefix("gemm-").removesuffix("-independent")
    return [
        within(f"{name}, only_gemm: total / gemm", gemm["total_ms"], gemm["gemm_ms"], 0.02),
        within(f"{name}, only_comm: total / comm", comm["total_ms"], comm["communication_ms"], 0.02, 0.005),
        within(
            f"{name}, serial: total / sum",
            serial["total_ms"],
            serial["gemm_ms"] + serial["communication_ms"],
            0.03,
        ),
        Figure(f"{name}, concurrent: idle", f"{parts.format(**both)}: {idle:.2%}", "3%", idle < 0.03),
    ]


@triton.jit
def chase(links, HOPS: tl.constexpr):
    at = 0
    for _ in range(HOPS):
        at = tl.load(links + at, cache_modifier=".cg")
    tl.store(links + 1, at)


def fairness(world):
    """Each repetition follows a chain of loads twice. If L2 was emptied, the first time is slower."""
    links = (torch.arange(HOPS * HOP_WORDS, dtype=torch.int32) + HOP_WORDS).to(world.device)
    order = []

    def follow(watch):
        order.append("follow")
        for name in ("first", "second"):
            with watch.phase(name):
                world.launch(chase, (1,), links, HOPS=HOPS, num_warps=1)

    timing = compare_times(
        {"follow": follow, "rest": lambda _: order.append("rest")}, world, warmup=1, repeat=5
    )["follow"]
    first, second = (
        statistics.median(p[name][1] - p[name][0] for p in timing._phases) for name in ("first", "second")
    )
    repeats = sum(a == b for a, b in itertools.pairwise(order))
    return [
        Figure(
            "inputs leave L2: first read / second",
            f"{first:.4f} / {second:.4f} ms",
            "above 1.2",
            first > 1.2 * second,
        ),
        Figure("contenders that ran twice in a row", f"{repeats} of {len(order)}", "0", repeats == 0),
    ]


def against_the_profiler(world):
    plain = measured(world, INDEPENDENT[0], only_gemm=True, validate=False)
    figures = []
    for name, options in [("only_gemm", {"only_gemm": True}), ("concurrent", {})]:
        # The profiler sees the whole process, and so every rank.
        profiler = (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            if world.rank == 0
            else None
        )
        if profiler is not None:
            profiler.start()
        result = measured(world, INDEPENDENT[0], validate=False, **options)
        if profiler is not None:
            profiler.stop()
            kernel_ms = slowest_gemm_ms(profiler, world.size, result["repeat"])
            figures.append(within(f"{name}: gemm / profiler", result["gemm_ms"], kernel_ms, 0.03))
            if name == "only_gemm":
                figures.append(
                    within(f"{name}: gemm, not profiled / profiler", plain["gemm_ms"], kernel_ms, 0.03)
                )
        world.barrier()
    return figures


def slowest_gemm_ms(profiler, ranks, repeat):
    """As the timer counts: the median over repetitions of the slowest rank."""
    spans = [event.time_range for event in profiler.events() if event.name == "tilewire_gemm"]
    timed = sorted(spans, key=lambda span: span.start)[-ranks * repeat :]
    if len(timed) < ranks * repeat:
        raise AssertionError(f"the profiler saw {len(timed)} GEMMs, of at least {ranks * repeat}")
    lengths = [span.elapsed_us() / 1e3 for span in timed]
    return statistics.median_low(
        max(lengths[first : first + ranks]) for first in range(0, len(lengths), ranks)
    )


def cost_of_tracing(world, folder):
    options = Options("gemm-all-reduce", algorithm="two_shot", num_ranks=world.size, **PROBLEM)
    workload, launcher = WORKLOADS[options.workload].load()(options, world), world._launcher
    workload.fill(Inputs(0, world.device))
    (call,) = workload.subjects().values()
    path = Path(folder, f"tiles_{world.size}.json")

    def untraced(watch):
        traced_peers, launcher.peers = launcher.peers, world._table
        call(watch)
        launcher.peers = traced_peers

    def empty_the_buffer():
        world._table[layout.SPANS.value].fill_(-SPANS)

    with world.trace(path, capacity=SPANS):
        timings = compare_times(
            {"off": untraced, "on": call}, world, setup=empty_the_buffer, warmup=2, repeat=options.repeat
        )
    on, off, trace = timings["on"].ms, timings["off"].ms, json.loads(path.read_text())
    spans = sum(event["ph"] == "X" for event in trace["traceEvents"])
    holds = on < 1.05 * off and spans > 0 and not trace["tilewire"]["dropped_spans"]
    value = f"{on:.4f} / {off:.4f} ms: {on / off - 1:+.2%}, {spans} spans"
    return [Figure("gemm-all-reduce: traced / not", value, "5%", holds)]


def compile_accounting(world):
    for workload in INDEPENDENT:
        measured(world, workload, benchmark=False, validate=False)
    fairness(world)


def compile_the_line(world, options):
    measure(world, dataclasses.replace(options, validate=False, repeat=1, baselines=options.BLK_M is None))


def card(world):
    return world._launcher.hardware.name


def the_line_runs(folder):
    path = Path(folder, "line.json")
    status = cli.main(["bench", INDEPENDENT[0], *LINE_FOR_A_LARGER_CARD.split(), "--output_file", str(path)])
    result = json.loads(path.read_text())
    value = f"status {status}, gemm_sms {result['gemm_sms']}, comm_sms {result['comm_sms']}"
    return [Figure("the line for a larger card", value, "status 0", status == 0 and result["success"])]


class RestartingRanks:
    """A set of ranks that starts again after a failure."""

    def __init__(self, size, workload):
        self.size, self._settings = size, settings_for([Options(workload, num_ranks=size, **PROBLEM)])
        self.ranks = Ranks(size, self._settings)

    def run(self, fn, *args):
        if not self.ranks.alive:
            self.ranks = Ranks(self.size, self._settings)
        return self.ranks.run(fn, *args)[0]


def report(size, check, *args):
    """Print what `check(*args)` finds, and return whether it all holds."""
    try:
        figures = check(*args)
    except Exception:
        traceback.print_exc()
        figures = [Figure(getattr(args[0], "__name__", check.__name__), "raised", "", False)]
    for what, value, limit, holds in figures:
        print(f"{'ok' if holds else 'FAILS':6}{size} ranks  {what:42}{value:56}limit {limit}", flush=True)
    return all(figure.holds for figure in figures)


def main(folder):
    require_a_gpu()
    began = time.monotonic()
    accounting = [RestartingRanks(size, INDEPENDENT[1]) for size in RANK_COUNTS]
    tracing = [RestartingRanks(size, "gemm-all-reduce") for size in RANK_COUNTS]
    line = [
        Options(INDEPENDENT[0], **PROBLEM, **tile) for tile in ({}, {"BLK_M": 256, "BLK_N": 64, "BLK_K": 64})
    ]
    helpers = [RestartingRanks(8, INDEPENDENT[0]) for _ in line]
    # Compiling takes longer than all the rest, so the sets of ranks all do theirs at once, first.
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(group.run, compile_accounting) for group in accounting]
        jobs += [pool.submit(group.run, cost_of_tracing, folder) for group in tracing]
        jobs += [pool.submit(group.run, compile_the_line, o) for group, o in zip(helpers, line, strict=True)]
    for error in filter(None, (job.exception() for job in jobs)):
        traceback.print_exception(error)
    print(f"partitions of one {accounting[0].run(card)}; compiled in {time.monotonic() - began:.0f} s")

    verdicts = [report(group.size, group.run, cost_of_tracing, folder) for group in tracing]
    for group in accounting:
        check = functools.partial(report, group.size, group.run)
        verdicts += [*(check(sums, workload) for workload in INDEPENDENT), check(fairness)]
        verdicts.append(check(against_the_profiler))  # last, as the profiler slows what follows it
    with ThreadPoolExecutor(8) as pool:  # the line needs nearly all of the card's memory
        list(pool.map(lambda group: group.ranks.close(), [*accounting, *tracing, *helpers]))
    verdicts.append(report(8, the_line_runs, folder))
    print(f"{'all hold' if all(verdicts) else 'some fail'}, in {time.monotonic() - began:.0f} s")
    return int(not all(verdicts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(scratch))
