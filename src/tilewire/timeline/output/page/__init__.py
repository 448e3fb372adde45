"""The self-contained HTML page: a template, a style sheet and two scripts, with the data inlined as JSON."""

import base64
import hashlib
import json
import string
from pathlib import Path

import numpy as np

from tilewire.timeline.intervals import Ints, group_by
from tilewire.timeline.model import MISSING, Device, Json, Kind, Spans
from tilewire.timeline.output import wording
from tilewire.timeline.output.layout import marks, rows, zero_times

_ROWS_IN_A_TABLE = 200


def html_text(report: Json, devices: list[Device]) -> str:
    entries = report["devices"]
    data = {
        "warnings": report["warnings"],
        "slowest": report["slowest_rank"] and wording.slowest(report["slowest_rank"]),
        "devices": list(map(_device, entries, devices, zero_times(devices))),
    }
    script = _asset("timeline.js") + _asset("page.js")
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _device(entry: Json, device: Device, zero: int) -> Json:
    # A row each: on one row, whichever was drawn last would hide the others when zoomed out.
    mark_rows = [
        {"title": title, "series": [{"kind": kind, **_times(cover.starts, cover.ends, zero)}]}
        for kind, title, cover in marks(device)
    ]
    span_rows = [
        {"title": title, "series": [_series(spans[own], zero) for own in group_by(spans["kind"]).values()]}
        for title, spans in rows(device)
    ]
    tables = [
        vars(wording.breakdown(entry)),
        *(
            vars(wording.stretches(entry, key))
            | {"ranges": [[row["start_ns"] - zero, row["end_ns"] - zero] for row in entry[key]]}
            for key in ("exposed_stretches", "idle_stretches")
        ),
        vars(wording.kernels(entry, _ROWS_IN_A_TABLE)),
        vars(wording.name_pairs(entry, _ROWS_IN_A_TABLE)),
    ]
    return {
        "title": wording.heading(entry),
        "verdict": wording.verdict(entry),
        "names": [wording.short(name) for name in device.names],
        "rows": mark_rows + span_rows,
        "tables": [table for table in tables if table["rows"]],
    }


def _series(spans: Spans, zero: int) -> Json:
    series = {"kind": Kind(spans["kind"][0]).word, "names": spans["name"].tolist()}
    if (spans["iteration"] != MISSING).any():
        series["steps"] = [None if step == MISSING else step for step in spans["iteration"].tolist()]
    return series | _times(spans["start"], spans["end"], zero)


def _times(starts: Ints, ends: Ints, zero: int) -> Json:
    # Differences are short to print, and offsets from `zero` fit JavaScript's 53 bits, unlike Unix times.
    return {"gaps": np.diff(starts, prepend=zero).tolist(), "lengths": (ends - starts).tolist()}
