"""Sets two runs side by side. A run's figures are means over its devices, so runs may differ in size."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from fractions import Fraction

from tilewire.timeline.analysis.figures import Breakdown
from tilewire.timeline.intervals import group_by
from tilewire.timeline.model import MISSING, Device, Json

SIDES = ("before", "after")


def compare(before: list[Device], after: list[Device], top: int | None) -> Json:
    runs = before, after
    steps = [_steps(run) for run in runs]
    is_per_step = all(steps)
    return {
        **_sides(
            {"devices": len(run), "steps": len(own), **_mean(map(_times, run))}
            for run, own in zip(runs, steps, strict=True)
        ),
        "mean_step": _sides(_mean(own.values()) for own in steps) if is_per_step else None,
        "steps": _paired_steps(*steps) if is_per_step else [],
        "devices": _paired_devices(before, after),
        "kernels": _changed_kernels(before, after, is_per_step=is_per_step)[:top],
    }


def _sides(values: Iterable[Json | None]) -> Json:
    return dict(zip(SIDES, values, strict=True))


def _times(device: Device) -> Json:
    time = Breakdown.of(device)
    return {f"{key}_ns": getattr(time, key).length for key in ("span", "exposed_comm", "idle", "compute")}


def _mean(figures: Iterable[Json]) -> Json:
    rows = list(figures)
    return {key: round(Fraction(sum(row[key] for row in rows), len(rows))) for key in rows[0]}


def _steps(run: list[Device]) -> dict[int, Json]:
    """Each step's figures, as `--step` gives them."""
    found = defaultdict(list)
    for device in run:
        kernels = device.kernels
        for step, rows in group_by(kernels["iteration"]).items():
            if step != MISSING:
                found[step].append(_times(dataclasses.replace(device, spans=kernels[rows])))
    return {step: _mean(found[step]) for step in sorted(found)}


def _paired_steps(before: dict[int, Json], after: dict[int, Json]) -> list[Json]:
    """By number where the runs have one in common, and otherwise in order."""
    pairs: Iterable[tuple[int | None, int | None]] = itertools.zip_longest(before, after)
    if before.keys() & after.keys():
        pairs = ((step, step) for step in sorted(before | after))
    return [
        _sides(
            {"step": n, **run[n]} if n in run else None for n, run in zip(pair, (before, after), strict=True)
        )
        for pair in pairs
    ]


def _paired_devices(before: list[Device], after: list[Device]) -> list[Json]:
    """Those that are in each run exactly once. Which GPU a rank gets can change from run to run."""

    def by_place(run: list[Device]) -> dict[object, Device]:
        ranks = Counter(device.rank for device in run)
        places = [(d.rank, d.id if d.rank is None or ranks[d.rank] > 1 else None) for d in run]
        counts = Counter(places)
        return {place: device for place, device in zip(places, run, strict=True) if counts[place] == 1}

    earlier = by_place(before)
    return [
        device.place | _sides(map(_times, (earlier[place], device)))
        for place, device in by_place(after).items()
        if place in earlier
    ]


def _changed_kernels(before: list[Device], after: list[Device], *, is_per_step: bool) -> list[Json]:
    """The names whose time changed, the largest change first."""
    runs = [_kernel_means(run, is_per_step=is_per_step) for run in (before, after)]
    table = []
    for name in runs[0] | runs[1]:
        old, new = (run.get(name, {"count": 0, "total_ns": 0}) for run in runs)
        if change := new["total_ns"] - old["total_ns"]:
            table.append({"name": name, "before": old, "after": new, "change_ns": change})
    return sorted(table, key=lambda row: (-abs(row["change_ns"]), row["name"]))


def _kernel_means(run: list[Device], *, is_per_step: bool) -> dict[str, Json]:
    counts, totals, shares = Counter[str](), Counter[str](), 0
    for device in run:
        kernels = device.kernels
        if is_per_step:
            kernels = kernels[kernels["iteration"] != MISSING]
        shares += len(group_by(kernels["iteration"])) if is_per_step else 1
        for name, rows in group_by(kernels["name"]).items():
            counts[device.names[name]] += len(rows)
            totals[device.names[name]] += sum(kernels["duration"][rows].tolist())
    return {
        name: {"count": round(count / shares, 4), "total_ns": round(Fraction(totals[name], shares))}
        for name, count in counts.items()
    }
