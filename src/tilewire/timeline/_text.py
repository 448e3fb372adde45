"""Bytes as people save them, turned into lines; and names made safe to print."""

import codecs
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from tilewire.timeline._problems import Notes, TraceError

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOISE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00\ufeff]")  # colour codes, padding, marks of joined files


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and the chunks with nothing taken from them."""
    rest, head = iter(chunks), b""
    while len(head) < size and (chunk := next(rest, None)) is not None:
        head += chunk
    return head[:size], itertools.chain([head], rest)


def as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Drop a byte-order mark and convert UTF-16 or UTF-32. Other bytes pass unchecked."""
    head, chunks = peek(chunks, 64)
    if encoding := _wide_encoding(head):
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))
    return itertools.chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in ASCII text as a zero in every second byte.
    even, odd = head[::2], head[1::2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return None


def split_lines(chunks: Iterable[bytes], notes: Notes) -> Iterator[str]:
    """Lines without colour codes. Each ends in a line feed, whatever it ended in, unless it was cut short."""
    unfinished = b""
    for chunk in chunks:
        # The last line is held back even if it looks whole: its CR may be half of a CRLF.
        *lines, unfinished = (unfinished + chunk).splitlines(keepends=True) or [b""]
        if max(map(len, [unfinished, *lines])) > MAX_LINE_BYTES:
            raise TraceError(f"a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        for line in lines:
            yield _decode(line, notes)
    if unfinished:
        yield _decode(unfinished, notes)


def read_lines(path: str | os.PathLike[str], notes: Notes) -> list[str]:
    """Of a file that is small enough to hold in memory."""
    return list(split_lines(as_utf8([Path(path).read_bytes()]), notes))


def _decode(line: bytes, notes: Notes) -> str:
    try:
        text = line.decode()
    except UnicodeDecodeError:
        notes.add("text that is not UTF-8 was read as Windows-1252")
        text = line.decode("cp1252", errors="replace")
    body = text.rstrip("\r\n")
    return _NOISE.sub("", body) + ("\n" if body != text else "")


def printable(text: str) -> str:
    """`text` with its control and formatting characters spelled out, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def inert(cell: object) -> object:
    """A cell for a CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
