"""A file as a stream of byte chunks, so that memory does not follow its size."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO

CHUNK_BYTES = 1 << 20


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and the chunks with nothing taken from them."""
    rest, head = iter(chunks), b""
    while len(head) < size and (chunk := next(rest, None)) is not None:
        head += chunk
    return head[:size], itertools.chain([head], rest)
