"""The targets, and the table that sets the results of targets.py beside them, as Markdown."""

import itertools
import operator
import statistics

SHAPES = {
    "small": (3840, 3840, 4352),
    "large 1": (8192, 4608, 36864),
    "large 2": (4096, 8192, 28672),
    "large 3": (8192, 3584, 14336),
    "decode": (64, 8192, 28672),
}
FUSED = ("gemm-all-reduce", "gemm-reduce-scatter", "gemm-all-scatter", "all-gather-gemm")
RANKS = (2, 4, 8)
AT_LEAST, AT_MOST = ("at least", operator.ge), ("at most", operator.le)


def shape_name(result):
    shape = (result["m"], result["n"], result["k"])
    return next((name for name in SHAPES if SHAPES[name] == shape), "x".join(map(str, shape)))


def speedup_key(results):
    """Results of schema 1 have only the speedup over the vendor's GEMM."""
    return "speedup" if all(r["speedup"] for r in results) else "vendor_speedup"


def row(what, values, bound, target, expected=0, void=""):
    """A row for one or several figures. Several are shown one by one, or as a range if they are many."""
    words, holds = bound
    if not values:
        return
    targets = target if isinstance(target, list) else [target] * len(values)
    limits = ", ".join(map(str, dict.fromkeys(targets)))
    if None in values:  # results of schema 1 have no baseline with our GEMM
        print(f"| {what} | not measured | {words} {limits} | |")
        return
    met = sum(map(holds, values, targets))
    shown = (
        ", ".join(f"{value:.2f}" for value in values)
        if len(values) <= 5
        else f"{min(values):.2f} to {max(values):.2f}"
    )
    verdict = "yes" if met == len(values) else "**no**" if not met else f"**{met} of {len(values)}**"
    if len(values) < expected:
        verdict = f"**{met} of {len(values)}**; {expected - len(values)} not measured"
    print(f"| {what} | {shown} | {words} {limits} | {void or verdict} |")


def print_table(results):
    def select(tag, **wanted):
        return [
            r for r in results if r["tag"] == tag and all(r[key] == value for key, value in wanted.items())
        ]

    def ratios(chosen, top, bottom):
        return [r[top] / r[bottom] for r in chosen]

    print("| figure | measured | target | met |\n| --- | --- | --- | --- |")
    row(
        "Our GEMM over cuBLAS, one rank: small, large 1 to 3",
        ratios(select("gemm"), "vendor_gemm_ms", "total_ms"),
        AT_LEAST,
        0.97,
    )
    for link in ("device", "host"):
        for workload in FUSED:
            speedups = [r["speedup"] for r in select("fused", link=link, workload=workload)]
            what = f"`{workload}`, {link} link: `speedup`, every shape and rank count"
            row(what, speedups, AT_LEAST, 0.98, expected=len(SHAPES) * len(RANKS))
    for workload in FUSED:
        for ranks in RANKS:
            large = [
                r
                for r in select("fused", link="device", workload=workload, world_size=ranks)
                if "large" in shape_name(r)
            ]
            what = f"`{workload}`, {ranks} ranks: total over GEMM alone, large 1 to 3"
            row(what, ratios(large, "total_ms", "gemm_alone_ms"), AT_MOST, 1.10 if ranks == 8 else 1.05)
    for ranks in RANKS:
        what = f"`all-gather-gemm` with its input on the heap, {ranks} ranks"
        values = ratios(select("on heap", world_size=ranks), "total_ms", "gemm_alone_ms")
        row(what, values, AT_MOST, 1.10 if ranks == 8 else 1.05)
    small = [
        r
        for r in select("fused", link="device", workload=FUSED[0])
        if shape_name(r) == "small" and r["world_size"] > 2
    ]
    row("`gemm-all-reduce`, small, 4 and 8 ranks: `speedup`", [r["speedup"] for r in small], AT_LEAST, 1.15)

    long = select("long")
    for r in long:
        key = speedup_key([r])
        what = f"Host link, 2 ranks, {shape_name(r)} (`{key}` {r[key]:.2f}): total over floor"
        row(what, [r["total_ms"] / r["floor_ms"]], AT_MOST, 1.10)
    row(
        "The same, over cuBLAS in chunks with copy engines",
        ratios(long, "beside_chunks_ms", "chunks_ms"),
        AT_MOST,
        1.0,
    )
    for r in select("balanced"):
        balance = r["gemm_alone_ms"] / r["comm_alone_ms"]
        what = f"Host link, 2 ranks, `{r['workload']}` {shape_name(r)} (GEMM {balance:.2f} of transfer)"
        void = "**not within 10%**" if max(balance, 1 / balance) > 1.1 else ""
        key = "overlap_efficiency" if r["unfused_ms"] else "vendor_overlap_efficiency"
        row(f"{what}: `{key}`", [r[key] or 0], AT_LEAST, 0.85, void=void)

    row(
        "`all_reduce`, 16 KiB, 2, 4 and 8 ranks: us a call",
        [r["total_ms"] * 1e3 for r in select("latency")],
        AT_MOST,
        [4, 5, 7],
    )
    for link, what, target in [
        ("device", "2, 4 and 8 ranks: share of the copy rate", 0.8),
        ("host", "host link, 2 ranks: share of two-way copies", 0.85),
    ]:
        row(
            f"`all_reduce`, 64 MiB, {what}",
            ratios(select("bandwidth", link=link), "copy_ms", "total_ms"),
            AT_LEAST,
            target,
        )
    row(
        "`all_reduce_rms_norm`, 64x8192, 2, 4 and 8 ranks: `speedup`",
        [r["speedup"] for r in select("norm")],
        AT_LEAST,
        1.4,
    )
    for r in select("host-time"):
        for name, microseconds in r["microseconds"].items():
            if not name.startswith("torch"):
                its_own = "torch.mm" if "matmul" in name else "torch.add"
                what = f"Host time of `{name}`, us (`{its_own}`: {r['microseconds'][its_own]:.0f})"
                row(what, [microseconds], AT_MOST, 40)

    baselines = [
        r["unfused_ms"] and r["unfused_ms"] / (r["gemm_alone_ms"] + r["comm_alone_ms"])
        for r in select("fused")
    ]
    row("`unfused_ms` over `gemm_alone_ms + comm_alone_ms`", baselines, AT_MOST, 1.05)
    regrets = []
    for chosen in select("unseen", requested_algorithm="auto"):
        rivals = select("unseen", workload=chosen["workload"], m=chosen["m"])
        regrets.append(chosen["total_ms"] / min(r["total_ms"] for r in rivals))
    row("`auto` over the best algorithm, five other shapes", regrets, AT_MOST, 1.05)

    print("\n| fused GEMMs, every shape and rank count | lowest | median | highest |")
    print("| --- | --- | --- | --- |")
    for link, key in itertools.product(("device", "host"), ("speedup", "comm_hidden", "vendor_speedup")):
        if values := [r[key] for r in select("fused", link=link) if r[key] is not None]:
            spread = " | ".join(f"{of(values):.2f}" for of in (min, statistics.median, max))
            print(f"| {link} link, `{key}` | {spread} |")

    checked = [r for r in results if "success" in r]
    print(f"\n{sum(r['success'] for r in checked)} of {len(checked)} results right", end="")
    print(f", on {checked[0]['device']}" if checked else "", end="")
    print(f", in {results[-1]['seconds_since_start']:.0f} s")
    for r in select("failure"):
        print("failed:", r["error"])
