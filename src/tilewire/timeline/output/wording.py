"""Figures as sentences and table cells, shared by the terminal and the page."""

import re
from collections import defaultdict
from dataclasses import dataclass

from tilewire.timeline.kernel_names import ANONYMOUS_NAMESPACE
from tilewire.timeline.model import Json, title, titles
from tilewire.timeline.times import format_time

NAME_COLUMNS = ("name", "kernel", "next kernel", "with")


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: int
    """How many of the last columns hold text, not numbers."""
    omitted: int = 0
    names: list[list[str]] | None = None
    """For each row, the whole names of the kernels in its `NAME_COLUMNS`."""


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


def saving(entry: Json) -> str:
    where = " outside graph replays" if entry["graph_ns"] else ""
    if not entry["comm_ns"]:
        return f"There is no communication{where} for overlap to hide."
    time, share = format_time(entry["max_saving_ns"]), _share(entry["max_saving_pct"])
    return f"Perfect overlap could save at most {time}{where}, {share} of the span."


def slowest(rank: Json) -> str:
    if rank["basis"] == "unknown":
        return f"The traces do not tell who waited for whom: {rank['reason']}."
    reason = f"it computes longest, for {format_time(rank['time_ns'])}"
    if rank["basis"] == "kept_others_waiting":
        reason = f"it caused {format_time(rank['caused_ns'])} of the others' waiting in collectives"
    doubt = f" The delay may have begun elsewhere: {rank['reason']}." if rank["reason"] else ""
    return f"Slowest: {title(rank)} in {rank['file']}; {reason}.{doubt}"


def overview_figures(entry: Json) -> dict[str, int | float | None]:
    """By column. The integers are times, and the others are percentages."""
    waits = [row["wait_ns"] for row in entry["collectives"] if row["wait_ns"] is not None]
    return {
        **{column: entry[f"{column}_ns"] for column in ("span", "compute", "comm")},
        "exposed": entry["exposed_comm_ns"],
        "waiting": sum(waits) if waits else entry["wait_ns"] or None,
        "idle": entry["idle_ns"],
        "hidden": entry["overlap_pct"],
        "could save": entry["max_saving_pct"],
    }


def overview(entries: list[Json]) -> Table:
    figures = list(map(overview_figures, entries))
    rows = [
        [*(format_time(value) if isinstance(value, int) else _share(value) for value in own.values()), name]
        for own, name in zip(figures, titles(entries), strict=True)
    ]
    return Table("Devices", [*figures[0], "device"], rows, 1)


def collectives(entries: list[Json], top: int | None) -> Table:
    """Of several devices, each figure is the mean over those that have it."""
    members = defaultdict(list)
    for row in (row for entry in entries for row in entry["collectives"]):
        members[row["operation"], _group(row)].append(row)

    def mean(rows: list[Json], key: str) -> float | None:
        known = [row[key] for row in rows if row[key] is not None]
        return sum(known) / len(known) if known else None

    def cell(value: float | None, key: str) -> str:
        if value is None:
            return "-"
        return format_time(round(value)) if key.endswith("_ns") else f"{value:,.{int(key == 'bus_gbps')}f}"

    columns = {"count": "count", "comm_ns": "time", "exposed_ns": "exposed", "wait_ns": "waiting"}
    columns |= {"bytes": "bytes", "bus_gbps": "bus GB/s"}
    shown = sorted(members, key=lambda kind: -(mean(members[kind], "exposed_ns") or 0))[:top]
    rows = [[*(cell(mean(members[kind], key), key) for key in columns), *kind] for kind in shown]
    caption = "Collectives" + ", mean of the devices" * (len(entries) > 1)
    return Table(caption, [*columns.values(), "operation", "group"], rows, 2, len(members) - len(shown))


def _group(row: Json) -> str:
    size = row["group_size"] and f"{row['group_size']} ranks"
    facts = ", ".join(filter(None, (row["group_description"], size)))
    return "not stated" if row["group"] is None else row["group"] + (f" ({facts})" if facts else "")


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
    omitted, names = len(entry["by_kernel"]) - len(shown), [[row["name"]] for row in shown]
    return Table("Kernels (us)", ["count", *times, "kind", "name"], rows, 2, omitted, names)


def name_pairs(entry: Json, top: int | None) -> Table:
    shown = entry["name_pairs"][:top]
    rows = [
        [format_time(row["overlap_ns"]), f"{row['pairs']:,}", short(row["a"]), short(row["b"])]
        for row in shown
    ]
    omitted = len(entry["name_pairs"]) - len(shown)
    names = [[row["a"], row["b"]] for row in shown]
    return Table("Names that overlap", ["together", "pairs", "kernel", "with"], rows, 2, omitted, names)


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
    names = [[row["kernel"]] for row in entry[key]]
    if not rows or "cause" not in entry[key][0]:
        return Table(caption, ["length", "at", kernel], rows, 1, names=names)
    for cells, row in zip(rows, entry[key], strict=True):
        cells.append("unknown" if row["cause"] == "unknown" else row["evidence"])
    return Table(caption, ["length", "at", kernel, "why"], rows, 2, names=names)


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
