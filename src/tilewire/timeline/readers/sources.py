"""Finds the files that a source names, and reads them in parallel."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tilewire.text import printable
from tilewire.timeline.errors import TraceError
from tilewire.timeline.model import Device, natural_order
from tilewire.timeline.readers import nsys_report
from tilewire.timeline.readers.builder import ReadOptions
from tilewire.timeline.readers.files import read_trace
from tilewire.timeline.readers.found import Trace, combine, is_hidden

Source = str | os.PathLike[str] | IO[bytes]
Progress = Callable[[int, int], object]

_PARALLEL_FROM_BYTES = 1 << 17  # less than this is read before workers could start
_MAX_WORKERS = 16


@dataclass(frozen=True)
class _Input:
    name: str
    content: Path | IO[bytes]
    folder: Path | None = None
    """Set if the file was found rather than named, and so need not be a trace."""


def load(
    source: Source | Iterable[Source], options: ReadOptions, progress: Progress | None
) -> tuple[list[Device], list[str]]:
    """The devices of every file, in order, and the warnings."""
    inputs = _find_inputs(source)
    report_progress = progress or (lambda done, total: None)

    def each_result(
        results: Iterator[Trace | TraceError],
    ) -> Iterator[tuple[Path | None, Trace | TraceError]]:
        report_progress(0, len(inputs))
        for done, (found, result) in enumerate(zip(inputs, results, strict=True), start=1):
            yield found.folder, result
            report_progress(done, len(inputs))

    traces = []
    with _reading(inputs, options) as results:
        for folder, group in itertools.groupby(each_result(results), key=lambda pair: pair[0]):
            own = (result for _, result in group)
            for trace in own if folder is None else [combine(str(folder), own)]:
                if isinstance(trace, TraceError):
                    raise trace
                traces.append(trace)
    return [d for trace in traces for d in trace.devices], [w for trace in traces for w in trace.warnings]


def _find_inputs(source: Source | Iterable[Source]) -> list[_Input]:
    is_one = isinstance(source, str | bytes | dict | os.PathLike) or hasattr(source, "read")
    sources = source if isinstance(source, Iterable) and not is_one else [source]
    inputs: dict[object, _Input] = {}
    for each in sources:
        for found in _expand(each):
            content = found.content  # a file that is named twice is read once
            inputs.setdefault(content.resolve() if isinstance(content, Path) else content, found)
    if not inputs:
        raise ValueError("no file was given")
    return list(inputs.values())


def _expand(source: object) -> list[_Input]:
    if source == "-":
        return [_Input("<stdin>", sys.stdin.buffer)]
    if hasattr(source, "read"):
        file: Any = getattr(source, "buffer", source)
        if not isinstance(file.read(0), bytes):
            raise TypeError(f"{source!r} gives text; open it in binary mode")
        return [_Input(str(getattr(file, "name", "<stream>")), file)]
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a source is a path or a binary file, not {type(source).__name__}")
    path = Path(source)
    if not path.is_dir():
        path.stat()  # a misspelt name fails before anything is read
        return [_Input(os.fspath(source), path)]
    files = [
        file
        for file in sorted(path.rglob("*"), key=natural_order)
        if file.is_file() and not is_hidden(file.relative_to(path))
        if not (file.suffix in nsys_report.SUFFIXES and file.with_suffix(".sqlite").is_file())  # its export
    ]
    if not files:
        raise TraceError(printable(f"{path}: the folder has no files"))
    return [_Input(str(file), file, path) for file in files]


@contextlib.contextmanager
def _reading(inputs: list[_Input], options: ReadOptions) -> Iterator[Iterator[Trace | TraceError]]:
    workers = _worker_count(inputs)
    if workers < 2:
        yield (_read(found, options) for found in inputs)
        return
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # Forked, because any other start method runs the caller's script again.
    context = multiprocessing.get_context("fork")
    # Ctrl-C reaches the workers too. They just end, and leave the reporting to this process.
    pool = ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        yield pool.map(_read, inputs, [options] * len(inputs))
    except BrokenProcessPool:
        raise TraceError("a process that was reading a file was killed; is memory short?") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _worker_count(inputs: list[_Input]) -> int:
    paths = [found.content for found in inputs if isinstance(found.content, Path)]
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    is_small = sum(path.stat().st_size for path in paths) < _PARALLEL_FROM_BYTES
    if not can_fork or is_small or len(paths) < len(inputs):
        return 1
    return min(len(paths), len(os.sched_getaffinity(0)), _MAX_WORKERS)


def _read(found: _Input, options: ReadOptions) -> Trace | TraceError:
    try:
        return read_trace(found.content, found.name, options)
    except TraceError as error:
        return error
    except OSError as error:
        return TraceError(printable(f"{found.name}: {error.strerror or error}"))
