"""Any CSV with a name, a start, and an end or a duration: nsys, nvprof and rocprof write such files."""

import itertools
import re
import unicodedata
from collections.abc import Hashable
from dataclasses import dataclass, field

from tilewire.text import Table
from tilewire.timeline.errors import NoKernels
from tilewire.timeline.model import as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.text_times import ROLES, TextTimes, Times
from tilewire.timeline.times import Resolution, parse_unit, whole_ns

# Headings without case, punctuation or unit. Where a table has several for one role, the first here wins.
_HEADINGS = {
    "name": ("kernelname", "name", "kernel", "demangledname", "opname", "op", "operation", "event", "label"),
    "start": ("kernelstart", "start", "begin", "starttime", "begintime", "starttimestamp", "timestamp", "ts"),
    "end": ("kernelend", "end", "stop", "finish", "endtime", "stoptime", "finishtime", "endtimestamp"),
    "duration": ("kerneldur", "kernelduration", "duration", "dur", "elapsed", "elapsedtime"),
    "device": ("device", "deviceid", "gpu", "gpuid", "agentid", "agent"),
    "stream": ("queueid", "queue", "stream", "streamid", "strm"),
    "thread": ("thread", "threadid", "tid"),
    "iteration": ("iteration", "iter", "step"),
    "rank": ("rank",),
    "process": ("pid", "processid"),
}
_REQUIRED = (("name",), ("start",), ("end", "duration"))
# Tables with these look like traces, but list host calls (nsys) or a kernel once per counter (rocprofv3).
_NOT_A_TRACE = {"tpri", "countername"}
_NUMBERED_DEVICE = re.compile(r"(.+) \((\d{1,9})\)")  # "Tesla V100-SXM2-16GB (0)"
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum")


@dataclass
class _Columns:
    index: dict[str, int] = field(default_factory=dict)
    unit: dict[str, int] = field(default_factory=dict)


def is_trace_header(cells: list[str]) -> bool:
    return len(cells) >= len(_REQUIRED) and not missing_columns(cells)


def missing_columns(header: list[str]) -> list[str]:
    roles = _find_columns(header).index.keys()
    return [" or ".join(choices) for choices in _REQUIRED if roles.isdisjoint(choices)]


def _find_columns(header: list[str]) -> _Columns:
    headings = [_parse_heading(cell) for cell in header]
    words = [word for word, _ in headings]
    columns = _Columns()
    if not _NOT_A_TRACE.isdisjoint(words):
        return columns
    for role, known in _HEADINGS.items():
        if word := next((word for word in known if word in words), None):
            index = columns.index[role] = words.index(word)
            if role not in ROLES:
                continue
            if (unit := headings[index][1]) is not None:
                columns.unit[role] = unit
            elif word in ("starttimestamp", "endtimestamp") and "kernelname" in words:  # rocprofv3
                columns.unit[role] = 0
    return columns


def _parse_heading(cell: str) -> tuple[str, int | None]:
    """`Start (µs)`, `start_us`, `StartUs` and `start in microseconds` are all `("start", 3)`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", cell[:100]))
    words = re.findall(r"[^\W_]+", text.lower())
    unit = parse_unit(words[-1]) if len(words) > 1 else None
    heading = "".join(word for word in (words if unit is None else words[:-1]) if word != "in")
    if unit is None and (joined := re.fullmatch(r"(begin|start|end|duration)([num]s)", heading)):
        return joined[1], parse_unit(joined[2])
    return heading, unit


def read_csv(table: Table, builder: Builder) -> None:
    builder.format = "csv"
    columns = _find_columns(table.header)
    resolution = Resolution()

    def add(times: Times, line: int, cells: dict[str, str]) -> None:
        if "E+" in cells["start"].upper():  # a spreadsheet has rounded it
            resolution.observe(times.get("start"))
        builder.add(
            _device(builder, cells),
            cells["name"],
            whole_ns(times.get("start")),
            whole_ns(times.get("end")),
            duration=whole_ns(times.get("duration")),
            stream=as_label(cells.get("stream")),
            thread=as_label(cells.get("thread")),
            iteration=as_int(cells.get("iteration")),
            line=line,
        )

    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    reader = TextTimes(builder.options, add, points_may_group=table.separator == ";")
    if not (first := next(table.rows, None)):
        raise NoKernels("the table has no rows under its header")
    for position, (line, row) in enumerate(itertools.chain([first], table.rows)):
        if position == 0 and (units := _units_row(row, columns.index)):
            columns.unit |= units
        elif (cells := _fit(row, table, columns.index)) is None:
            swallowed = "".join(row).count("\n")  # by a quote that was left open
            for number in range(line, line + swallowed + 1):
                builder.lose("rows that do not fit the header, left out", number)
        elif _TOTAL.fullmatch(row[0]) or _TOTAL.fullmatch(cells["name"]):
            builder.notes.count("rows of totals, left out", line)
        else:
            reader.add({role: cells[role] for role in ROLES if cells.get(role)}, columns.unit, line, cells)
    reader.finish()
    if warning := resolution.warning():
        builder.notes.add(warning)


def _units_row(row: list[str], index: dict[str, int]) -> dict[str, int]:
    """The units in a row like nvprof's second, or nothing if this row is data."""
    units = {role: parse_unit(row[i].strip("()[]")) for role, i in index.items() if i < len(row)}
    return {role: unit for role, unit in units.items() if role in ROLES and unit is not None}


def _fit(row: list[str], table: Table, index: dict[str, int]) -> dict[str, str] | None:
    """The cells by role; None if the row is too short or too long to tell which is which."""
    surplus, name = len(row) - len(table.header), index["name"]
    if surplus > 0 and re.search(r"[<(\[{]", row[name]) and (row[-1] or not table.header[-1]):
        # An unquoted C++ name, split at its own commas.
        after = name + surplus + 1
        row = [*row[:name], f"{table.separator} ".join(row[name:after]), *row[after:]]
    needed = max(index[role] for role in ("name", *ROLES) if role in index)
    if len(row) <= needed or any(row[len(table.header) :]):
        return None
    return {role: row[i] for role, i in index.items() if i < len(row)}


def _device(builder: Builder, cells: dict[str, str]) -> Hashable:
    key = cell, rank, process = cells.get("device", ""), cells.get("rank"), cells.get("process")
    if key not in builder.identities:
        numbered = _NUMBERED_DEVICE.fullmatch(cell)
        device, model = (int(numbered[2]), numbered[1]) if numbered else (as_label(cell) or 0, None)
        builder.identities[key] = Identity(device, as_int(rank), model, as_label(process))
    return key
