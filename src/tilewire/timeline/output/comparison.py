"""A run beside its baseline, as a sentence and tables."""

from tilewire.timeline.analysis.comparison import SIDES
from tilewire.timeline.model import Json, title
from tilewire.timeline.output.wording import Table, short
from tilewire.timeline.times import format_time

_FIGURES = {"span_ns": "span", "exposed_comm_ns": "exposed communication", "idle_ns": "idle time"}
_COLUMNS = [
    word for figure in ("span", "exposed", "idle") for word in (f"{figure} before", "after", "change")
]


def verdict(comparison: Json) -> str:
    """By the mean step where there are steps, since two profiles rarely cover as many."""
    before, after = ((comparison["mean_step"] or comparison)[side] for side in SIDES)
    changes = ", ".join(
        f"{words} went from {format_time(before[key])} to {format_time(after[key])} "
        f"({_change(before[key], after[key])})"
        for key, words in _FIGURES.items()
    )
    scope = "in the mean step" if comparison["mean_step"] else "over the run"
    return f"Against the baseline, {scope}: {changes}."


def tables(comparison: Json, top: int | None) -> list[Table]:
    counts = [comparison[side]["steps"] for side in SIDES]
    whole = "whole run" if counts[0] == counts[1] else f"whole run ({counts[0]} steps, then {counts[1]})"
    summary = [_row(comparison, whole)]
    if comparison["mean_step"]:
        summary.append(_row(comparison["mean_step"], "mean step"))
    steps = [_row(pair, _step_label(pair)) for pair in comparison["steps"][:top]]
    by_change = sorted(
        comparison["devices"], key=lambda d: -abs(d["after"]["span_ns"] - d["before"]["span_ns"])
    )
    devices = [_row(pair, title(pair)) for pair in by_change[:top]]
    is_job = any(comparison[side]["devices"] > 1 for side in SIDES)
    caption = "Before and after" + ", mean of the devices" * is_job
    found = [Table(caption, [*_COLUMNS, ""], summary + steps, 1, len(comparison["steps"]) - len(steps))]
    if is_job:
        found.append(
            Table("Devices that changed most", [*_COLUMNS, ""], devices, 1, len(by_change) - len(devices))
        )
    return [*found, _kernels(comparison)]


def _kernels(comparison: Json) -> Table:
    rows = [
        [
            ("+" if row["change_ns"] > 0 else "") + format_time(row["change_ns"]),
            *(format_time(row[side]["total_ns"]) for side in SIDES),
            *(f"{row[side]['count']:,.2f}".removesuffix(".00") for side in SIDES),
            short(row["name"]),
        ]
        for row in comparison["kernels"]
    ]
    caption = f"Kernels that changed most, for each device{' and step' if comparison['mean_step'] else ''}"
    columns = ["change", "before", "after", "runs before", "after", "name"]
    return Table(caption, columns, rows, 1, names=[[row["name"]] for row in comparison["kernels"]])


def _row(pair: Json, label: str) -> list[str]:
    cells = []
    for key in _FIGURES:
        before, after = (pair[side] and pair[side][key] for side in SIDES)
        cells += ["-" if time is None else format_time(time) for time in (before, after)]
        cells.append("-" if before is None or after is None else _change(before, after))
    return [*cells, label]


def _step_label(pair: Json) -> str:
    return "step " + ", then ".join(dict.fromkeys(str(pair[side]["step"]) for side in SIDES if pair[side]))


def _change(before: int, after: int) -> str:
    if before == after:
        return "same"
    return f"{100 * (after - before) / before:+.1f}%" if before else "new"
