"""A sweep's file: one configuration for each row, saved by a spreadsheet or typed by hand."""

import contextlib
import csv
import difflib
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from tilewire.bench.catalog import configurations
from tilewire.bench.options import FILES, OPTIONS, Options
from tilewire.bench.values import Parse
from tilewire.text import Notes, Table, decimal_mark, find_table, parse_number, read_lines


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", heading).lower()).strip("_")


_COLUMNS = {
    _plain(spelling): name
    for name, option in OPTIONS.items()
    if option.group != FILES
    for spelling in (name, *option.aliases)
}
_REMARKS = re.compile(r"(note|comment|remark|description|label)s?")  # columns that are only for people


def read_sweep(path: str, workload: str, flags: Mapping[str, Any]) -> tuple[list[Options], list[str]]:
    """The configurations, and warnings about the file. Where a row says nothing, `flags` hold."""
    if not path:
        raise ValueError("--csv needs the name of a file; got ''")
    notes = Notes()
    try:
        return _read(path, workload, flags, notes), [f"{path}: {note}" for note in notes.messages()]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(path: str, workload: str, flags: Mapping[str, Any], notes: Notes) -> list[Options]:
    lines = read_lines(path, notes)
    table = _only_table(lines)
    columns = _columns(table.header, table.header_line)
    rows = list(table.rows)
    shown = decimal_mark(cell for _, cells in rows for cell in cells)
    marks = shown or ("." if table.separator == "," else ".,")  # semicolons and tabs go with either
    found = []
    for line, cells in rows:
        try:
            _require_closed_quotes(lines[line - 1 :], table.separator)
            if values := _values(columns, cells, marks):
                found += configurations(workload, {**flags, **values})
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    if not found:
        raise ValueError(f"there is no row under the header on line {table.header_line}")
    return found


def _only_table(lines: list[str]) -> Table:
    table = _find_table(lines)
    if not table:
        raise ValueError("no line names the columns; save it as CSV, under a header such as m,n,k,datatype")
    above = _find_table(lines[: table.header_line - 1])
    if above and _sets_an_option(above):
        raise ValueError(
            f"line {table.header_line}: a second table starts here, after that on line {above.header_line}; "
            "put all rows under one header"
        )
    return table


def _find_table(lines: list[str]) -> Table | None:
    """A title may hold an option's name too, so the header is the line that holds the most."""

    def known(cells: list[str]) -> int:
        return sum(_plain(cell) in _COLUMNS for cell in cells)

    def count_known(cells: list[str]) -> bool:
        counts.append(known(cells))
        return False

    counts = [1]
    find_table(lines, count_known)
    most = max(counts)
    return find_table(lines, lambda cells: known(cells) == most)


def _sets_an_option(table: Table) -> bool:
    """What tells a table from a title."""
    for _, cells in table.rows:
        for heading, cell in zip(table.header, cells, strict=False):
            with contextlib.suppress(ValueError):
                if _values([_COLUMNS.get(_plain(heading))], [cell], "," if "," in cell else "."):
                    return True
    return False


def _require_closed_quotes(lines: list[str], separator: str) -> None:
    """A row that runs over several lines must be exact CSV, or it may have swallowed the rows after it."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        if reader.line_num > 1:
            raise ValueError("a quote is left open; close it or remove it") from None


def _columns(header: list[str], line: int) -> list[str | None]:
    """Each column's option: "" for remarks, and None where there is no heading."""
    columns: list[str | None] = []
    for heading in header:
        name = "" if _REMARKS.fullmatch(_plain(heading)) else _COLUMNS.get(_plain(heading))
        if heading and name is None:
            close = difflib.get_close_matches(_plain(heading), _COLUMNS, 1, cutoff=0.7)
            advice = f"did you mean {close[0]}?" if close else "columns are options, as in --help, or notes"
            raise ValueError(f"line {line}: unknown column {heading!r}; {advice}")
        if name and name in columns:
            raise ValueError(f"line {line}: the column {heading!r} comes twice")
        columns.append(name)
    return columns


def _values(columns: list[str | None], cells: list[str], marks: str) -> dict[str, Any]:
    values = {}
    for index, cell in enumerate(cells):
        name = columns[index] if index < len(columns) else None
        if not cell or name == "":
            continue
        if name is None:
            raise ValueError(f"{cell!r} is in column {index + 1}, which has no heading")
        try:
            values[name] = _value(OPTIONS[name].parse, cell, marks)
        except ValueError as error:
            raise ValueError(f"{name} {error}; got {cell!r}") from None
    return values


def _value(parse: Parse, cell: str, marks: str) -> Any:
    """The one value that the option allows, of those that the cell has with each of these decimal marks."""
    numbers = {parse_number(cell, mark) for mark in marks}
    texts, allowed = sorted(f"{number.normalize():f}" for number in numbers if number is not None), []
    for text in texts:
        with contextlib.suppress(ValueError):
            allowed.append(parse(text))
    if len(allowed) > 1:
        raise ValueError(f"could be {' or '.join(texts)}, so write it as one of those")
    return allowed[0] if allowed else parse(cell)
