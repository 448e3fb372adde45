"""Speed in fp8, each figure beside its target. Needs one Hopper GPU.

    python benchmarks/fp8.py [PART ...] [--save results.json] [--load results.json ...]

The parts are gemm, fused and overlap. Contenders are timed in turn in one run, and every result is checked.
"""

import sys

from model_shapes import scale_model_cases
from model_tables import at_least, table
from parts import measured, run_parts

from tilewire.bench.options import Options

KINDS = {
    "by tensor, fast": {"scaling": "tensor", "fast_accum": True},
    "by row, fast": {"scaling": "row", "fast_accum": True},
    "by tensor": {"scaling": "tensor"},
    "by row": {"scaling": "row"},
    "by block": {"scaling": "block"},
}
LARGE = [(8192, 8192, 3584), (4096, 7168, 8192)]
RANKS = 4
# N and K of a layer of Llama-70B.
LAYERS = {
    "gemm-all-reduce": (8192, 28672),
    "gemm-reduce-scatter": (8192, 28672),
    "gemm-all-scatter": (10240, 8192),
    "all-gather-gemm": (10240, 8192),
}


def in_fp8(world, workload, m, n, k, kind, tag):
    options = Options(workload, m=m, n=n, k=k, datatype="fp8", **KINDS[kind], repeat=7, warmup=1)
    return measured(world, options, tag=tag, kind=kind)


def gemm(world):
    return [
        r for kind in KINDS for shape in LARGE for r in in_fp8(world, "gemm-all-reduce", *shape, kind, "gemm")
    ]


def fused(world):
    """The fewest tokens are 1, or 1 for each rank where ranks share them out."""
    return [
        result
        for workload, shape in LAYERS.items()
        for tokens in (1 if "all-reduce" in workload or "all-scatter" in workload else RANKS, 256, 8192)
        for kind in ("by tensor", "by row", "by row, fast", "by block")
        for result in in_fp8(world, workload, tokens, *shape, kind, "fused")
    ]


def overlap(world):
    results = []
    for case, (workload, m, n, k) in scale_model_cases(world.size).items():
        if workload == "all-gather-gemm":
            (ours,) = in_fp8(world, workload, m, n, k, "by row, fast", "overlap")
            (plain,) = measured(world, Options(workload, m=m, n=n, k=k, baselines=False, repeat=7, warmup=1))
            results.append(ours | {"case": case, "bf16_ms": plain["total_ms"]})
    return results


SPLIT = {"mode": "split", "heap_size": 1 << 29, "workspace_size": 1 << 28, "timeout": 30}
PARTS = {
    "gemm": [(gemm, 1, SPLIT)],
    "fused": [(fused, RANKS, SPLIT)],
    "overlap": [(overlap, 2, SPLIT | {"link": "host", "sms_per_rank": 8, "heap_size": 1 << 20})],
}


def rows(results):
    def of(tag, **match):
        return [r for r in results if r["tag"] == tag and match.items() <= r.items()]

    for kind, how in KINDS.items():
        if ratios := [r["vendor_gemm_ms"] / r["our_gemm_ms"] for r in of("gemm", kind=kind)]:
            yield at_least(
                f"GEMM over torch's, {kind}: worst", min(ratios), 0.95 if "fast_accum" in how else 0.85
            )
    for workload in LAYERS:
        if speedups := [r["speedup"] for r in of("fused", workload=workload)]:
            yield at_least(f"{workload}: worst speedup of {len(speedups)}", min(speedups), 0.95)
    for r in of("overlap"):
        yield at_least(f"scale model, {r['case']}: over bf16", r["bf16_ms"] / r["total_ms"], 1.7)


def print_tables(results):
    table(["figure", "measured", "target", "met"], [*rows(results)])


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, print_tables))
