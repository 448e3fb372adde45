"""`analyze` and its result."""

import functools
import html
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tilewire.timeline import options
from tilewire.timeline.analysis import figures, ranks
from tilewire.timeline.analysis.collectives import by_collective
from tilewire.timeline.analysis.comparison import compare
from tilewire.timeline.analysis.figures import Breakdown
from tilewire.timeline.analysis.matching import match
from tilewire.timeline.analysis.pairs import MAX_LISTED_PAIRS, name_pairs, overlapping_pairs
from tilewire.timeline.analysis.stretches import Evidence, largest_stretches
from tilewire.timeline.errors import TraceError
from tilewire.timeline.model import Device, Json, titles
from tilewire.timeline.options import OneOrMany, Regex
from tilewire.timeline.output import export, page
from tilewire.timeline.readers.sources import Progress, Source, load

SCHEMA = 1

_FRAME_STYLE = "width: 100%; height: 640px; border: 0"
_UNSEEN_OVERLAP = {
    "fused_ns": (
        "fused kernels count as compute, and a profiler cannot see the overlap inside them; "
        "for tilewire's, record it with `tilewire bench --trace_tiles` or `world.trace`"
    ),
    "graph_ns": (
        "CUDA graph replays were recorded whole, so they count as compute and the overlap inside them is "
        "unknown; record their kernels with `nsys profile --cuda-graph-trace=node`"
    ),
}


class Report(dict[str, Any]):
    """What `analyze` returns: the dictionary that `tilewire overlap --json` prints, able to write files.

    Its keys are `schema`, `warnings`, `devices` and `slowest_rank`, and with a baseline, `comparison`.
    """

    _devices: list[Device]
    _with_causes: Callable[[], list[Json]]
    _inputs: set[str]

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each kernel name of each device; if the report has pairs, for each pair instead."""
        self._write(path, export.csv_text(self["devices"]))

    def write_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for ui.perfetto.dev, with tracks for overlap and exposed communication."""
        self._write(path, export.perfetto_text(self._devices))

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page with the figures and a zoomable timeline."""
        self._write(path, self._page())

    def _repr_html_(self) -> str:
        """A notebook shows the page. The frame keeps its styles and scripts from the notebook's."""
        source = html.escape(self._page().encode(errors="backslashreplace").decode())
        return f'<iframe sandbox="allow-scripts" style="{_FRAME_STYLE}" srcdoc="{source}"></iframe>'

    def _page(self) -> str:
        return page.html_text(self | {"devices": self._with_causes()}, self._devices)

    def _write(self, path: str | os.PathLike[str], text: str) -> None:
        target = Path(path)
        # A member of an archive is named as if the archive were its folder.
        inputs = (
            file for name in map(Path, self._inputs) for file in (name, *name.parents) if file.is_file()
        )
        if target.is_file() and any(map(target.samefile, inputs)):
            raise ValueError(f"{target} is one of the traces that were read; write to another file")
        target.write_bytes(text.encode(errors="backslashreplace"))


def analyze(
    source: Source | Iterable[Source],
    *,
    baseline: Source | Iterable[Source] | None = None,
    pairs: bool = False,
    why: bool = False,
    top: int = 10,
    name: OneOrMany[Regex] = None,
    device: OneOrMany[int | str] = None,
    stream: OneOrMany[int | str] = None,
    step: OneOrMany[int] = None,
    start: int | str | None = None,
    end: int | str | None = None,
    comm: OneOrMany[Regex] = None,
    fused: OneOrMany[Regex] = None,
    pattern: Regex | None = None,
    unit: str | None = None,
    decimal: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Measure how the kernels in profiler files overlap. Times are integer nanoseconds.

    Args:
        source: A file, a folder or archive of ranks, "-" for standard input, a binary file, or a list.
        baseline: An earlier run to compare with, in the same forms. Options and filters apply to both.
        pairs: List every overlapping pair of kernels.
        why: Give each listed stretch of exposed communication or idleness a cause.
        top: How many of the largest stretches to list; 0 lists all.
        name: Keep kernels whose name has a match. This and the next three take one value or several.
        device: Keep these devices.
        stream: Keep these streams.
        step: Keep what these profiler steps launched, or these iterations of a log.
        start: Keep time from here on, counted from each file's first kernel: nanoseconds, or such as "2ms".
        end: Keep time before this. A kernel that crosses `start` or `end` is cut there.
        comm: Count kernels whose name has a match as communication.
        fused: Count kernels whose name has a match as fused.
        pattern: Read logs with this expression. It needs the groups `name`, `start`, and `end` or `duration`.
        unit: The unit of times in a CSV or log that states none.
        decimal: The decimal mark, "." or ",", of a CSV or log whose numbers can be read in two ways.
        progress: Called with (files read, files in all).

    Raises:
        TraceError: A file is of no known format, is past a limit, or has no kernel that passes the filters.
    """
    if not isinstance(top, int) or top < 0:
        raise ValueError(f"top {top!r} is not a count")
    reading = options.read_options(pattern, unit, decimal, comm, fused)
    selection = options.selection(name, device, stream, step, start, end)

    devices, warnings = load(source, reading, progress)
    matching = match(devices)
    ranks.mark_waits(devices, matching)
    warnings += [f"cannot tell who waited for whom: {doubt}" for doubt in matching.doubts]
    peers = titles([device.place for device in devices])
    selected = selection.choose(devices)
    chosen = [part for _, part in selected]
    entries = [
        _entry(part, top or None, Evidence.of(whole, peers) if why else None, warnings)
        for whole, part in selected
    ]
    if pairs:
        _add_pairs(chosen, entries)

    slowest = ranks.slowest_rank(devices, chosen, matching)
    report = Report(schema=SCHEMA, warnings=warnings, devices=entries, slowest_rank=slowest)
    if baseline is not None:
        earlier, notes = load(baseline, reading, progress)
        warnings += notes
        before = [part for _, part in selection.choose(earlier, "kernel of the baseline")]
        report["comparison"] = compare(before, chosen, top or None)
        devices += earlier
    report._devices, report._inputs = chosen, {os.path.realpath(device.file) for device in devices}
    report._with_causes = functools.partial(_with_causes, entries, selected, top or None, peers)
    return report


def _entry(device: Device, top: int | None, evidence: Evidence | None, warnings: list[str]) -> Json:
    time = Breakdown.of(device)
    entry = figures.totals(device, time)
    entry["by_kernel"] = figures.by_kernel(device, time)
    entry["collectives"] = by_collective(device, time)
    entry["name_pairs"] = name_pairs(device, time, warnings)
    entry |= largest_stretches(device, time, top, evidence)
    for key, advice in _UNSEEN_OVERLAP.items():
        if entry[key] and (warning := f"{device.file}: {advice}") not in warnings:
            warnings.append(warning)
    return entry


def _with_causes(
    entries: list[Json], selected: list[tuple[Device, Device]], top: int | None, peers: list[str]
) -> list[Json]:
    """The page shows causes whether or not they were asked for."""
    return [
        entry | largest_stretches(part, Breakdown.of(part), top, Evidence.of(whole, peers))
        for entry, (whole, part) in zip(entries, selected, strict=True)
    ]


def _add_pairs(devices: list[Device], entries: list[Json]) -> None:
    if (count := sum(entry["overlapping_pairs"] for entry in entries)) > MAX_LISTED_PAIRS:
        raise TraceError(
            f"{count:,} pairs overlap, and at most {MAX_LISTED_PAIRS:,} can be listed: "
            "filter by name, device, stream, step or time"
        )
    for device, entry in zip(devices, entries, strict=True):
        entry["pairs"] = overlapping_pairs(device)
