"""Rewrites one almost-JSON value as JSON. This is the slow path, for what the real parser refuses."""

import json
import re
from dataclasses import dataclass

from tilewire.timeline.errors import TraceError

MAX_DEPTH = 100
MAX_VALUE_BYTES = 8 << 20
_MAX_STEPS = 500_000  # one for each nested container, and each value that needs repair

BLANK = re.compile(rb"(?:[\s\x00]++|//[^\n]*+)*+")
KEY = re.compile(rb'("(?:[^"\\\n]++|\\.)*+")\s*+:')
_WORD = re.compile(rb"[^,\]}\s\"]*+")
_LITERAL = rb"(?:-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][+-]?\d++)?|true|false|null)"
_SOUND_STRING = rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*+"'

# A quote ends a string only if what follows fits the container, here named by its closing bracket.
_AFTER_STRING = {
    b"}": rb'(?=\s*+(?:,\s*+(?:"(?:[^"\\]++|\\.?)*+(?:"\s*+(?::|\Z)|\Z)|//|\Z)'
    rb"|,?\s*+\}\s*+(?:[,\]}{`]|\Z)|\Z))",
    b"]": rb"(?=\s*+(?:[,\]]|\Z))",
}
_ESCAPED_STRING = {
    closer: re.compile(rb'"(?:[^"\\]++|\\.)*+"' + after, re.DOTALL) for closer, after in _AFTER_STRING.items()
}
_CLOSING_QUOTE = {closer: re.compile(rb'"' + after) for closer, after in _AFTER_STRING.items()}
# The run of further items that need no repair, which one match can pass over.
_SOUND_ITEMS = {
    closer: re.compile(
        rb"(?:\s*+,\s*+%b(?:%b%b|%b(?=\s*+[,\]}])))*+" % (key, _SOUND_STRING, _AFTER_STRING[closer], _LITERAL)
    )
    for closer, key in ((b"}", _SOUND_STRING + rb"\s*+:\s*+"), (b"]", b""))
}
_IS_LITERAL = re.compile(_LITERAL).fullmatch
_IS_SOUND_STRING = re.compile(_SOUND_STRING).fullmatch
_STRING_PART = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|[\\"]')


@dataclass
class Broken(Exception):
    """No repair makes sense of the text from offset `at`, or the text ends there."""

    at: int


def too_deep() -> TraceError:
    return TraceError(f"its JSON is nested deeper than the limit of {MAX_DEPTH} levels")


def too_large() -> TraceError:
    limit = f"{MAX_VALUE_BYTES >> 20} MiB or {_MAX_STEPS:,} nested values"
    return TraceError(f"one event is larger than the limit of {limit}")


def skip_blank(data: bytes, at: int) -> int:
    return _match(BLANK, data, at).end()


def repair(data: bytes, at: int, depth: int) -> tuple[bytes, int, set[str]]:
    """The value at `data[at:]` as JSON, where it ends, and what was wrong with it."""
    parts: list[bytes] = []
    closers: list[bytes] = []
    faults: set[str] = set()
    for _ in range(_MAX_STEPS):
        at = skip_blank(data, at)
        first = data[at : at + 1]
        if first in (b"{", b"["):
            closers.append(b"}" if first == b"{" else b"]")
            if depth + len(closers) > MAX_DEPTH:
                raise too_deep()
            part, at = first, at + 1
        else:
            part, at = _scalar(data, at, closers[-1] if closers else b"}", faults)
        parts.append(part)
        at = _to_next_value(data, at, parts, closers, faults)
        if not closers:
            return _valid_utf8(b"".join(parts), faults), at, faults
    raise too_large()


def _to_next_value(data: bytes, at: int, parts: list[bytes], closers: list[bytes], faults: set[str]) -> int:
    """Copy brackets, commas and keys, until a value is due or every container is closed."""
    while closers:
        is_first = parts[-1] in (b"{", b"[")
        if not is_first:
            sound = _match(_SOUND_ITEMS[closers[-1]], data, at)
            parts.append(sound[0])
            at = sound.end()
        at = skip_blank(data, at)
        if has_comma := data.startswith(b",", at):
            at = skip_blank(data, at + 1)
        if data.startswith(closers[-1], at):
            if has_comma:
                faults.add("a trailing comma")
            parts.append(closers.pop())
            at += 1
            continue
        if has_comma == is_first:
            faults.add("a missing or extra comma")
        parts.append(b"" if is_first else b",")
        if closers[-1] == b"]":
            return at
        if not (key := KEY.match(data, at)):
            raise Broken(at)
        parts.append(_sound_string(key[1], faults) + b":")
        return key.end()
    return at


def _scalar(data: bytes, at: int, closer: bytes, faults: set[str]) -> tuple[bytes, int]:
    if data.startswith(b'"', at):
        found = _ESCAPED_STRING[closer].match(data, at) or _CLOSING_QUOTE[closer].search(data, at + 1)
        if not found:
            raise Broken(len(data))
        return _sound_string(data[at : found.end()], faults), found.end()
    word = _match(_WORD, data, at)
    if word.end() == len(data) or (not word[0] and closer == b"]"):
        raise Broken(word.end())
    if _IS_LITERAL(word[0]):
        return word[0], word.end()
    faults.add("a value that is missing, NaN or infinite")
    return b"null", word.end()


def _sound_string(quoted: bytes, faults: set[str]) -> bytes:
    if _IS_SOUND_STRING(quoted):
        return quoted
    body = _valid_utf8(quoted[1:-1], faults).decode()
    parts = set(_STRING_PART.findall(body))
    if '"' in parts:
        faults.add("an unescaped quote")
    if "\\" in parts:
        faults.add("an unescaped backslash")
    if re.search(r"[\x00-\x1f]", body):
        faults.add("a control character")

    def unescape(part: re.Match[str]) -> str:
        # A writer that left one backslash bare escaped none: the \t of C:\Users\tmp is no tab.
        is_literal = len(part[0]) == 1 or ("\\" in parts and part[0][1] not in '"\\')
        return part[0] if is_literal else str(json.loads(f'"{part[0]}"'))

    # The trip through UTF-16 joins surrogate pairs and replaces lone halves.
    text = _STRING_PART.sub(unescape, body).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.dumps(text).encode()


def _valid_utf8(text: bytes, faults: set[str]) -> bytes:
    valid = text.decode(errors="replace").encode()
    if valid != text:
        faults.add("bytes that are not UTF-8")
    return valid


def _match(pattern: re.Pattern[bytes], data: bytes, at: int) -> re.Match[bytes]:
    found = pattern.match(data, at)
    assert found, "the pattern matches the empty string"
    return found
