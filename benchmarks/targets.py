"""Measures the table in docs/performance.md, and prints each figure beside its target. Needs one Hopper GPU.

    python benchmarks/targets.py [--save results.json] [--load results.json] [--only device host]

Everything is bf16, `split` mode and `algorithm="auto"`, and is checked on fresh random data.
"""

import argparse
import dataclasses
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from parts import require_a_gpu
from target_table import FUSED, SHAPES, print_table

import tilewire as tw
from tilewire.bench.driver import compare
from tilewire.bench.options import Options
from tilewire.bench.results import load
from tilewire.runtime import compare_times
from tilewire.runtime.bootstrap.spawn import Ranks
from tilewire.runtime.settings import make_settings

LONG_K = (8192, 4608, 32768)
# PCIe varies by host, so the named side is rescaled until GEMM and transfer take about as long as each other.
BALANCED = {
    "gemm-reduce-scatter": ((8192, 4608, 20480), "k"),
    "gemm-all-scatter": ((8192, 4608, 20480), "k"),
    "all-gather-gemm": ((8192, 20480, 4608), "n"),
}
# Drawn at random, after the cost model's constants were fitted.
UNSEEN = [
    ("gemm-all-reduce", 8, (1536, 14336, 18432)),
    ("gemm-reduce-scatter", 8, (3072, 6144, 4096)),
    ("gemm-all-scatter", 2, (512, 4096, 7168)),
    ("all-gather-gemm", 2, (3072, 7168, 7168)),
    ("all-gather-gemm", 8, (10240, 7168, 11264)),
]
CHUNKS = 32
_between_threads = {}


def configurations(ranks, link):
    def gemm(tag, workload, shape, **options):
        return tag, Options(workload, **dict(zip("mnk", shape, strict=True)), **options)

    if ranks == 1:
        for name in list(SHAPES)[:-1]:
            yield gemm("gemm", "gemm-all-reduce", SHAPES[name], algorithm="two_shot", repeat=25)
        return
    repeat = 7 if link == "device" else 5
    for workload in FUSED:
        for shape in SHAPES.values():
            yield gemm("fused", workload, shape, repeat=repeat)
    shared = {"input_memory": "symmetric", "output_memory": "symmetric"}
    if link == "device":
        for name in ("large 1", "large 2", "large 3"):
            yield gemm("on heap", "all-gather-gemm", SHAPES[name], repeat=repeat, input_memory="symmetric")
        yield "latency", Options("all-reduce", size=16 << 10, graph=20)
        yield "bandwidth", Options("all-reduce", size=64 << 20, repeat=repeat, **shared)
        yield "norm", Options("all-reduce-rms-norm", m=64, n=8192, graph=20)
        for workload, its_ranks, shape in UNSEEN:
            if its_ranks == ranks:
                yield gemm("unseen", workload, shape, algorithm="auto,all", baselines=False, repeat=5)
    elif ranks == 2:
        yield "bandwidth", Options("all-reduce", size=64 << 20, repeat=5, **shared)
        yield gemm("long", "gemm-all-reduce", LONG_K, repeat=7)
        for workload, (shape, _) in BALANCED.items():
            yield gemm("balanced", workload, shape, repeat=7)


def balanced(world, options):
    (trial,), (_, side) = compare(world, options), BALANCED[options.workload]
    length = getattr(options, side) * trial["comm_alone_ms"] / trial["gemm_alone_ms"]
    return dataclasses.replace(options, **{side: round(length / 512) * 512})


def run_one(world, tag, options):
    options = options.with_defaults(warmup=1)
    results = compare(world, balanced(world, options) if tag == "balanced" else options)
    extra = {"tag": tag, "speeds": vars(world._launcher.speeds)}
    if tag == "bandwidth":
        extra["copy_ms"] = time_raw_copies(world, options.size)
    if tag == "long":
        extra |= time_against_chunks(world)
    torch.cuda.empty_cache()
    return [result | extra for result in results]


def time_raw_copies(world, nbytes):
    """Every rank copies `nbytes`: within the card, or to the host and from it at once."""
    first, second = torch.zeros(2, nbytes, dtype=torch.uint8, device=world.device)
    if world.link == "device":
        return tw.do_bench(lambda: second.copy_(first), world).ms
    sent, received = torch.zeros(2, nbytes, dtype=torch.uint8).pin_memory()
    main, side = torch.cuda.current_stream(), world.stream()

    def both_ways():
        side.wait_stream(main)
        sent.copy_(first, non_blocking=True)
        with side:
            second.copy_(received, non_blocking=True)
        main.wait_stream(side)

    return tw.do_bench(both_ways, world, warmup=1, repeat=5).ms


def time_against_chunks(world):
    """cuBLAS in chunks, each sent up and fetched by copy engines, timed in turn with our operation."""
    m, n, k = LONG_K

    def normal(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=world.device)

    a, b, own, theirs, out = normal(m, k // 2), normal(n, k // 2).T, normal(m, n), normal(m, n), normal(m, n)
    link, sent = torch.empty(m, n, dtype=a.dtype).pin_memory(), [torch.cuda.Event() for _ in range(CHUNKS)]
    main, up, down = torch.cuda.current_stream(), world.stream(), world.stream()
    _between_threads[world.rank] = link, sent

    def in_chunks(_):
        for rows, product, outbox, event in zip(
            a.chunk(CHUNKS), own.chunk(CHUNKS), link.chunk(CHUNKS), sent, strict=True
        ):
            torch.mm(rows, b, out=product)
            up.wait_stream(main)
            with up:
                outbox.copy_(product, non_blocking=True)
                event.record()
        world._launcher.thread_barrier()
        their_link, their_events = _between_threads[1 - world.rank]
        with down:
            for inbox, outbox, event in zip(
                theirs.chunk(CHUNKS), their_link.chunk(CHUNKS), their_events, strict=True
            ):
                down.wait_event(event)
                inbox.copy_(outbox, non_blocking=True)
        main.wait_stream(down)
        torch.add(own, theirs, out=out)
        world._launcher.thread_barrier()

    contenders = {
        "chunks_ms": in_chunks,
        "beside_chunks_ms": lambda _: tw.matmul_all_reduce(a, b, world, out=out),
    }
    return {name: timing.ms for name, timing in compare_times(contenders, world, warmup=1, repeat=7).items()}


def started(ranks, link):
    heap, workspace = (
        (320, 512) if link == "device" else (160 if ranks == 2 else 1, 420 if ranks == 2 else 210)
    )
    running = Ranks(ranks, make_settings("split", link, heap << 20, workspace << 20, 30, compile_ahead=False))
    running.run(repr)
    return running


def measure(sections):
    worlds = [(ranks, link) for link in ("device", "host") if link in sections for ranks in (1, 2, 4, 8)]
    worlds = [world for world in worlds if world != (1, "host")]
    # One at a time, as each measures its link; but the next starts while the last one closes.
    with ThreadPoolExecutor() as closing:
        for ranks, link in worlds:
            running = started(ranks, link)
            for tag, options in configurations(ranks, link):
                try:
                    yield from running.run(run_one, tag, options)[0]
                except RuntimeError as error:
                    yield {"tag": "failure", "error": f"{options} at {ranks} ranks, {link} link: {error}"}
                    running = started(ranks, link)
            closing.submit(running.close)


def main():
    sections = ["device", "host"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--save", type=Path, help="write every result here, as it comes")
    parser.add_argument(
        "--load", type=Path, nargs="+", default=[], help="print saved results, and measure nothing"
    )
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    args = parser.parse_args()
    if not args.load:
        require_a_gpu()
    results, start = [result for path in args.load for result in load(path)], time.monotonic()
    for result in [] if args.load else measure(args.only):
        results.append(result | {"seconds_since_start": time.monotonic() - start})
        if args.save:
            args.save.write_text(json.dumps(results))
    print_table(results)
    return int(any(result["tag"] == "failure" or result.get("success") is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
