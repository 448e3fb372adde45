"""Profile a PyTorch job and read its overlap: `python examples/profile_overlap.py [TRACE.json]`.

The job is a tensor-parallel MLP whose all-reduce runs beside its second GEMM. On a GPU, torch.profiler
records rank 0's kernels. A CPU has none to record, so there `world.trace` records the interpreted programs.
"""

import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

import tilewire as tw


@contextmanager
def torch_profiler(path):
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(path))


def profile_overlap(world, path):
    size = 128 if world.mode == "cpu" else 2048
    same_everywhere = torch.Generator().manual_seed(0)
    x = torch.randn(size, size, generator=same_everywhere).to(world.device, torch.bfloat16)
    weights = torch.randn(2, world.size, size, size, generator=same_everywhere) / size**0.5
    ups, downs = weights.to(world.device, torch.bfloat16)

    def mlp():
        hidden = (x @ ups[world.rank]).relu()
        return tw.matmul_all_reduce(hidden, downs[world.rank], world, algorithm="two_shot")

    mlp()  # compiles the kernels
    if world.mode == "gpu":
        recording = torch_profiler(path) if world.rank == 0 else nullcontext()
    else:
        recording = world.trace(path)  # in `split` mode too, where a profiler would mix up the ranks
    with recording:
        world.barrier()
        outputs = [mlp() for _ in range(3)]
        world.barrier()

    expected = sum(((x @ up).relu() @ down).float() for up, down in zip(ups, downs, strict=True))
    torch.testing.assert_close(outputs[-1].float(), expected, atol=0.05, rtol=0.02)
    return world.mode


def main(path=None):
    with tempfile.TemporaryDirectory() as folder:
        path = path or Path(folder, "trace.json")
        mode, _ = tw.spawn(profile_overlap, ranks=2, args=(path,))
        report = tw.timeline.analyze(path)  # what `tilewire overlap TRACE.json --json` prints
    for device in report["devices"]:
        assert device["compute_ns"] > 0 and device["comm_ns"] > 0
        print(
            f"device {device['device']}: {device['compute_ns'] / 1e6:.2f} ms of compute, and "
            f"{device['comm_ns'] / 1e6:.2f} ms of communication, {device['overlap_pct']:.0f}% of it hidden"
        )
    if mode == "cpu":
        print("These are the interpreter's times. It runs one program at a time, so it hides nothing.")
    elif torch.cuda.device_count() < 2:
        print("The ranks take turns on one GPU, so these times say nothing about two.")


if __name__ == "__main__":
    main(*sys.argv[1:])
