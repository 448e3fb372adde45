"""Writing the files that users keep."""

from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """In one step, so that an interruption leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
