"""Results as they are stored: flat objects, in JSON or CSV."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewire._files import replace_text
from tilewire.bench._options import Options
from tilewire.text import inert

SCHEMA = 1

Result = dict[str, Any]


def blank_result(options: Options) -> Result:
    """The keys that every result has, even a failed run's."""
    return {"schema": SCHEMA, **dataclasses.asdict(options), "success": None, "error": None, "warnings": ""}


def failed(result: Result) -> bool:
    return result["success"] is False


def require_writable(option: str, path: str) -> None:
    """Found out now, and not after the measurements."""
    target = Path(os.path.realpath(path))
    if path.endswith(("/", "/.")) or target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"cannot write --{option} {path!r}: give a file in a folder that exists")
    if not any(os.access(place, os.W_OK) for place in (path, target.parent)):
        raise ValueError(f"cannot write --{option} {path!r}: no permission")


def save(path: str, results: Sequence[Result], *, as_list: bool) -> None:
    """Replace the file in one step, so that an interrupted sweep keeps the rows before."""
    if Path(path).suffix.lower() == ".csv":
        text = _as_csv(results)
    else:
        text = json.dumps(results if as_list else results[0], indent=2) + "\n"
    replace_text(Path(path), text)


def _as_csv(results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for result in results for key in result)))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in result.items()} for result in results)
    return text.getvalue()


def _cell(value: object) -> object:
    return inert("; ".join(value.splitlines())) if isinstance(value, str) else value
