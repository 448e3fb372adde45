"""Where the ranks' prints go: wherever the parent's do, even if that is no file, as in a notebook."""

import codecs
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

_PIPE_BYTES = 1 << 16


class _Pipe:
    def __init__(self, stream: str) -> None:
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("replace")

    def relay(self) -> None:
        with suppress(BlockingIOError):
            getattr(sys, self._stream).write(self._decoder.decode(os.read(self.read_end, _PIPE_BYTES)))


class Output:
    """`fds` are the ranks' standard output and error. A stream that the parent has replaced gets a pipe."""

    def __init__(self) -> None:
        self.fds, self._pipes = [1, 2], list[_Pipe]()
        for index, stream in enumerate(("stdout", "stderr")):
            if getattr(sys, stream) not in (None, getattr(sys, f"__{stream}__")):
                self._pipes.append(pipe := _Pipe(stream))
                self.fds[index] = pipe.write_end

    def wait(self, objects: Iterable[Any], timeout: float | None = None) -> list[Any]:
        """Those of `objects` that are ready. Output passes through this thread, and so reaches its cell."""
        objects = list(objects)
        ready = wait([*objects, *(pipe.read_end for pipe in self._pipes)], timeout)
        for pipe in self._pipes:
            pipe.relay()
        return [one for one in ready if one in objects]

    def close(self) -> None:
        while self._pipes:
            pipe = self._pipes.pop()
            try:
                pipe.relay()
            finally:
                os.close(pipe.read_end)
                os.close(pipe.write_end)
