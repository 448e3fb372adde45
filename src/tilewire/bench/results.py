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
from tilewire.bench.options import Options
from tilewire.text import inert

SCHEMA = 2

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


def load(path: str | Path) -> list[Result]:
    """The results in a JSON file of this release or an earlier one, with today's keys."""
    try:
        stored = json.loads(Path(path).read_text())
        results = stored if isinstance(stored, list) else [stored]
        if not all(isinstance(result, dict) for result in results):
            raise ValueError("it holds neither a result nor a list of results")
        return [_upgraded(result) for result in results]
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _upgraded(result: Result) -> Result:
    schema = result.get("schema", SCHEMA)  # a script may keep records of its own among the results
    if schema not in (1, SCHEMA):
        raise ValueError(f"it has schema {schema!r}, and this tilewire reads 1 and {SCHEMA}")
    return _from_schema_1(result) if schema == 1 else result


def _from_schema_1(old: Result) -> Result:
    """Its baseline was always the vendor's GEMM. Nothing was timed with ours, so those figures are null."""
    relative = [key for key in ("unfused_ms", "speedup", "overlap_efficiency") if key in old]
    new = old | {"schema": SCHEMA} | {f"vendor_{key}": old[key] for key in relative}
    return new | dict.fromkeys([*relative, "comm_hidden"]) if "vendor_gemm_ms" in old else new


def _as_csv(results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for result in results for key in result)))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in result.items()} for result in results)
    return text.getvalue()


def _cell(value: object) -> object:
    return inert("; ".join(value.splitlines())) if isinstance(value, str) else value
