"""A file as a stream of byte chunks, so that memory does not follow its size."""

import contextlib
import io
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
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


class ChunkFile:
    """Chunks for a library that wants a file. A size that the data claims allocates nothing by itself."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._current = iter(chunks), io.BytesIO()

    def read(self, size: int) -> bytes:
        parts = [self._current.read(min(size, sys.maxsize))]
        while (size := size - len(parts[-1])) > 0 and (chunk := next(self._chunks, None)) is not None:
            self._current = io.BytesIO(chunk)
            parts.append(self._current.read(min(size, sys.maxsize)))
        return b"".join(parts)


@contextlib.contextmanager
def on_disk(chunks: Iterator[bytes], path: Path | None) -> Iterator[tuple[Path, Path]]:
    """The content as a file, for readers that cannot take a stream, and a folder for them to write in."""
    with tempfile.TemporaryDirectory(prefix="tilewire-") as folder:
        if path is None:
            path = Path(folder, "copy")
            with path.open("wb") as copy:
                copy.writelines(chunks)
        yield path, Path(folder)
