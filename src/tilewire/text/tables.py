"""CSV as profilers and spreadsheets save it: with any separator, under any title lines."""

import csv
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tilewire.text.lines import TextError

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 10_000
_parse = functools.partial(csv.reader, skipinitialspace=True)

Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells without the spaces around them."""


@dataclass
class Table:
    header: list[str]
    separator: str
    rows: Iterator[Row]
    """Read lazily, and once. Blank rows, code fences and repeats of the header are left out."""
    header_line: int


def find_table(lines: Iterable[str], is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table under the first line that some separator splits into cells that satisfy `is_header`."""
    lines = iter(lines)
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), start=1):
        # A header of one column has no separator to find.
        for separator in [mark for mark in _SEPARATORS if mark in line] or ",":
            try:
                header = [cell.strip() for cell in next(_parse([line], delimiter=separator), [])]
            except csv.Error:
                continue
            if is_header(header):
                return Table(header, separator, _rows(lines, separator, header, number), number)
    return None


def _rows(lines: Iterator[str], separator: str, header: list[str], header_line: int) -> Iterator[Row]:
    reader = _parse(lines, delimiter=separator)
    number = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != header and cells != ["```"]:
                yield number, cells
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise TextError(f"line {number} is not CSV ({error}); is a quote left open?") from None
