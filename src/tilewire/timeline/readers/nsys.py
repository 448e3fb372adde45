"""The SQLite export of Nsight Systems."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tilewire.timeline.errors import TraceError
from tilewire.timeline.model import Kind, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL

_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_THREAD_BITS = 24  # a global id holds the thread in its low bits, and the process above them


def read_nsys(path: Path, builder: Builder) -> None:
    builder.format = "nsys"
    try:
        # `immutable` also keeps SQLite from taking locks or making journal files beside the user's.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            database.execute("PRAGMA writable_schema = ON")  # despite its name: open a truncated file
            _Export(database, builder).read()
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise TraceError(f"the SQLite file is truncated or damaged ({error}); export it again") from None


class _Export:
    def __init__(self, database: sqlite3.Connection, builder: Builder) -> None:
        self._database, self._builder = database, builder
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self._tables = {str(name) for (name,) in tables}
        self._strings: dict[Any, str] = {}

    def read(self) -> None:
        if any(table.startswith("rocpd_") for table in self._tables):
            raise TraceError("this is a rocpd database; convert it with `rocpd convert -i FILE -f csv`")
        if not self._tables & {"StringIds", _KERNELS}:
            raise TraceError("this SQLite file is not an Nsight Systems export")
        self._read_device_work()
        self._read_host_work()

    def _read_device_work(self) -> None:
        builder = self._builder
        shared = ("start", "end", "deviceId", "streamId", "globalPid", "correlationId")
        for table, kind in ((_KERNELS, None), ("CUPTI_ACTIVITY_KIND_MEMCPY", Kind.COPY)):
            rows = self._select(table, *shared, "demangledName", "shortName")
            for start, end, device, stream, process, correlation, full_name, short_name in rows:
                builder.add(
                    as_label(device) or 0,
                    "memory copy" if kind else self._string(full_name) or self._string(short_name),
                    as_int(start),
                    as_int(end),
                    kind=kind,
                    stream=as_label(stream),
                    process=_split_id(process)[0],
                    correlation=as_int(correlation),
                )
        for device, model in self._select("TARGET_INFO_GPU", "id", "name"):
            builder.identities[as_label(device)] = Identity(as_label(device), model=str(model or "") or None)

    def _read_host_work(self) -> None:
        hosts = self._builder.hosts
        shared = ("start", "end", "globalTid")
        calls = self._select("CUPTI_ACTIVITY_KIND_RUNTIME", *shared, "nameId", "correlationId")
        for start, end, global_id, name_id, correlation in calls:
            name = self._string(name_id).partition("_v")[0]  # cudaLaunchKernel_v7000
            if TELLING_CALL.search(name):
                process, thread = _split_id(global_id)
                hosts[process].call(name, as_int(start), as_int(end), thread, as_int(correlation))
        for start, end, global_id, text, text_id in self._select("NVTX_EVENTS", *shared, "text", "textId"):
            if (name := str(text or self._string(text_id))).startswith(STEP_PREFIX):
                hosts[_split_id(global_id)[0]].step(name, as_int(start), as_int(end))

    def _select(self, table: str, *columns: str) -> Iterator[tuple[Any, ...]]:
        """Rows, with NULL for columns that this version lacks. An export has no table for what never ran."""
        if table not in self._tables:
            return
        present = {column[1] for column in self._database.execute(f"PRAGMA table_info({table})")}
        selected = ", ".join(f'"{column}"' if column in present else "NULL" for column in columns)
        try:
            yield from self._database.execute(f"SELECT {selected} FROM {table}")
        except sqlite3.DatabaseError:
            self._builder.notes.add_cut(f"the file is truncated or damaged, and rows of {table} are lost")

    def _string(self, key: Any) -> str:
        # Looked up one by one: the table also holds every log line and NVTX text of the run.
        if key is None or "StringIds" not in self._tables:
            return ""
        if key not in self._strings:
            try:
                row = self._database.execute("SELECT value FROM StringIds WHERE id = ?", (key,)).fetchone()
            except sqlite3.DatabaseError:
                self._builder.notes.add("the file is truncated or damaged, and names are lost")
                row = None
            self._strings[key] = str(row[0]) if row else ""
        return self._strings[key]


def _split_id(global_id: Any) -> tuple[int, int]:
    return divmod(as_int(global_id) or 0, 1 << _THREAD_BITS)
