"""What the race checker costs: `python benchmarks/checker_cost.py`.

Times each workload in `cpu` mode with and without the checker, in turn, and prints the medians.
"""

import argparse
import statistics
import time
from contextlib import closing

import torch
import triton
import triton.language as tl

import tilewire as tw
from tilewire.runtime.bootstrap.spawn import Ranks
from tilewire.runtime.settings import make_settings

_calls = {}  # of this rank


@triton.jit
def pass_right(src, inbox, flags, peers, N: tl.constexpr):
    right, i = (tw.rank(peers) + 1) % tw.size(peers), tl.program_id(0) * N + tl.arange(0, N)
    tw.barrier(peers)
    tw.put(inbox + i, src + i, right, peers)
    tw.signal(flags + tl.program_id(0), tw.epoch(peers), right, peers)
    tw.wait(flags + tl.program_id(0), tw.epoch(peers), peers)


@triton.jit
def scatter_right(inbox, places, peers, N: tl.constexpr, HOW: tl.constexpr):
    right = (tw.rank(peers) + 1) % tw.size(peers)
    at = tw.remote(inbox, right, peers) + tl.load(places + tl.program_id(0) * N + tl.arange(0, N))
    if HOW == "store":
        tl.store(at, 1)
    elif HOW == "increment":
        tl.store(at, tl.load(at) + 1)
    else:
        tl.atomic_add(at, 1, scope="sys")


def scatter(world, programs, how="store", block=1024, bins=None, dtype=torch.float32):
    """A launch whose lanes each have a random place of their own, or else share `bins` places."""
    inbox, random = world.zeros(bins or programs * block, dtype=dtype), torch.Generator().manual_seed(0)
    places = torch.randperm(programs * block, generator=random) % len(inbox)

    def call():
        scatter_right[(programs,)](inbox, places, world.peers, block, how)
        world.barrier()

    return call


def workloads(world):
    inbox, flags = world.zeros(32 * 1024), world.zeros(32, dtype=torch.int32)
    small, large = torch.ones(1024), torch.ones(64 * 1024)
    a, b = torch.ones(256, 256, dtype=torch.bfloat16), torch.ones(256, 256, dtype=torch.bfloat16)
    return {
        "put and signal, 32 programs": lambda: world.launch(
            pass_right, (32,), large, inbox, flags, world.peers, N=1024
        ),
        "scatter, 32 programs of 1,024": scatter(world, 32),
        "scatter, 2,048 programs of 1,024": scatter(world, 2048),
        "scatter, 2,048 programs of 32": scatter(world, 2048, block=32),
        "scatter, 16,384 programs of 32": scatter(world, 16384, block=32),
        "scatter, 64 programs of 16,384": scatter(world, 64, block=16384),
        "gather and scatter, 512 of 1,024": scatter(world, 512, "increment"),
        "gather and scatter, 32 of 16,384": scatter(world, 32, "increment", block=16384),
        "atomic histogram, 512 of 1,024": scatter(world, 512, "atomic", bins=65536),
        "atomic scatter, 512 of 1,024": scatter(world, 512, "atomic"),
        "atomic int32 scatter, 512 of 1,024": scatter(world, 512, "atomic", dtype=torch.int32),
        "atomic int32 scatter, 2,048 of 32": scatter(world, 2048, "atomic", block=32, dtype=torch.int32),
        "all_reduce 4 KiB, low_latency": lambda: tw.all_reduce(small, world, algorithm="low_latency"),
        "all_reduce 256 KiB, two_shot": lambda: tw.all_reduce(large, world, algorithm="two_shot"),
        "all_reduce 256 KiB, pipelined": lambda: tw.all_reduce(large, world, algorithm="pipelined"),
        "matmul_all_reduce 256^3, two_shot": lambda: tw.matmul_all_reduce(a, b, world, algorithm="two_shot"),
        "matmul_all_reduce 256^3, atomic": lambda: tw.matmul_all_reduce(a, b, world, algorithm="atomic"),
        "all_gather_matmul 256^3, overlapped": lambda: tw.all_gather_matmul(
            a, b, world, algorithm="overlapped"
        ),
    }


def prepare(world):
    _calls.update(workloads(world))
    return list(_calls)


def time_calls(world, name, count):
    """Seconds for one call, of `count` back to back."""
    world.barrier()
    start = time.perf_counter()
    for _ in range(count):
        _calls[name]()
    world.barrier()
    return (time.perf_counter() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--ranks", type=int, default=4)
    parser.add_argument("--calls", type=int, default=3, help="back to back in one timing")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", default="", help="the workloads whose names contain this")
    options = parser.parse_args()
    plain, checked = (Ranks(options.ranks, make_settings("cpu", check=check)) for check in (False, True))
    with closing(plain), closing(checked):
        names, _ = plain.run(prepare)[0], checked.run(prepare)
        print("| Workload | `cpu` mode | With the checker | Ratio |\n| --- | --- | --- | --- |")
        for name in (name for name in names if options.only in name):
            laps = [
                [max(ranks.run(time_calls, name, count)) for ranks in (plain, checked)]
                for count in [1] + [options.calls] * options.repeat
            ]
            without, under = map(statistics.median, zip(*laps[1:], strict=True))
            print(f"| {name} | {without * 1e3:.0f} | {under * 1e3:.0f} | {under / without:.2f} |", flush=True)


if __name__ == "__main__":
    main()
