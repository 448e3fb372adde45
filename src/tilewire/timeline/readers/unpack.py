"""Gunzip within limits, keeping whatever precedes a cut or a damaged block."""

import zlib
from collections.abc import Iterable, Iterator

from tilewire.text import Notes
from tilewire.timeline.errors import TooLarge
from tilewire.timeline.readers.chunks import peek

MAX_UNPACKED_BYTES = 64 << 30
# Real traces shrink 10 to 50 times. Judging the ratio refuses a bomb long before it reaches the size limit.
MAX_RATIO = 500
RATIO_APPLIES_FROM_BYTES = 8 << 20

GZIP_MAGIC = b"\x1f\x8b"
# This unpacks to 16 MiB at most. It is also all that is lost before a damaged block.
_FEED_BYTES = 1 << 14


def unpacked(chunks: Iterable[bytes], notes: Notes) -> Iterator[bytes]:
    head, chunks = peek(chunks, len(GZIP_MAGIC))
    return _gunzip(chunks, notes) if head == GZIP_MAGIC else chunks


def _gunzip(chunks: Iterator[bytes], notes: Notes) -> Iterator[bytes]:
    member = zlib.decompressobj(wbits=31)
    read = written = 0
    for chunk in chunks:
        for offset in range(0, len(chunk), _FEED_BYTES):
            packed = chunk[offset : offset + _FEED_BYTES]
            read += len(packed)
            while packed := packed.lstrip(b"\0") if member.eof else packed:
                if member.eof:  # `cat a.gz b.gz` is one gzip file
                    member = zlib.decompressobj(wbits=31)
                try:
                    data = member.decompress(packed)
                except zlib.error as error:
                    notes.add_cut(f"the gzip data is damaged near byte {read} ({error}); the rest is lost")
                    return
                written += len(data)
                check_size(read, written)
                yield data
                packed = member.unused_data
    if not member.eof:
        notes.add_cut("the gzip data is truncated; what precedes the cut was read")


def check_size(read: int, written: int) -> None:
    if written > MAX_UNPACKED_BYTES:
        raise TooLarge(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
    if written > max(RATIO_APPLIES_FROM_BYTES, MAX_RATIO * read):
        raise TooLarge(f"it unpacks to more than the limit of {MAX_RATIO} times its size")
