"""What the race checker costs: `python benchmarks/checker_cost.py`.

Times each workload in `cpu` mode with and without the checker, in turn, and prints the medians.
"""

import argparse
import statistics
import time

import torch
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def pass_right(src, inbox, flags, peers, N: tl.constexpr):
    right, i = (tw.rank(peers) + 1) % tw.size(peers), tl.program_id(0) * N + tl.arange(0, N)
    tw.barrier(peers)
    tw.put(inbox + i, src + i, right, peers)
    tw.signal(flags + tl.program_id(0), tw.epoch(peers), right, peers)
    tw.wait(flags + tl.program_id(0), tw.epoch(peers), peers)


@triton.jit
def scatter_right(inbox, places, peers, N: tl.constexpr):
    right = (tw.rank(peers) + 1) % tw.size(peers)
    tl.store(tw.remote(inbox, right, peers) + tl.load(places + tl.program_id(0) * N + tl.arange(0, N)), 1)


def workloads(world):
    inbox, flags = world.zeros(32 * 1024), world.zeros(32, dtype=torch.int32)
    small, large = torch.ones(1024), torch.ones(64 * 1024)
    a, b = torch.ones(256, 256, dtype=torch.bfloat16), torch.ones(256, 256, dtype=torch.bfloat16)
    places = torch.randperm(len(inbox), generator=torch.Generator().manual_seed(0))
    return {
        "put and signal, 32 programs": lambda: world.launch(
            pass_right, (32,), large, inbox, flags, world.peers, N=1024
        ),
        "random scatter, 32 programs": lambda: (
            scatter_right[(32,)](inbox, places, world.peers, N=1024),
            world.barrier(),
        ),
        "all_reduce 4 KiB, low_latency": lambda: tw.all_reduce(small, world, algorithm="low_latency"),
        "all_reduce 256 KiB, two_shot": lambda: tw.all_reduce(large, world, algorithm="two_shot"),
        "all_reduce 256 KiB, pipelined": lambda: tw.all_reduce(large, world, algorithm="pipelined"),
        "matmul_all_reduce 256^3, two_shot": lambda: tw.matmul_all_reduce(a, b, world, algorithm="two_shot"),
        "matmul_all_reduce 256^3, atomic": lambda: tw.matmul_all_reduce(a, b, world, algorithm="atomic"),
        "all_gather_matmul 256^3, overlapped": lambda: tw.all_gather_matmul(
            a, b, world, algorithm="overlapped"
        ),
    }


def time_workloads(world, calls):
    """For one call of each workload: the seconds that pass, and this rank's seconds on a core."""
    seconds = {}
    for name, call in workloads(world).items():
        call()
        world.barrier()
        wall, core = time.perf_counter(), time.process_time()
        for _ in range(calls):
            call()
        world.barrier()
        seconds[name] = (time.perf_counter() - wall) / calls, (time.process_time() - core) / calls
    return seconds


def medians(runs, name):
    wall = statistics.median(max(rank[name][0] for rank in run) for run in runs)
    return wall, statistics.median(sum(rank[name][1] for rank in run) for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--ranks", type=int, default=4)
    parser.add_argument("--calls", type=int, default=3, help="back to back in one timing")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    runs = {False: [], True: []}
    for check in [False, True] * options.repeat:
        runs[check].append(
            tw.spawn(time_workloads, options.ranks, args=(options.calls,), mode="cpu", check=check)
        )
    print(f"{'workload':38}{'plain ms':>10}{'checked ms':>12}{'ratio':>7}{'ratio of core time':>20}")
    for name in runs[False][0][0]:
        (plain, plain_core), (checked, checked_core) = medians(runs[False], name), medians(runs[True], name)
        times = f"{plain * 1e3:10.0f}{checked * 1e3:12.0f}"
        print(f"{name:38}{times}{checked / plain:7.2f}{checked_core / plain_core:20.2f}")


if __name__ == "__main__":
    main()
