"""Walks a JSON document of any size in bounded memory.

A trace is a few small values around huge arrays of objects. `JsonStream.records` cuts such an array where
one object seems to end, and has msgspec decode everything before the cut as an array of its own. That
succeeds only if the cut really is between two elements, so a guess is safe. After a failure the batches
shrink until they reach the element at fault, which goes through `json_repair`; then they grow again.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from tilewire.text import Notes
from tilewire.timeline.readers.json_repair import (
    KEY,
    MAX_DEPTH,
    MAX_VALUE_BYTES,
    Broken,
    repair,
    skip_blank,
    too_deep,
    too_large,
)

_BATCH_BYTES = 1 << 20
_LOOKAHEAD_BYTES = 1 << 14
_MAX_LOST_IN_A_ROW = 1000
_BETWEEN_OBJECTS = re.compile(rb"\}\s*+,\s*+\{")
_NEXT_OBJECT = re.compile(rb'[,\n][ \t]*+(?=\{\s*+")')
_DEPTH_STEPS = bytes.maketrans(b"{[}]", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"{[}]"))
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

T = TypeVar("T")


class Stopped(Exception):
    """The document cannot be read further; the message says why. What was read before it stands."""


class _Ignored(msgspec.Struct):
    pass


class JsonStream:
    """A cursor. Whoever takes an item from `members` or `elements` must consume its value before the next."""

    def __init__(self, chunks: Iterator[bytes], notes: Notes) -> None:
        self._chunks, self._notes = chunks, notes
        self._buffer, self._at = b"", 0
        self._discarded = 0
        self._depth = 0

    def peek(self) -> bytes:
        """The first byte of the next token, or nothing at the end of the file."""
        while True:
            self._fill(_LOOKAHEAD_BYTES)
            start, self._at = self._at, skip_blank(self._buffer, self._at)
            if self._at == start:
                return self._buffer[start : start + 1]

    def members(self) -> Iterator[str]:
        """The keys of the object at the cursor. Any other value is skipped."""
        for _ in self._items(b"{", b"}"):
            if not (key := KEY.match(self._buffer, self._at)):
                raise self._stop()
            self._at = key.end()
            yield key[1][1:-1].decode(errors="replace")

    def elements(self) -> Iterator[None]:
        """Stops at each element of the array at the cursor. Any other value is skipped."""
        return self._items(b"[", b"]")

    def value(self) -> Any:
        """The small value at the cursor, as plain Python."""
        try:
            return msgspec.json.decode(self._repaired())
        except Broken:
            raise self._stop() from None
        except _UNREADABLE:
            return None

    def skip(self) -> None:
        first = self.peek()
        if first == b"{":
            for _ in self.members():
                self.skip()
        elif first == b"[" and self._buffer.startswith(b"{", skip_blank(self._buffer, self._at + 1)):
            for _ in self.records(_Ignored):
                pass
        else:
            self.value()

    def records(self, record: type[T]) -> Iterator[list[T]]:
        """The array of objects at the cursor, in batches."""
        decoder = msgspec.json.Decoder(list[record], strict=False)  # type: ignore[valid-type]
        size, lost_in_a_row = _LOOKAHEAD_BYTES, 0
        for _ in self.elements():
            while (batch := self._batch(decoder, size)) is None and size:
                size //= 16
            batch = batch or self._one_repaired(decoder)
            size = min(2 * size + 256, _BATCH_BYTES)
            lost_in_a_row = 0 if batch else lost_in_a_row + 1
            if lost_in_a_row > _MAX_LOST_IN_A_ROW:
                raise self._stop()
            yield batch

    def _items(self, opener: bytes, closer: bytes) -> Iterator[None]:
        if self.peek() != opener:
            self.skip()
            return
        self._at += 1
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()
        while True:
            if has_comma := self.peek() == b",":
                self._at += 1
            if not (first := self.peek()):
                raise self._stop()
            if first == closer:
                break
            if first in b",]}":  # no value starts so, and reading one would not advance
                raise self._stop()
            yield
        if has_comma:
            self._notes.count("invalid JSON repaired (a trailing comma)")
        self._at += 1
        self._depth -= 1

    def _batch(self, decoder: "msgspec.json.Decoder[list[T]]", size: int) -> list[T] | None:
        """The elements up to the first cut after `size` bytes, if they decode as they are."""
        self._fill(size + _LOOKAHEAD_BYTES)
        cut = _BETWEEN_OBJECTS.search(self._buffer, self._at + size, self._at + size + _LOOKAHEAD_BYTES)
        if not cut:
            return None
        text = b"".join([b"[", memoryview(self._buffer)[self._at : cut.start() + 1], b"]"])
        try:
            batch = decoder.decode(text)
        except _UNREADABLE:
            return None
        # This counts brackets inside strings too. A false alarm only sends an element down the slow path.
        steps = np.frombuffer(text.translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
        if self._depth - 1 + steps.cumsum().max() > MAX_DEPTH:
            return None
        self._at = cut.start() + 1
        return batch

    def _one_repaired(self, decoder: "msgspec.json.Decoder[list[T]]") -> list[T]:
        try:
            return decoder.decode(b"[%b]" % self._repaired())
        except Broken as broken:
            if broken.at >= len(self._buffer):
                raise self._stop() from None
            self._resume_at_next_object()
        except _UNREADABLE:
            pass
        self._notes.count("places damaged beyond repair, whose events are lost")
        return []

    def _repaired(self) -> bytes:
        """Consume one value. If it is `Broken`, the cursor stays at its start."""
        size = 4 * _LOOKAHEAD_BYTES
        while True:
            is_last_try = not self._fill(size + _LOOKAHEAD_BYTES)
            # Near the end of the buffer, a verdict either way may only be for want of the next bytes.
            trusted = len(self._buffer) + (1 if is_last_try else -_LOOKAHEAD_BYTES)
            try:
                text, end, faults = repair(self._buffer, self._at, self._depth)
            except Broken as broken:
                end = broken.at
                if end < trusted and end - self._at <= MAX_VALUE_BYTES:
                    raise
            if end - self._at > MAX_VALUE_BYTES:
                raise too_large()
            if end < trusted:
                break
            size = min(8 * (len(self._buffer) - self._at), MAX_VALUE_BYTES + _LOOKAHEAD_BYTES)
        for fault in sorted(faults):
            self._notes.count(f"invalid JSON repaired ({fault})")
        self._at = end
        return text

    def _resume_at_next_object(self) -> None:
        stop = self._stop()
        while not (found := _NEXT_OBJECT.search(self._buffer, self._at)):
            self._at = max(self._at, len(self._buffer) - 256)
            if not self._fill(len(self._buffer) - self._at + 1):
                raise stop
        self._at = found.end()

    def _fill(self, size: int) -> bool:
        """Have `size` bytes after the cursor; False if the file ends sooner."""
        missing = self._at + size - len(self._buffer)
        parts = []
        while missing > 0 and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            missing -= len(chunk)
        if parts:
            self._discarded += self._at
            self._buffer, self._at = b"".join([self._buffer[self._at :], *parts]), 0
        return missing <= 0

    def _stop(self) -> Stopped:
        offset = self._discarded + self._at
        return Stopped(f"the JSON is truncated or damaged at byte {offset}; whatever followed is lost")
