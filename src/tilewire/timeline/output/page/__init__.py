"""The self-contained HTML page: a template, a style sheet and scripts, with the data inlined as JSON."""

import base64
import hashlib
import json
import string
from pathlib import Path

import numpy as np

from tilewire.timeline.intervals import Ints, group_by
from tilewire.timeline.model import MISSING, PLACE, Device, Interner, Json, Kind, Spans
from tilewire.timeline.output import comparison, wording
from tilewire.timeline.output.layout import marks, rows, zero_times

_SCRIPTS = ("times.js", "timeline.js", "search.js", "tables.js", "page.js")
_NAME_PAIRS_LISTED = 200
_STRETCHES = {"exposed_stretches": "exposed", "idle_stretches": "idle"}


def html_text(report: Json, devices: list[Device]) -> str:
    """`report` must give each stretch its cause."""
    entries, slowest, compared = report["devices"], report["slowest_rank"], report.get("comparison")
    names = Interner[str]()
    is_slowest = [slowest is not None and all(e[key] == slowest[key] for key in PLACE) for e in entries]
    data = {
        "warnings": [w for w in report["warnings"] if not _is_in_verdict(w, slowest)],
        "slowest": slowest and {"text": wording.slowest(slowest), "device": [*is_slowest, True].index(True)},
        "overview": slowest and _overview(entries),
        "collectives": slowest and _table(wording.collectives(entries, None), names),
        "comparison": compared
        and {
            "text": comparison.verdict(compared),
            "tables": [_table(table, names) for table in comparison.tables(compared, None)],
        },
        "devices": [
            _device(*each, names) for each in zip(entries, devices, zero_times(devices), strict=True)
        ],
        "names": list(names),
        "shortNames": list(map(wording.short, names)),
    }
    script = "".join(map(_asset, _SCRIPTS))
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _is_in_verdict(warning: str, slowest: Json | None) -> bool:
    return bool(slowest and slowest["reason"] and warning.endswith(slowest["reason"]))


def _overview(entries: list[Json]) -> Json:
    return vars(wording.overview(entries)) | {
        "values": [list(wording.overview_figures(entry).values()) for entry in entries],
        "bars": [[entry[f"{key}_ns"] for key in ("compute", "exposed_comm", "idle")] for entry in entries],
    }


def _table(table: wording.Table, names: Interner[str]) -> Json:
    """A cell that holds a kernel's name becomes the name's number: ranks repeat their long names."""
    cells: list[list[str | int]] = []
    for row, kernels in zip(table.rows, table.names or [[]] * len(table.rows), strict=True):
        waiting = list(kernels)
        cells.append(list(row))
        for index, column in enumerate(table.columns):
            if waiting and column in wording.NAME_COLUMNS:
                cells[-1][index] = names[waiting.pop(0)]
    return vars(table) | {"rows": cells, "names": None}


def _device(entry: Json, device: Device, zero: int, names: Interner[str]) -> Json:
    numbers = np.array([names[name] for name in device.names], np.int64)
    # A row each: on one row, the marks would blend into one another when zoomed out.
    mark_rows = [
        {"title": title, "series": [{"kind": kind, **_times(cover.starts, cover.ends, zero)}]}
        for kind, title, cover in marks(device)
    ]
    span_rows = [
        {
            "title": title,
            "series": [_series(spans[own], zero, numbers) for own in group_by(spans["kind"]).values()],
        }
        for title, spans in rows(device)
    ]
    stretch_tables = [
        _table(wording.stretches(entry, key), names)
        | {"stretches": [_stretch(row, kind, zero, names) for row in entry[key]]}
        for key, kind in _STRETCHES.items()
    ]
    return {
        "title": wording.heading(entry),
        "verdict": f"{wording.verdict(entry)} {wording.saving(entry)}",
        "rows": mark_rows + span_rows,
        "tables": [
            _table(wording.breakdown(entry), names),
            _table(wording.collectives([entry], None), names),
            *stretch_tables,
            _table(wording.kernels(entry, None), names),
            _table(wording.name_pairs(entry, _NAME_PAIRS_LISTED), names),
        ],
    }


def _stretch(row: Json, kind: str, zero: int, names: Interner[str]) -> Json:
    start, end = row["start_ns"] - zero, row["end_ns"] - zero
    return {"kind": kind, "start": start, "end": end, "name": names[row["kernel"]], "why": row["evidence"]}


def _series(spans: Spans, zero: int, numbers: Ints) -> Json:
    series = {"kind": Kind(spans["kind"][0]).word, "names": numbers[spans["name"]].tolist()}
    if (spans["iteration"] != MISSING).any():
        series["steps"] = [None if step == MISSING else step for step in spans["iteration"].tolist()]
    return series | _times(spans["start"], spans["end"], zero)


def _times(starts: Ints, ends: Ints, zero: int) -> Json:
    # Differences are short to print, and offsets from `zero` fit JavaScript's 53 bits, unlike Unix times.
    return {"gaps": np.diff(starts, prepend=zero).tolist(), "lengths": (ends - starts).tolist()}
