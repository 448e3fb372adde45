"""Chooses a file's reader by its content."""

import codecs
import contextlib
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tilewire.text import Table, TextError, decode, find_table, printable, split_lines
from tilewire.timeline.errors import NeedsOption, NoKernels, TraceError, UnknownFormat
from tilewire.timeline.model import TILE_TRACE, Device
from tilewire.timeline.readers import nsys_report
from tilewire.timeline.readers.builder import Builder, ReadOptions
from tilewire.timeline.readers.chunks import peek, read_chunks
from tilewire.timeline.readers.csv_trace import is_trace_header, missing_columns, read_csv
from tilewire.timeline.readers.log import LOOKS_LIKE_RECORD, LogReader
from tilewire.timeline.readers.unpack import GZIP_MAGIC, unpacked

_HEAD_BYTES = 1 << 18
_SQLITE_MAGIC = b"SQLite format 3\0"
_NSYS_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
_JSON_START = re.compile(
    rb'(?:\A|(?<=[\r\n])|(?<=\A\xef\xbb\xbf))[ \t]*+(?:\{\s*+["}]|\[\s*+(?:[{\]]|\[\s*+[\[{]))'
)
_JSON_TRACE_KEY = re.compile(rb'"(?:traceEvents|rocprofiler-sdk-tool|ph)"\s*+:')
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")

_UNPACK_FIRST = "this is {}, and only one layer of gzip is read: unpack it first"
_ADVICE_BY_MAGIC = {
    b"PK\3\4": "this is a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": _UNPACK_FIRST.format("zstd data"),
    b"\xfd7zXZ": _UNPACK_FIRST.format("xz data"),
    b"BZh9": _UNPACK_FIRST.format("bzip2 data"),
    GZIP_MAGIC: _UNPACK_FIRST.format("gzipped twice"),
}
_NO_KERNELS = "no GPU kernels in this trace; was GPU activity recorded?"
_NO_TILES = (
    "this tile trace has no compute or comm spans: copy engines, the vendor's GEMM and kernels that mark "
    "no spans record none; trace another algorithm, or record this one with a profiler"
)
_UNKNOWN = (
    "unknown format: not a Chrome or rocprofv3 JSON trace, an Nsight Systems SQLite export, "
    "a CSV with name, start and end or duration, or a thread log (for other logs, give --pattern)"
)


@dataclass
class Trace:
    devices: list[Device]
    warnings: list[str]


def read_trace(source: Path | IO[bytes], name: str, options: ReadOptions) -> Trace:
    """Read one file. A `TraceError` says why it has no kernels to give."""
    builder = Builder(name, options)
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                _read(file, source if source.is_file() else None, builder)
        else:
            _read(source, None, builder)
        if not (devices := builder.finish()):
            raise NoKernels(_NO_TILES if builder.format == TILE_TRACE else _NO_KERNELS)
    except (TraceError, TextError) as error:
        raise _explained(error, builder) from None
    return Trace(devices, [f"{name}: {message}" for message in builder.notes.messages()])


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


def _read(file: IO[bytes], path: Path | None, builder: Builder) -> None:
    magic, chunks = peek(read_chunks(file), len(_SQLITE_MAGIC))
    head, chunks = peek(unpacked(chunks, builder.notes), 512)
    is_report = head.startswith(_NSYS_REPORT_MAGIC) or builder.file.endswith(nsys_report.SUFFIXES)
    if head.startswith(_SQLITE_MAGIC) or is_report:
        with _on_disk(chunks, None if magic.startswith(GZIP_MAGIC) else path) as (whole, scratch):
            is_database = head.startswith(_SQLITE_MAGIC)
            _read_database(
                whole if is_database else nsys_report.export(whole, builder.file, scratch), builder
            )
        return
    for known, advice in _ADVICE_BY_MAGIC.items():
        if head.startswith(known):
            raise TraceError(advice)
    if head[257:262] == b"ustar":
        raise TraceError(_UNPACK_FIRST.format("a tar archive"))
    _read_text(chunks, builder)


@contextlib.contextmanager
def _on_disk(chunks: Iterator[bytes], path: Path | None) -> Iterator[tuple[Path, Path]]:
    """The content as a file, for readers that cannot take a stream, and a folder for them to write in."""
    with tempfile.TemporaryDirectory(prefix="tilewire-") as folder:
        if path is None:
            path = Path(folder, "copy")
            with path.open("wb") as copy:
                copy.writelines(chunks)
        yield path, Path(folder)


def _read_database(path: Path, builder: Builder) -> None:
    from tilewire.timeline.readers import database, nsys, rocpd, rpd

    readers = {nsys.is_nsys: nsys.read_nsys, rocpd.is_rocpd: rocpd.read_rocpd, rpd.is_rpd: rpd.read_rpd}
    with database.open_database(path, builder.notes) as opened:
        if not (read := next((read for fits, read in readers.items() if fits(opened)), None)):
            raise UnknownFormat("this SQLite file is not an Nsight Systems export, nor from rocprofv3 or rpd")
        read(opened, builder)


def _read_text(chunks: Iterator[bytes], builder: Builder) -> None:
    head, chunks = peek(chunks, _HEAD_BYTES)
    if not _JSON_TRACE_KEY.search(head):  # JSON's stray bytes are damage to repair, not another encoding
        texts = decode(chunks, head, builder.notes)
        head, chunks = peek((text.encode() for text in texts), _HEAD_BYTES)
    if not head.removeprefix(codecs.BOM_UTF8).strip() and len(head) < _HEAD_BYTES:
        raise NoKernels("the file is empty")
    if (start := _json_start(head, builder)) is not None:
        _read_json(itertools.chain([next(chunks)[start:]], chunks), builder)
        return
    if _is_binary(head):
        raise _unknown(builder.file, is_binary=True)

    lines = split_lines(codecs.iterdecode(chunks, "utf-8", errors="replace"))
    is_csv = builder.options.pattern is None and _table_in(head, is_trace_header)
    if is_csv and (table := find_table(lines, is_trace_header)):
        read_csv(table, builder)
    else:
        LogReader(builder).read(lines)  # last, because its first record may be anywhere
    if builder.format:
        return
    if builder.options.pattern:
        raise TraceError("no line matches --pattern")
    if table := _table_in(head, lambda cells: len(missing_columns(cells)) == 1):
        missing, found = missing_columns(table.header)[0], ", ".join(table.header)[:200]
        raise TraceError(f"this table has no {missing} column (it has: {found})")
    raise _unknown(builder.file)


def _table_in(head: bytes, is_header: Callable[[list[str]], bool]) -> Table | None:
    return find_table(split_lines([head.decode(errors="replace")]), is_header)


def _is_binary(head: bytes) -> bool:
    sample = (head.rstrip(b"\0") or head)[:4096]  # a killed job's text can end in zeros
    return len(_CONTROL_BYTE.findall(sample)) > len(sample) // 32 + 1


def _json_start(head: bytes, builder: Builder) -> int | None:
    """Where a JSON trace starts, below any chatter. A log or table may hold JSON without being it."""
    starts = [found.start() for found in itertools.islice(_JSON_START.finditer(head), 100)]
    if not starts:
        return None
    if key := _JSON_TRACE_KEY.search(head, starts[0]):
        # The chatter may hold JSON of its own, a line each. The trace's first line leaves a bracket open.
        for start in (start for start in starts if start <= key.start()):
            line = head[start : key.end()].splitlines()[0]
            if line.count(b"{") + line.count(b"[") > line.count(b"}") + line.count(b"]"):
                return start
        return starts[0]
    if builder.options.pattern or LOOKS_LIKE_RECORD.search(head.decode(errors="replace")):
        return None
    return None if _table_in(head, is_trace_header) else starts[0]


def _read_json(chunks: Iterator[bytes], builder: Builder) -> None:
    try:
        from tilewire.timeline.readers.json_trace import read_json
    except ModuleNotFoundError as error:
        raise TraceError(f"reading JSON needs {error.name}: pip install {error.name}") from None
    read_json(chunks, builder)


def _unknown(name: str, *, is_binary: bool = False) -> TraceError:
    """Protobuf has no magic number, so here the file's name may improve the advice."""
    suffix = Path(name).suffix.lower()
    if is_binary and suffix == ".pb":
        return TraceError("this is protobuf; from JAX, give the trace.json.gz beside it")
    if is_binary and suffix in (".pftrace", ".perfetto-trace"):
        return TraceError("this is Perfetto's protobuf; have the profiler write JSON or CSV")
    return UnknownFormat(_UNKNOWN)
