"""From the results of targets.py: the cost model's error, its projection for NVLink, and a plot.

python benchmarks/projection.py results.json [--plot speedups.png]
"""

import argparse
import statistics
from pathlib import Path
from types import SimpleNamespace

import torch
from target_table import FUSED, RANKS, SHAPES, shape_name, speedup_key

from tilewire.bench.results import load
from tilewire.ops import Config
from tilewire.ops.op import OPS
from tilewire.ops.tuning.cost_model import cheapest, estimate
from tilewire.runtime.device.base import Hardware, Speeds

SHARED_MEMORY = 232448
# Assumed, not measured: an H100 SXM's copy rate, and four fifths of NVLink 4's 450 GB/s each way.
NVLINK = Speeds(memory=3.0e12, link=3.6e11, copies=3.6e11, latency=3e-6)


def problem_of(workload, m, n, k, ranks):
    operation, a, b = {
        "gemm-all-reduce": ("matmul_all_reduce", (m, k // ranks), (k // ranks, n)),
        "gemm-reduce-scatter": ("matmul_reduce_scatter", (m, k // ranks), (k // ranks, n)),
        "gemm-all-scatter": ("matmul_all_gather", (m, k), (k, n // ranks)),
        "all-gather-gemm": ("all_gather_matmul", (m // ranks, k), (k, n // ranks)),
    }[workload]
    op, (a, b) = OPS[operation], (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (a, b))
    return op.infer(
        ranks, a, *(([b], []) if op.takes_lists else (b, None)), *[0] * ("dim" in op.option_names)
    )


def machine(ranks, mode, link, sms, speeds):
    """As much of a launcher as the cost model looks at."""
    hardware = Hardware("Hopper", "sm_90", sms, SHARED_MEMORY, ranks if mode == "split" else 1)
    return SimpleNamespace(
        size=ranks, mode=mode, link=link, hardware=hardware, speeds=speeds, has_atomics=True
    )


def predicted_ms(result, algorithm):
    ranks = result["world_size"]
    launcher = machine(ranks, "split", result["link"], result["total_sms"], Speeds(**result["speeds"]))
    problem = problem_of(result["workload"], result["m"], result["n"], result["k"], ranks)
    return 1e3 * estimate(problem, problem.op.algorithms[algorithm], Config(), launcher)


def print_errors(fused):
    print("| link | results | median error | largest |\n| --- | --- | --- | --- |")
    for link in dict.fromkeys(r["link"] for r in fused):
        errors = [
            abs(predicted_ms(r, r["algorithm"]) / r["total_ms"] - 1) for r in fused if r["link"] == link
        ]
        print(f"| {link} | {len(errors)} | {statistics.median(errors):.0%} | {max(errors):.0%} |")


def print_projection():
    launcher = machine(8, "gpu", "device", 132, NVLINK)
    print(
        "\n| projected `speedup` |", " | ".join(SHAPES), "|\n|", " | ".join(["---"] * (len(SHAPES) + 1)), "|"
    )
    for workload in FUSED:
        cells = []
        for shape in SHAPES.values():
            problem = problem_of(workload, *shape, 8)
            best, *unfused = (
                estimate(problem, problem.op.algorithms[name], Config(), launcher)
                for name in (cheapest(problem, Config(), launcher), "unfused", "sequential")
            )
            cells.append(f"{min(unfused) / best:.2f}")
        print(f"| `{workload}` | {' | '.join(cells)} |")


def plot(fused, path):
    from matplotlib.figure import Figure

    links, key = list(dict.fromkeys(r["link"] for r in fused)), speedup_key(fused)
    figure = Figure(figsize=(12, 2.9 * len(links)), layout="constrained")
    panels = figure.subplots(len(links), len(FUSED), sharey=True, squeeze=False)
    for link, row in zip(links, panels, strict=True):
        for workload, panel in zip(FUSED, row, strict=True):
            for place, ranks in enumerate(RANKS):
                own = [
                    r for r in fused if (r["link"], r["workload"], r["world_size"]) == (link, workload, ranks)
                ]
                at = [list(SHAPES).index(shape_name(r)) + (place - 1) * 0.27 for r in own]
                panel.bar(at, [r[key] for r in own], 0.25, label=f"{ranks} ranks", color=f"C{place}")
            panel.axhline(1, color="black", linewidth=0.8)
            panel.set_xticks(range(len(SHAPES)), SHAPES, fontsize=8)
            panel.set_title(f"{workload}, {link} link", fontsize=10)
        row[0].set_ylabel("speedup over unfused" if key == "speedup" else "speedup over the vendor's unfused")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=len(RANKS))
    figure.suptitle(f"Partitions of one {fused[0]['device']}, bf16, algorithm=auto")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    fused = [result for result in load(args.results) if result["tag"] == "fused"]
    print_errors(fused)
    print_projection()
    if args.plot:
        plot(fused, args.plot)


if __name__ == "__main__":
    main()
