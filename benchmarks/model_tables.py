"""The tables of model_shapes.py, as Markdown."""

from statistics import geometric_mean, median

WEIGHTS = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584), (1536, 4096), (4096, 3584)]
# The tile model's constants were not fitted on these.
OTHER_WEIGHTS = [(2560, 5120), (5120, 1728), (4608, 3584), (12288, 6144)]
TOKENS = [1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
HOST_TARGETS = [
    ("all_reduce", "torch.mm", 1.0),
    ("fused", "torch.mm", 1.5),
    ("unfused", "torch.mm", 2.0),
    ("pipelined", "torch.mm", 6),
    ("new token count", "torch.mm", 15),
    ("RowParallelLinear", "Linear", 1.5),
    ("RowParallelLinear with grad", "Linear with grad", 3),
]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines)
    print("", *(f"| {' | '.join(line)} |" for line in cells), sep="\n")


def at_least(what, value, target):
    return what, value, f"at least {target}", "yes" if value >= target else "no"


def at_most(what, value, target):
    return what, value, f"at most {target}", "yes" if value <= target else "no"


def gemm_rows(tagged):
    ratios = {(r["n"], r["k"], r["m"]): r["vendor_ms"] / r["our_ms"] for r in tagged("forward")}
    if not ratios:
        return
    weights = [*WEIGHTS, *OTHER_WEIGHTS]
    table(
        ["(N, K), by tokens", *TOKENS],
        [[weight, *(ratios[*weight, m] for m in TOKENS)] for weight in weights],
    )
    for name, chosen in [("the 60 shapes", WEIGHTS), ("other weights", OTHER_WEIGHTS)]:
        own = [ratios[*weight, m] for weight in chosen for m in TOKENS]
        yield at_least(f"GEMM over cuBLAS, {name}: geometric mean", geometric_mean(own), 0.97)
        yield at_least(f"GEMM over cuBLAS, {name}: worst", min(own), 0.85)
    backward = [r["vendor_ms"] / r["our_ms"] for r in tagged("backward")]
    yield at_least(
        f"backward GEMMs: geometric mean (worst {min(backward):.2f})", geometric_mean(backward), 0.93
    )
    if plain := [r["vendor_ms"] / r["our_ms"] for r in tagged("without TMA")]:
        yield at_least("large GEMMs without TMA: worst", min(plain), 0.7)


def host_rows(tagged):
    for us in (result["us"] for result in tagged("host")):
        for ours, theirs, target in HOST_TARGETS:
            yield at_most(
                f"host time, {ours} over {theirs} ({us[theirs]:.1f} us)", us[ours] / us[theirs], target
            )
    for seconds in (result["seconds"] for result in tagged("generate")):
        yield at_most("generate, sharded over one rank", seconds["sharded"] / seconds["plain"], 1.03)


def overlap_rows(tagged):
    cases = {}
    for result in tagged("scale model"):
        cases.setdefault((result["case"], result["world_size"]), []).append(result)
    if not cases:
        return
    table(
        [
            "scale model",
            "ranks",
            "GEMM ms",
            "transfer ms",
            "auto",
            "its efficiency",
            "by kernels",
            "pipelined",
        ],
        [
            [*case, *(own[0][key] for key in ("gemm_alone_ms", "comm_alone_ms", "algorithm"))]
            + [result["overlap_efficiency"] for result in own]
            for case, own in cases.items()
        ],
    )
    auto, by_kernels = ([own[index]["overlap_efficiency"] for own in cases.values()] for index in (0, 1))
    yield at_least("scale model, efficiency of auto: median", median(auto), 0.85)
    yield at_least("scale model, efficiency of auto: worst", min(auto), 0.6)
    yield at_least("scale model, efficiency with no copy engine: median", median(by_kernels), 0.7)


def decoding_rows(tagged):
    for r in tagged("decoding"):
        what = f"decoding {r['m']} tokens on {r['world_size']} ranks by {r['algorithm']}: comm_hidden"
        yield at_least(what, r["comm_hidden"], 0.3)


def auto_rows(tagged):
    chosen = [r for r in tagged("scale model", "decoding", "fused") if r["requested_algorithm"] == "auto"]
    if chosen:
        yield at_least(
            f"auto's speedup: geometric mean of {len(chosen)}",
            geometric_mean(r["speedup"] for r in chosen),
            1,
        )
    for link, target in [("device", 0.95), ("host", 0.9)]:
        if speedups := [r["speedup"] for r in chosen if r["link"] == link]:
            yield at_least(f"auto's speedup: worst on the {link} link", min(speedups), target)


def print_tables(results):
    def tagged(*tags):
        return [result for result in results if result["tag"] in tags]

    parts = (gemm_rows, host_rows, overlap_rows, decoding_rows, auto_rows)
    table(["figure", "measured", "target", "met"], [row for part in parts for row in part(tagged)])
