"""Which executions overlap which, and which names."""

import numpy as np

from tilewire.timeline.analysis.figures import Breakdown, percent
from tilewire.timeline.intervals import Cover, Ints, count_before, count_pairs, group_by, list_pairs
from tilewire.timeline.model import MISSING, Device, Json, Spans, cover, title

MAX_LISTED_PAIRS = 1_000_000
MAX_NAMES = 500  # pairs of names grow as the square of this


def overlapping_pairs(device: Device) -> list[Json]:
    """Every pair of kernels that share more than 0 ns, in order of start."""
    kernels = device.kernels
    # Equal starts are ordered by content, so that the order of the file's records does not show.
    name_order = np.argsort(np.argsort(np.array(device.names, object)))
    kernels = kernels[np.lexsort((name_order[kernels["name"]], kernels["end"], kernels["start"]))]
    listed = []
    for firsts, seconds in list_pairs(kernels["start"], kernels["end"]):
        for a, b in zip(_sides(device, kernels[firsts]), _sides(device, kernels[seconds]), strict=True):
            shared = min(a["end_ns"], b["end_ns"]) - b["start_ns"]
            listed.append(
                {
                    "a": a,
                    "b": b,
                    "overlap_ns": shared,
                    "pct_of_a": percent(shared, a["end_ns"] - a["start_ns"]),
                    "pct_of_b": percent(shared, b["end_ns"] - b["start_ns"]),
                }
            )
    return listed


def _sides(device: Device, kernels: Spans) -> list[Json]:
    fields = kernels[["name", "thread", "stream", "iteration", "start", "end"]].tolist()
    return [
        {
            "name": device.names[name],
            "thread": device.labels[thread],
            "stream": device.labels[stream],
            "iteration": None if iteration == MISSING else iteration,
            "start_ns": start,
            "end_ns": end,
        }
        for name, thread, stream, iteration, start, end in fields
    ]


def name_pairs(device: Device, time: Breakdown, warnings: list[str]) -> list[Json]:
    """For each two names that overlap: how many pairs do, and for how long both names are running."""
    kernels = device.kernels
    overlapping = np.flatnonzero(time.concurrent.within(kernels["start"], kernels["end"]) > 0)
    by_name = group_by(kernels["name"][overlapping])
    groups = {device.names[name]: kernels[overlapping[rows]] for name, rows in by_name.items()}
    if len(groups) > MAX_NAMES:
        warnings.append(
            f"{device.file}: {len(groups)} kernel names overlap on {title(device.place)}; "
            f"name_pairs covers the {MAX_NAMES} that run longest"
        )
    names = sorted(sorted(groups, key=lambda name: -groups[name]["duration"].sum(dtype=float))[:MAX_NAMES])
    executions = [groups[name] for name in names]
    starts, ends = [spans["start"] for spans in executions], [np.sort(spans["end"]) for spans in executions]

    shared = _time_together([cover(spans) for spans in executions])
    np.fill_diagonal(shared, [cover(spans, at_least=2).length for spans in executions])
    table: list[Json] = []
    for a, b in np.argwhere(shared).tolist():
        if a == b:
            count = count_pairs(starts[a], executions[a]["end"])
        else:
            apart = count_before(ends[a], starts[b]) + count_before(ends[b], starts[a])
            count = len(starts[a]) * len(starts[b]) - apart
        table.append({"a": names[a], "b": names[b], "pairs": count, "overlap_ns": int(shared[a, b])})
    return sorted(table, key=lambda row: -row["overlap_ns"])


def _time_together(covers: list[Cover]) -> Ints:
    """The length of each two covers' intersection, above the diagonal of a matrix.

    A cover's intervals are disjoint, so an interval begins inside at most one of each: the pairs listed here
    number at most intervals times names, however many executions overlap.
    """
    shared = np.zeros((len(covers), len(covers)), np.int64)
    if not covers:
        return shared
    starts, ends = np.concatenate([c.starts for c in covers]), np.concatenate([c.ends for c in covers])
    owner = np.repeat(np.arange(len(covers)), [len(c.starts) for c in covers])
    for a, b in list_pairs(starts, ends):
        cell = np.minimum(owner[a], owner[b]), np.maximum(owner[a], owner[b])
        np.add.at(shared, cell, np.minimum(ends[a], ends[b]) - starts[b])
    return shared
