"""Time and memory of `tilewire overlap`, on traces that this script makes.

    python benchmarks/overlap_speed.py
    python -m venv /tmp/hta && /tmp/hta/bin/pip install HolisticTraceAnalysis==0.5.0 'pandas<3'
    python benchmarks/overlap_speed.py --hta_python /tmp/hta/bin/python

Times and memory are those of a whole process, from start to exit. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

MAX_MIB, MIN_SPEEDUP, MAX_SMALL_LOG_S = 200, 10, 0.5

# HTA's answers to the same two questions: how much communication is hidden, and where the time went.
HTA_SCRIPT = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
print(analysis.get_comm_comp_overlap(visualize=False)["comp_comm_overlap_pctg"].iloc[0])
"""

# Zooms in and out again, a step for each frame, and returns the milliseconds between frames.
ZOOM_SCRIPT = """async () => {
  const times = [await new Promise(requestAnimationFrame)];
  for (let frame = 0; frame < 240; frame++) {
    timeline.zoom(frame < 120 ? 0.93 : 1 / 0.93);
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, index) => time - times[index]);
}"""


@dataclass
class Run:
    wall_s: float
    cpu_s: float
    peak_mib: float
    output: str

    def __str__(self) -> str:
        return f"{self.wall_s:7.2f} s wall {self.cpu_s:7.2f} s CPU {self.peak_mib:6.0f} MiB"


def measure(*command: object, repeat: int = 1) -> Run:
    """The run with the median wall time."""
    runs = []
    for _ in range(repeat):
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            began = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - began
            output.seek(0)
            errors.seek(0)
            if status:
                sys.exit(f"{command[0]} failed:\n{errors.read()}")
            runs.append(Run(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read()))
    median = statistics.median_low(run.wall_s for run in runs)
    return next(run for run in runs if run.wall_s == median)


def overlap(*arguments: object, repeat: int = 3) -> Run:
    return measure(sys.executable, "-m", "tilewire", "overlap", *arguments, repeat=repeat)


def span(category: str, name: str, pid: int, tid: int, start: int, length: int, args: dict) -> str:
    """One event, laid out as Kineto does it. Times are in nanoseconds."""
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        f'    "ts": {start // 1000}.{start % 1000:03}, "dur": {length // 1000}.{length % 1000:03},\n'
        f'    "args": {{\n      {json.dumps(args)[1:-1]}\n    }}\n  }}'
    )


def flow(phase: str, correlation: int, pid: int, tid: int, at: int) -> str:
    return (
        f'  {{\n    "ph": "{phase}", "id": {correlation}, "pid": {pid}, "tid": {tid}, "ts": {at // 1000},\n'
        '    "cat": "ac2g", "name": "ac2g"\n  }'
    )


def training_step(step: int, rng: random.Random, operators: int) -> Iterator[str]:
    """1,000 kernels, a tenth of them NCCL's, with about the host events for each that a DDP trace has."""
    host = began = 4_458_676_416_788_000 + step * 200_000_000
    free = {7: began, 20: began}
    for correlation in range(step * 2000 + 2, step * 2000 + 2002, 2):
        ids = {"External id": correlation, "correlation": correlation}
        for depth in range(operators):
            shapes = {"External id": correlation, "Ev Idx": depth, "Input Dims": [[64, 512, 28, 28], [512]]}
            yield span(
                "cpu_op", f"aten::op{depth}", 900, 900, host + 100 * depth, 60_000 - 200 * depth, shapes
            )
        yield span("cuda_runtime", "cudaLaunchKernel", 900, 900, host + 10_000, 9_000, ids | {"cbid": 211})
        query = {"External id": correlation, "correlation": correlation + 1, "cbid": 317}
        yield span("cuda_runtime", "cudaStreamIsCapturing", 900, 900, host + 8_000, 1_000, query)
        if rng.random() < 0.1:
            stream, name = (
                20,
                "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)",
            )
        else:
            functor = f"at::native::Functor{rng.randrange(150)}<float>, at::detail::Array<char*, 3>"
            stream, name = 7, f"void at::native::vectorized_elementwise_kernel<4, {functor}>(int, {functor})"
        start, length = (
            max(free[stream], host + 20_000),
            rng.randrange(5, 400 if stream == 20 else 150) * 1000,
        )
        free[stream] = start + length
        launch = {"queued": 0, "device": 0, "context": 1, "stream": stream, "registers per thread": 32}
        shape = {"shared memory": 0, "blocks per SM": 4.740741, "grid": [512, 1, 1], "block": [128, 1, 1]}
        yield span("kernel", name, 0, stream, start, length, ids | launch | shape)
        yield flow("s", correlation, 900, 900, host + 10_000)
        yield flow("f", correlation, 0, stream, start)
        yield flow("f", correlation + 1, 900, 900, host + 8_000)
        host += rng.randrange(61, 140) * 1000
    yield span("user_annotation", f"ProfilerStep#{step}", 900, 900, began, 200_000_000, {"External id": 1})


def write_kineto(
    path: Path, *, megabytes: float = float("inf"), steps: int = 10**9, operators: int = 5, rank: int = 0
) -> int:
    """Write until either limit is reached, and return the number of steps."""
    rng = random.Random(rank)
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.write(
            f'{{\n  "schemaVersion": 1,\n  "distributedInfo": {{"rank": {rank}}},\n  "traceEvents": [\n'
        )
        step = 0
        while step < steps and file.tell() < megabytes * 1e6:
            file.write(("" if step == 0 else ",\n") + ",\n".join(training_step(step, rng, operators)))
            step += 1
        file.write("\n  ]\n}\n")
    return step


def large_trace(folder: Path, megabytes: int, hta_python: str | None) -> list[bool]:
    trace = folder / "large" / "rank-0.json"
    steps = write_kineto(trace, megabytes=megabytes)
    print(f"Kineto trace of {trace.stat().st_size / 1e6:.0f} MB, {steps * 1000:,} kernels")
    ours = overlap(trace, "--json", "--why")
    print(f"  tilewire                    {ours}")
    verdicts = [check(ours.peak_mib < MAX_MIB, f"under {MAX_MIB} MiB")]
    if hta_python:
        theirs = measure(hta_python, "-c", HTA_SCRIPT, trace.parent)
        print(f"  HolisticTraceAnalysis       {theirs}")
        speedup = theirs.wall_s / ours.wall_s
        verdicts.append(check(speedup >= MIN_SPEEDUP, f"at least {MIN_SPEEDUP} times as fast: {speedup:.1f}"))
        hidden = json.loads(ours.output)["devices"][0]["overlap_pct"], float(theirs.output.split()[-1])
        # HTA prints two decimals. It also rounds times to microseconds, so our kernels have whole ones.
        verdicts.append(
            check(abs(hidden[0] - hidden[1]) < 0.01, "the same overlap: {}% and {}%".format(*hidden))
        )
    write_kineto(trace, steps=steps, operators=20)
    print(f"The same kernels among more host events, {trace.stat().st_size / 1e6:.0f} MB")
    print(f"  tilewire                    {overlap(trace, '--json', '--why', repeat=1)}")
    return verdicts


def ranks(folder: Path, count: int = 4) -> None:
    for rank in range(count):
        write_kineto(folder / "ranks" / f"rank-{rank}.json", megabytes=50, rank=rank)
    print(f"{count} ranks of 50 MB, on {len(os.sched_getaffinity(0))} cores")
    print(f"  one                         {overlap(folder / 'ranks' / 'rank-0.json', '--json')}")
    print(f"  all                         {overlap(folder / 'ranks', '--json')}")


def all_overlapping(folder: Path) -> None:
    print("CSV in which every kernel overlaps every other")
    for count in (100_000, 400_000):
        table = folder / "dense.csv"
        with table.open("w") as file:
            file.write("name,start_ns,end_ns\n")
            file.writelines(f"k{i % 10},{i + 1},{i + count + 1}\n" for i in range(count))
        run = overlap(table, "--json", repeat=1)
        print(f"  {json.loads(run.output)['devices'][0]['overlapping_pairs']:>15,} pairs       {run}")


def page(folder: Path) -> None:
    if not ((chromium := shutil.which("chromium")) and find_spec("playwright")):
        print("The page was not measured: it needs Chromium and playwright")
        return
    from playwright.sync_api import sync_playwright

    trace, html = folder / "page.json", folder / "page.html"
    write_kineto(trace, steps=100, operators=0)
    overlap(trace, "--html", html, repeat=1)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        tab.goto(html.as_uri())
        frames = sorted(tab.evaluate(ZOOM_SCRIPT))
    print(f"Page of 100,000 kernels, {html.stat().st_size / 1e6:.1f} MB, while zooming")
    print(f"  ms for a frame: median {statistics.median(frames):.1f}, worst {frames[-1]:.1f}")


def small_log(folder: Path) -> bool:
    log = folder / "threads.log"
    log.write_text(
        "".join(
            f"Thread {i % 4}, iteration {i // 4}, kernel{i % 4} executed in 150 us. "
            f"Kernel start: {1000 + 100 * i} us, end: {1150 + 100 * i}\n"
            for i in range(40)
        )
    )
    run = overlap(log, "--pairs", repeat=9)
    print(f"Log of 40 kernels, as tables\n  tilewire                    {run}")
    return check(run.wall_s < MAX_SMALL_LOG_S, f"under {MAX_SMALL_LOG_S} s")


def check(is_met: bool, target: str) -> bool:
    print(f"  {'met' if is_met else 'MISSED'}: {target}")
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=217, help="the large trace's size (default: 217)")
    parser.add_argument("--hta_python", help="a Python that has HolisticTraceAnalysis, to compare with")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        verdicts = [small_log(folder), *large_trace(folder, args.megabytes, args.hta_python)]
        ranks(folder)
        all_overlapping(folder)
        page(folder)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
