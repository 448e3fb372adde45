"""Figures as sentences and table cells, shared by the terminal and the page."""

import re
from dataclasses import dataclass

from tilewire.timeline.kernel_names import ANONYMOUS_NAMESPACE
from tilewire.timeline.model import Json, title
from tilewire.timeline.times import format_time


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: int
    """How many of the last columns hold text, not numbers."""
    omitted: int = 0


def heading(entry: Json) -> str:
    model = f" ({entry['device_name']})" if entry["device_name"] else ""
    return f"{title(entry)}{model} in {entry['file']}"


def verdict(entry: Json) -> str:
    count = entry["overlapping_pairs"]
    pairs = "No kernels overlap."
    if count:
        subject = "1 pair of kernels overlaps" if count == 1 else f"{count:,} pairs of kernels overlap"
        pairs = f"{subject}, up to {entry['max_concurrency']:,} at a time."
    if entry["graph_ns"]:
        share = _share(100 * entry["graph_ns"] / entry["span_ns"])
        pairs = f"Overlap is unknown inside graph replays, {share} of the span. Outside them: {pairs}"
    if entry["overlap_pct"] is None:
        return pairs
    return (
        f"{pairs} Compute hides {_share(entry['overlap_pct'])} of communication; "
        f"{format_time(entry['exposed_comm_ns'])} is exposed."
    )


def slowest(rank: Json) -> str:
    time = format_time(rank["time_ns"])
    reason = {
        "kept_others_waiting": f"the others waited {time} for it in collectives",
        "most_compute": f"it computes longest, for {time}",
    }[rank["basis"]]
    return f"Slowest: {title(rank)} in {rank['file']}; {reason}."


def overview(entries: list[Json]) -> Table:
    times = ("span", "compute", "comm", "exposed_comm", "idle")
    rows = [
        [
            *(format_time(entry[f"{key}_ns"]) for key in times),
            _share(entry["overlap_pct"]),
            title(entry),
        ]
        for entry in entries
    ]
    return Table("Devices", ["span", "compute", "comm", "exposed", "idle", "hidden", "device"], rows, 1)


def breakdown(entry: Json) -> Table:
    parts = {
        "span_ns": f"span of {entry['kernels']:,} kernels",
        "busy_ns": "busy",
        "idle_ns": "idle",
        "compute_ns": "compute",
        "fused_ns": "  fused with communication",
        "graph_ns": "  in graph replays",
        "comm_ns": "communication",
        "overlap_ns": "  hidden by compute",
        "exposed_comm_ns": "  exposed",
        "copy_ns": "copies",
        "exposed_copy_ns": "  with no kernel running",
        "wait_ns": "waiting",
    }
    span = entry["span_ns"]
    always = ("span_ns", "idle_ns", *(("overlap_ns", "exposed_comm_ns") if entry["comm_ns"] else ()))
    rows = [
        [format_time(entry[key]), _share(100 * entry[key] / span if span else None), label]
        for key, label in parts.items()
        if entry[key] or key in always
    ]
    return Table("Time", ["time", "of span", ""], rows, 1)


def kernels(entry: Json, top: int | None) -> Table:
    """All in microseconds, so that a column compares at a glance."""
    times = ("total", "mean", "min", "max", "p50", "p90", "p99", "overlapped")
    shown = entry["by_kernel"][:top]
    rows = [
        [
            f"{row['count']:,}",
            *(_microseconds(row[f"{key}_ns"]) for key in times),
            row["kind"],
            short(row["name"]),
        ]
        for row in shown
    ]
    return Table(
        "Kernels (us)", ["count", *times, "kind", "name"], rows, 2, len(entry["by_kernel"]) - len(shown)
    )


def name_pairs(entry: Json, top: int | None) -> Table:
    shown = entry["name_pairs"][:top]
    rows = [
        [format_time(row["overlap_ns"]), f"{row['pairs']:,}", short(row["a"]), short(row["b"])]
        for row in shown
    ]
    omitted = len(entry["name_pairs"]) - len(shown)
    return Table("Names that overlap", ["together", "pairs", "kernel", "with"], rows, 2, omitted)


def stretches(entry: Json, key: str) -> Table:
    caption, kernel = {
        "exposed_stretches": ("Largest stretches of exposed communication", "kernel"),
        "idle_stretches": ("Largest stretches of idleness", "next kernel"),
    }[key]
    rows = [
        [
            format_time(row["length_ns"]),
            format_time(row["start_ns"] - entry["origin_ns"]),
            short(row["kernel"]),
        ]
        for row in entry[key]
    ]
    if not rows or "cause" not in entry[key][0]:
        return Table(caption, ["length", "at", kernel], rows, 1)
    for cells, row in zip(rows, entry[key], strict=True):
        cells.append("unknown" if row["cause"] == "unknown" else row["evidence"])
    return Table(caption, ["length", "at", kernel, "why"], rows, 2)


def pair(found: Json, origin: int) -> str:
    first, second = (f"{_execution(found[side])}, {_share(found[f'pct_of_{side}'])} of it" for side in "ab")
    at = format_time(found["b"]["start_ns"] - origin)
    return f"{format_time(found['overlap_ns']):>11} at {at:>10}  {first}  with  {second}"


def short(name: str) -> str:
    """A C++ name without the parts that every one of them starts with."""
    return re.sub(f"^void |at::native::|{ANONYMOUS_NAMESPACE}", "", name) or name


def _execution(side: Json) -> str:
    name = short(side["name"])
    facts = [f"{key} {side[key]}" for key in ("thread", "stream", "iteration") if side[key] is not None]
    return (name if len(name) <= 60 else f"{name[:57]}...") + (f" ({', '.join(facts)})" if facts else "")


def _share(percent: float | None) -> str:
    return "-" if percent is None else f"{percent:.1f}%"


def _microseconds(ns: int) -> str:
    return f"{ns / 1000:,.{3 if 0 < ns < 1000 else 1}f}"
