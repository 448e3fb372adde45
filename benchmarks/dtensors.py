"""The host's time for a sharded layer, with DTensors and with plain shards. The target is at most 1.5 times.

    python benchmarks/dtensors.py

It runs two ranks as processes, on GPUs if there are any.
"""

import copy
import itertools
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import tilewire as tw


def host_times(world, folder):
    """Median microseconds. A first layer gives its input no gradient, and so runs no kernel of ours."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512, False), nn.Linear(512, 256, False)).to(world.device)
    plan = {"0": "colwise", "1": "rowwise"}
    models = {"plain": tw.nn.parallelize(copy.deepcopy(model), world, plan)}
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=world.rank, world_size=world.size
    )
    models["DTensors"] = tw.nn.parallelize(model, world, plan)
    x, laps = torch.randn(8, 256, device=world.device), {}
    communicating = [("column", 0, x.clone().requires_grad_()), ("row", 1, x)]
    # Ranks that share a card take milliseconds for a turn at a collective.
    rounds = [("first column", 0, x)] * 99 + communicating * (0 if world.mode == "cpu" else 9)
    ways = ["no grad", "forward", "forward and backward"]
    for (name, index, given), way, kind in itertools.product(rounds, ways, models):
        layer, times = models[kind][index], laps.setdefault((name, way), {}).setdefault(kind, [])
        world.barrier()
        with torch.set_grad_enabled(way != "no grad"):
            for _ in range(31):
                layer.zero_grad()
                start = time.perf_counter()
                y = layer(given)
                if way == "forward and backward":
                    y.backward(x)
                times.append((time.perf_counter() - start) * 1e6)
    dist.destroy_process_group()
    return {case: [statistics.median(times) for times in kinds.values()] for case, kinds in laps.items()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        results, _ = tw.spawn(host_times, 2, args=(folder,), heap_size=1 << 24)
    for (layer, way), (plain, dtensors) in results.items():
        print(f"{layer}, {way}: plain {plain:.1f} us, DTensors {dtensors:.1f} us, {dtensors / plain:.2f}x")


if __name__ == "__main__":
    main()
