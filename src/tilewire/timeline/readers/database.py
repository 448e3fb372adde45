"""A profiler's SQLite file, opened read-only, whose tables vary with the version and may be cut short."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewire.text import Notes
from tilewire.timeline.errors import TraceError


class Database:
    def __init__(self, connection: sqlite3.Connection, notes: Notes) -> None:
        self._connection, self._notes = connection, notes
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
        self.tables = {str(name) for (name,) in tables}
        self._strings: dict[tuple[str, Any], str] = {}

    def select(self, table: str, *columns: str) -> Iterator[tuple[Any, ...]]:
        """Rows, with NULL for columns that this version lacks. `a|b` is whichever of the two it has.

        A file need not have a table for what never ran. The names given here are ours, never the file's.
        """
        if table not in self.tables:
            return
        try:
            present = {column[1] for column in self._connection.execute(f"PRAGMA table_info({table})")}
            selected = ", ".join(
                next((f'"{name}"' for name in column.split("|") if name in present), "NULL")
                for column in columns
            )
            yield from self._connection.execute(f"SELECT {selected} FROM {table}")
        except sqlite3.DatabaseError:
            self._notes.add_cut(f"the file is truncated or damaged, and rows of {table} are lost")

    def string(self, table: str, column: str, key: Any) -> str:
        """Looked up one by one: a table of strings also holds every log line and argument of the run."""
        if key is None or table not in self.tables:
            return ""
        if (table, key) not in self._strings:
            try:
                row = self._connection.execute(
                    f"SELECT {column} FROM {table} WHERE id = ?", (key,)
                ).fetchone()
            except sqlite3.DatabaseError:
                self._notes.add("the file is truncated or damaged, and names are lost")
                row = None
            self._strings[table, key] = str(row[0]) if row else ""
        return self._strings[table, key]


@contextlib.contextmanager
def open_database(path: Path, notes: Notes) -> Iterator[Database]:
    # `immutable` also keeps SQLite from taking locks or making journal files beside the user's.
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.execute("PRAGMA writable_schema = ON")  # despite its name: open a truncated file
            yield Database(connection, notes)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise TraceError(f"the SQLite file is truncated or damaged ({error}); export it again") from None
