"""Bytes in any usual encoding, turned into lines."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tilewire.text.notes import Notes

MAX_LINE_LENGTH = 1 << 20

# Left to choose among all that it knows, the library reads `µs` as Big5.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_LINE_END = re.compile(r"\r\n?|\n")
_NOISE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00\ufeff]")  # colour codes, padding, marks of joined files


class TextError(ValueError):
    """The text cannot be split into lines or cells."""


def decode(chunks: Iterable[bytes], head: bytes, notes: Notes) -> Iterator[str]:
    """The chunks as text, in the encoding that their first bytes, `head`, show."""
    import charset_normalizer

    end = len(head)
    while end > 0 and head[end - 1] > 0x7F:  # the head may stop inside a character
        end -= 4
    sample = head[: max(end, 0)].replace(b"\x1b", b" ")  # colour codes would count against the right reading
    # A trace is not prose, so the threshold refuses no reading for looking like a mess.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
    )
    encoding = matches[0].encoding
    if not encoding.startswith("utf"):
        notes.add("text that is not UTF-8 was read as Windows-1252")
    return codecs.iterdecode(chunks, encoding, errors="replace")


def split_lines(texts: Iterable[str]) -> Iterator[str]:
    """Lines without colour codes. Each ends in a line feed, whatever it ended in, unless it was cut short."""
    unfinished = ""
    for text in texts:
        # A last CR is held back: it may be half of a CRLF.
        whole, held = unfinished + text.removesuffix("\r"), "\r" * text.endswith("\r")
        *lines, unfinished = _LINE_END.split(whole)
        if max(map(len, [unfinished, *lines])) > MAX_LINE_LENGTH:
            raise TextError(f"a line is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB")
        unfinished += held
        for line in lines:
            yield _NOISE.sub("", line) + "\n"
    if unfinished:
        yield _NOISE.sub("", unfinished).replace("\r", "\n")


def read_lines(path: str | os.PathLike[str], notes: Notes) -> list[str]:
    """Of a file that is small enough to hold in memory."""
    content = Path(path).read_bytes()
    return list(split_lines(decode([content], content, notes)))
