"""Any CSV with a name, a start, and an end or a duration: nsys, nvprof and rocprof write such files."""

import itertools
import re
import unicodedata
from dataclasses import dataclass, field

from tilewire.text import Row, Table
from tilewire.timeline.model import Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.times import MICROSECONDS, Resolution, parse_time, parse_unit, split_unit, whole_ns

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
}
_TIMES = ("start", "end", "duration")
_REQUIRED = (("name",), ("start",), ("end", "duration"))
# Tables with these look like traces, but list host calls (nsys) or a kernel once per counter (rocprofv3).
_NOT_A_TRACE = {"tpri", "countername"}
_SAMPLED_ROWS = 1000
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
    times = {role: columns.index[role] for role in _TIMES if role in columns.index}
    sample = list(itertools.islice(table.rows, _SAMPLED_ROWS))
    if sample and (units := _units_row(sample[0], times)):
        columns.unit |= units
        del sample[0]
    cells = [split_unit(row[index]) for _, row in sample for index in times.values() if index < len(row)]
    mark = table.decimal_mark((digits for digits, _ in cells), builder.notes)
    cells_have_units = any(unit is not None for _, unit in cells)
    units = _complete_units(columns.unit, builder, cells_have_units=cells_have_units)

    resolution = Resolution()
    for line, row in itertools.chain(sample, table.rows):
        fitted = _fit(row, table, columns.index)
        if fitted is None:
            swallowed = "".join(row).count("\n")  # by a quote that was left open
            for number in range(line, line + swallowed + 1):
                builder.notes.count("rows that do not fit the header, left out", number)
            continue
        if _TOTAL.fullmatch(row[0]) or _TOTAL.fullmatch(fitted["name"]):
            builder.notes.count("rows of totals, left out", line)
            continue
        start, end, duration = (parse_time(fitted.get(role, ""), units[role], mark) for role in _TIMES)
        if "E+" in fitted["start"].upper():  # a spreadsheet has rounded it
            resolution.observe(start)
        builder.add(
            _device(builder, fitted.get("device", ""), as_int(fitted.get("rank"))),
            fitted["name"],
            whole_ns(start),
            whole_ns(end),
            duration=whole_ns(duration),
            stream=as_label(fitted.get("stream")),
            thread=as_label(fitted.get("thread")),
            iteration=as_int(fitted.get("iteration")),
            line=line,
        )
    if warning := resolution.warning():
        builder.notes.add(warning)


def _units_row(row: Row, times: dict[str, int]) -> dict[str, int]:
    """The units in a row like nvprof's second, or nothing if this row is data."""
    cells = row[1]
    units = {role: parse_unit(cells[i].strip("()[]")) for role, i in times.items() if i < len(cells)}
    return {role: unit for role, unit in units.items() if unit is not None}


def _complete_units(stated: dict[str, int], builder: Builder, *, cells_have_units: bool) -> dict[str, int]:
    """A column with no unit takes the caller's, or else its neighbours'."""
    known = [stated[role] for role in _TIMES if role in stated]
    if builder.options.unit is None and (known or cells_have_units):
        default = known[0] if known else MICROSECONDS
    else:
        default = builder.default_unit()
    return {role: stated.get(role, default) for role in _TIMES}


def _fit(row: list[str], table: Table, index: dict[str, int]) -> dict[str, str] | None:
    """The cells by role; None if the row is too short or too long to tell which is which."""
    surplus, name = len(row) - len(table.header), index["name"]
    if surplus > 0 and re.search(r"[<(\[{]", row[name]) and (row[-1] or not table.header[-1]):
        # An unquoted C++ name, split at its own commas.
        after = name + surplus + 1
        row = [*row[:name], f"{table.separator} ".join(row[name:after]), *row[after:]]
    needed = max(index[role] for role in ("name", *_TIMES) if role in index)
    if len(row) <= needed or any(row[len(table.header) :]):
        return None
    return {role: row[i] for role, i in index.items() if i < len(row)}


def _device(builder: Builder, cell: str, rank: int | None) -> tuple[int | None, Label]:
    numbered = _NUMBERED_DEVICE.fullmatch(cell)
    device = (int(numbered[2]) if numbered else as_label(cell)) or 0
    if numbered or (rank, device) not in builder.identities:
        builder.identities[rank, device] = Identity(device, rank, numbered[1] if numbered else None)
    return rank, device
