"""The names of tile traces: one file for each run of a sweep, and for each algorithm of a comparison."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.options import Options


def is_traced(options: Options) -> bool:
    return bool(options.trace_tiles or options.trace_file)


def trace_path(options: Options, label: object = "") -> str:
    path = Path(options.trace_file or "tile_trace.json")
    return str(path.with_stem(f"{path.stem}_{label}") if label else path)


def with_own_traces(configurations: Sequence[Options]) -> Sequence[Options]:
    if len(configurations) == 1:
        return configurations
    return [
        dataclasses.replace(options, trace_file=trace_path(options, number))
        if is_traced(options)
        else options
        for number, options in enumerate(configurations, 1)
    ]


def trace_paths(configurations: Sequence[Options]) -> list[str]:
    """Every trace that these may write."""
    traced = filter(is_traced, with_own_traces(configurations))
    return [trace_path(options, label) for options in traced for label in _labels(options)]


def _labels(options: Options) -> list[str]:
    asked = set((options.algorithm or "auto").split(","))
    if len(asked) == 1 and "all" not in asked:
        return [""]
    from tilewire.ops.op import OPS  # it loads torch, which bad input should not wait for

    kind = WORKLOADS[options.workload].load()
    every = getattr(kind, "algorithms", None) or OPS[kind.operation].algorithms  # type: ignore[attr-defined]
    names = [name for name in ("auto", *every) if name in asked or ("all" in asked and name in every)]
    return names if len(names) > 1 else [""]
