"""Text as people and their programs save it: lines, numbers and CSV tables. It needs no numpy."""

from tilewire.text.escapes import inert, printable
from tilewire.text.lines import TextError, decode, read_lines, split_lines
from tilewire.text.notes import Notes
from tilewire.text.numbers import decimal_mark, parse_number
from tilewire.text.tables import Row, Table, find_table

__all__ = [
    "Notes",
    "Row",
    "Table",
    "TextError",
    "decimal_mark",
    "decode",
    "find_table",
    "inert",
    "parse_number",
    "printable",
    "read_lines",
    "split_lines",
]
