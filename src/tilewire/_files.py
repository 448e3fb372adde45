"""Writing the files that users keep."""

import contextlib
import os
import shutil
import sys
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """In one step where that can be done, so that an interruption leaves the old file or the new one."""
    target = Path(os.path.realpath(path))
    if descriptor := _own_output(path):  # opening it again would write over what was printed
        sys.stdout.flush()
        with open(descriptor, "w", encoding="utf-8", closefd=False) as file:
            file.write(text)
    elif is_stream(path) or not os.access(target.parent, os.W_OK):
        path.write_text(text, encoding="utf-8")
    else:
        partial = target.with_name(f".{target.name}.partial")
        with partial.open("w", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(text)
        partial.replace(target)


def is_stream(path: Path) -> bool:
    """A pipe, a device or this process's own output, where what was written cannot be taken back."""
    return (path.exists() and not path.is_file()) or bool(_own_output(path))


def _own_output(path: Path) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
