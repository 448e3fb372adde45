"""`tilewire overlap`'s report, as tables for a terminal."""

import io
import sys
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from tilewire.text import printable
from tilewire.timeline.model import PLACE
from tilewire.timeline.output import comparison, wording

_DEVICES_IN_FULL = 8
_PIPED_WIDTH = 200
_MIN_TEXT_WIDTH = 24
_GAP = "  "


def print_report(report: dict[str, Any], *, top: int | None, every_device: bool) -> None:
    """Print an overview and each device's tables; of a large job, by default, only the slowest rank's."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    entries, slowest = report["devices"], report["slowest_rank"]
    if "comparison" in report and not every_device:
        shown = []
    elif len(entries) > _DEVICES_IN_FULL and not every_device:
        shown = [entry for entry in entries if all(entry[key] == slowest[key] for key in PLACE)]
    else:
        shown = entries
    for entry in shown:
        _print_device(console, entry, top)
    if slowest:
        _print_table(console, wording.overview(entries))
        _print_table(console, wording.collectives(entries, top))
        _print_line(console, wording.slowest(slowest), "bold")
    elif not shown:
        _print_line(console, f"{wording.verdict(entries[0])} {wording.saving(entries[0])}")
    if len(shown) < len(entries):
        _print_line(console, "--why or --top 0 shows every device in full.", "dim")
    if "comparison" in report:
        console.line()
        for table in comparison.tables(report["comparison"], top):
            _print_table(console, table)
        _print_line(console, comparison.verdict(report["comparison"]), "bold")


def _print_device(console: Console, entry: dict[str, Any], top: int | None) -> None:
    _print_line(console, wording.heading(entry), "bold cyan")
    _print_line(console, wording.verdict(entry))
    _print_line(console, wording.saving(entry))
    console.line()
    _print_table(console, wording.breakdown(entry))
    _print_table(console, wording.collectives([entry], top))
    _print_table(console, wording.kernels(entry, top))
    _print_table(console, wording.name_pairs(entry, top))
    _print_table(console, wording.stretches(entry, "exposed_stretches"))
    _print_table(console, wording.stretches(entry, "idle_stretches"))
    if "pairs" in entry:
        _print_line(console, f"Overlapping pairs: {len(entry['pairs']) or 'none'}", "bold")
        for pair in entry["pairs"]:
            print(printable(wording.pair(pair, entry["origin_ns"])))
        console.line()


def _print_line(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def _print_table(console: Console, table: wording.Table) -> None:
    if not table.rows:
        return
    heading, *rows = _lay_out(table, console.width)
    _print_line(console, table.title, "bold")
    console.print(Text(heading, "dim"), soft_wrap=True)
    print("\n".join(rows))
    if table.omitted:
        _print_line(console, f"{_GAP}and {table.omitted:,} more (--top 0 shows all)", "dim")
    console.line()


def _lay_out(table: wording.Table, room: int) -> list[str]:
    """The heading and each row as text. Numbers are never cut; text shares the room that they leave."""
    rows = [[printable(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    first_text = len(widths) - table.text_columns
    left = room - sum(widths[:first_text]) - len(_GAP) * len(widths)
    is_cramped = left < sum(min(width, _MIN_TEXT_WIDTH) for width in widths[first_text:])
    if is_cramped:  # the text moves to a line of its own
        left = room - len(_GAP) * table.text_columns
    # The narrowest text comes first and gives what it does not need to the others. A cause is never cut.
    order = sorted(range(first_text, len(widths)), key=lambda i: (table.columns[i] != "why", widths[i]))
    for done, index in enumerate(order):
        if table.columns[index] != "why":
            widths[index] = min(widths[index], max(_MIN_TEXT_WIDTH, left // (len(order) - done)))
        left -= widths[index]

    lines = []
    for row in rows:
        cells = [
            _GAP + (cell.rjust(width) if index < first_text else _fit(cell, width))
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        numbers, text = "".join(cells[:first_text]), "".join(cells[first_text:]).rstrip()
        lines.append(f"{text}\n{numbers}" if is_cramped else numbers + text)
    return lines


def _fit(text: str, width: int) -> str:
    return set_cell_size(text, width) if cell_len(text) <= width else f"{set_cell_size(text, width - 3)}..."
