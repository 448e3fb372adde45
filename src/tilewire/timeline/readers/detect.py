"""Chooses a file's reader by its content."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewire.text import Table, decode, find_table, split_lines
from tilewire.timeline.errors import NoKernels, TraceError, UnknownFormat
from tilewire.timeline.model import TILE_TRACE, Device
from tilewire.timeline.readers import nsys_report
from tilewire.timeline.readers.builder import Builder
from tilewire.timeline.readers.chunks import on_disk, peek
from tilewire.timeline.readers.csv_trace import is_trace_header, missing_columns, read_csv
from tilewire.timeline.readers.log import LOOKS_LIKE_RECORD, LogReader
from tilewire.timeline.readers.unpack import GZIP_MAGIC

_HEAD_BYTES = 1 << 18
_SQLITE_MAGIC = b"SQLite format 3\0"
_NSYS_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
_JSON_START = re.compile(
    rb'(?:\A|(?<=[\r\n])|(?<=\A\xef\xbb\xbf))[ \t]*+(?:\{\s*+["}]|\[\s*+(?:[{\]]|\[\s*+[\[{]))'
)
_JSON_TRACE_KEY = re.compile(rb'"(?:traceEvents|rocprofiler-sdk-tool|ph)"\s*+:')
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")

ZIP_MAGIC = (b"PK\3\4", b"PK\5\6")
# The first plane's length, perhaps its id, and the start of its name.
_XPLANE_START = re.compile(
    rb"\n[\x80-\xff]*+[\0-\x7f](?:\x08[\x80-\xff]*+[\0-\x7f])?\x12[\1-\x7f](?:/|Task |Host )"
)

_UNPACK_FIRST = "this is {}, and only gzip, tar and zip are read: unpack it first"
_ADVICE_BY_MAGIC = {
    b"\x28\xb5\x2f\xfd": _UNPACK_FIRST.format("zstd data"),
    b"\xfd7zXZ": _UNPACK_FIRST.format("xz data"),
    b"BZh9": _UNPACK_FIRST.format("bzip2 data"),
    GZIP_MAGIC: "this is gzipped twice: unpack it first",
}
_NO_KERNELS = "no GPU kernels in this trace; was GPU activity recorded?"
_NO_TILES = (
    "this tile trace has no compute or comm spans: copy engines, the vendor's GEMM and kernels that mark "
    "no spans record none; trace another algorithm, or record this one with a profiler"
)
_UNKNOWN = (
    "unknown format: not a profiler's JSON, SQLite or protobuf trace, a CSV with name, start and end or "
    "duration, or a thread log (for other logs, give --pattern)"
)


def is_archive(head: bytes) -> bool:
    return head.startswith(ZIP_MAGIC) or head[257:263] in (b"ustar\0", b"ustar ")


def read_devices(chunks: Iterator[bytes], path: Path | None, builder: Builder) -> list[Device]:
    """`path` is a file that holds these very bytes, if there is one."""
    head, chunks = peek(chunks, _HEAD_BYTES)
    if head.startswith(_SQLITE_MAGIC):
        with on_disk(chunks, path) as (whole, _):
            _read_database(whole, builder)
    elif head.startswith(_NSYS_REPORT_MAGIC) or builder.file.endswith(nsys_report.SUFFIXES):
        with on_disk(chunks, path) as (whole, scratch):
            _read_database(nsys_report.export(whole, builder.file, scratch), builder)
    elif is_archive(head):
        raise TraceError("this is an archive inside an archive: unpack the outer one first")
    elif advice := next(
        (advice for magic, advice in _ADVICE_BY_MAGIC.items() if head.startswith(magic)), None
    ):
        raise TraceError(advice)
    else:
        (_protobuf_reader(head) or _read_text)(chunks, builder)
    if not (devices := builder.finish()):
        raise NoKernels(_NO_TILES if builder.format == TILE_TRACE else _NO_KERNELS)
    return devices


def _protobuf_reader(head: bytes) -> Callable[[Iterator[bytes], Builder], None] | None:
    if _XPLANE_START.match(head):
        from tilewire.timeline.readers.xplane import read_xplane

        return read_xplane
    if head.startswith(b"\n") and _CONTROL_BYTE.search(head, 0, 256):
        from tilewire.timeline.readers import perfetto, perfetto_packets

        if perfetto_packets.is_perfetto(head):
            return perfetto.read_perfetto
    return None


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
        from tilewire.timeline.readers.json_trace import read_json

        read_json(itertools.chain([next(chunks)[start:]], chunks), builder)
        return
    if _is_binary(head):
        raise UnknownFormat(_UNKNOWN)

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
    raise UnknownFormat(_UNKNOWN)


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
