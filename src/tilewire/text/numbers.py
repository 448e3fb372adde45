"""Numbers as files spell them, read exactly: nothing here passes through a float."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal


def _number_syntax(mark: str, separators: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+|\d+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d{{1,3}})?", re.ASCII)


_MAX_LENGTH = 64
_SYNTAX = {".": _number_syntax(".", ", '"), ",": _number_syntax(",", ". '")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def parse_number(text: str, mark: str = ".") -> Decimal | None:
    """The finite number in `text`, whose decimal mark is `mark` and whose thousands may be grouped."""
    if text.isascii() and text.isdigit() and len(text) <= _MAX_LENGTH:
        return Decimal(text)
    text = unicodedata.normalize("NFKC", text).strip()
    if len(text) > _MAX_LENGTH or not _SYNTAX[mark].fullmatch(text):
        return None
    return Decimal(text.translate(_TO_PYTHON[mark]))


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark that these numbers show, or None if they read differently with either (`1,234`)."""
    votes, ambiguous = 0, False
    for text in texts:
        with_point, with_comma = parse_number(text, "."), parse_number(text, ",")
        votes += (with_comma is None) - (with_point is None)
        ambiguous |= None not in (with_point, with_comma) and with_point != with_comma
    if votes == 0 and ambiguous:
        return None
    return "," if votes < 0 else "."
