"""Opens one file, unpacks it, and says what went wrong with it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO

from tilewire.text import TextError, printable
from tilewire.timeline.errors import NeedsOption, NoKernels, TooLarge, TraceError
from tilewire.timeline.readers.builder import Builder, ReadOptions
from tilewire.timeline.readers.chunks import on_disk, peek, read_chunks
from tilewire.timeline.readers.detect import ZIP_MAGIC, is_archive, read_devices
from tilewire.timeline.readers.found import Trace, combine, is_hidden
from tilewire.timeline.readers.unpack import GZIP_MAGIC, unpacked


def read_trace(source: Path | IO[bytes], name: str, options: ReadOptions) -> Trace:
    """Read one file or archive. A `TraceError` says why it has no kernels to give."""
    builder, packed = Builder(name, options), 0

    def counted(file: IO[bytes]) -> Iterator[bytes]:
        nonlocal packed
        for chunk in read_chunks(file):
            packed += len(chunk)
            yield chunk

    opened = source.open("rb") if isinstance(source, Path) else contextlib.nullcontext(source)
    with opened as file, _explaining(builder):
        magic, chunks = peek(counted(file), len(GZIP_MAGIC))
        path = source if isinstance(source, Path) and source.is_file() and magic != GZIP_MAGIC else None
        head, chunks = peek(unpacked(chunks, builder.notes), 512)
        if not is_archive(head):
            return _read(chunks, path, builder)
        results = _read_archive(head, chunks, path, builder, lambda: path.stat().st_size if path else packed)
    whole = combine(name, results)
    whole.warnings += _warnings(builder)
    return whole


def _read_archive(
    head: bytes, chunks: Iterator[bytes], path: Path | None, builder: Builder, packed_bytes: Callable[[], int]
) -> list[Trace | TraceError]:
    from tilewire.timeline.readers import archives

    allowance = archives.Allowance(packed_bytes)
    results: list[Trace | TraceError] = []
    with contextlib.ExitStack() as stack:
        if head.startswith(ZIP_MAGIC):  # its index is at its end
            members = archives.zip_members(stack.enter_context(on_disk(chunks, path))[0], builder.notes)
        else:
            members = archives.tar_members(chunks, builder.notes)
        for name, content in members:
            if is_hidden(PurePath(name)):
                continue
            own = Builder(f"{builder.file}/{name.removeprefix('./')}", builder.options)
            try:
                with _explaining(own):
                    results.append(_read(allowance.spend(unpacked(content, own.notes)), None, own))
            except TooLarge:
                raise
            except TraceError as error:
                results.append(error)
    if not results or (builder.notes.cut_short and not any(isinstance(each, Trace) for each in results)):
        raise NoKernels("the archive has no files")
    return results


def _read(chunks: Iterator[bytes], path: Path | None, builder: Builder) -> Trace:
    devices = read_devices(chunks, path, builder)
    return Trace(builder.file, devices, _warnings(builder))


def _warnings(builder: Builder) -> list[str]:
    return [f"{builder.file}: {message}" for message in builder.notes.messages()]


@contextlib.contextmanager
def _explaining(builder: Builder) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = "protobuf" if str(error.name).startswith("google") else error.name
        raise _explained(TraceError(f"reading it needs {package}: pip install {package}"), builder) from None
    except (TraceError, TextError) as error:
        raise _explained(error, builder) from None


def _explained(error: TraceError | TextError, builder: Builder) -> TraceError:
    """The error with its file's name. Damage that left nothing to read is the cause, and comes first."""
    found = "; ".join(builder.notes.messages())
    kind = type(error) if isinstance(error, TraceError) else TraceError
    message = f"{error} ({found})" if found and kind is not NeedsOption else str(error)
    if kind is NoKernels and builder.notes.cut_short:
        kind, message = TraceError, f"the file breaks off before any GPU kernels ({found})"
    elif kind is NoKernels and builder.lost_records:
        kind, message = TraceError, f"{found}; that leaves no kernel to analyse"
    return kind(printable(f"{builder.file}: {message}"))
