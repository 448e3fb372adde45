"""The report as CSV, and the timeline as a Chrome trace for Perfetto."""

import csv
import io
import json
from collections.abc import Iterator

from tilewire.text import inert
from tilewire.timeline.model import MISSING, PERFETTO_EXPORT, Device, Json, Kind, title
from tilewire.timeline.output.layout import marks, rows, zero_times
from tilewire.timeline.times import format_microseconds

_PLACE = ("file", "rank", "device")
_KERNEL_COLUMNS = (
    *("name", "kind", "count", "total_ns", "mean_ns", "min_ns", "max_ns"),
    *("p50_ns", "p90_ns", "p99_ns", "overlapped_ns"),
)
_SIDE = ("name", "thread", "stream", "iteration", "start_ns", "end_ns")
_PAIR_COLUMNS = (*(f"{side}_{key}" for side in "ab" for key in _SIDE), "overlap_ns", "pct_of_a", "pct_of_b")


def csv_text(entries: list[Json]) -> str:
    has_pairs = "pairs" in entries[0]
    columns = (*_PLACE, *(_PAIR_COLUMNS if has_pairs else _KERNEL_COLUMNS), "process")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for entry in entries:
        place = {key: entry[key] for key in (*_PLACE, "process")}
        for row in map(_flat_pair, entry["pairs"]) if has_pairs else entry["by_kernel"]:
            cells = place | row
            writer.writerow(inert(cells[column]) for column in columns)
    return text.getvalue()


def _flat_pair(pair: Json) -> Json:
    return pair | {f"{side}_{key}": pair[side][key] for side in "ab" for key in _SIDE}


def perfetto_text(devices: list[Device]) -> str:
    events = (
        event
        for pid, (device, zero) in enumerate(zip(devices, zero_times(devices), strict=True), start=1)
        for event in _device_events(device, pid, zero)
    )
    header = json.dumps({"tilewire": {"format": PERFETTO_EXPORT, "version": 1}, "displayTimeUnit": "ns"})
    return header[:-1] + ', "traceEvents": [\n' + ",\n".join(events) + "\n]}\n"


def _device_events(device: Device, pid: int, zero: int) -> Iterator[str]:
    def metadata(what: str, tid: int, name: str) -> str:
        return json.dumps({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})

    def span(tid: int, name: str, category: str, start: int, end: int, args: Json) -> str:
        fields = json.dumps({"ph": "X", "name": name, "cat": category, "pid": pid, "tid": tid, "args": args})
        ts, dur = format_microseconds(start - zero), format_microseconds(end - start)
        return f'{fields[:-1]}, "ts": {ts}, "dur": {dur}}}'

    yield metadata("process_name", 0, f"{title(device.place)} ({device.file})")
    marked = marks(device)
    for tid, (_, label, cover) in enumerate(marked, start=1):
        yield metadata("thread_name", tid, label)
        for start, end in zip(cover.starts.tolist(), cover.ends.tolist(), strict=True):
            yield span(tid, label, "mark", start, end, {})
    # Perfetto drops a slice that crosses another on its track, so such kernels get tracks of their own.
    for tid, (label, spans) in enumerate(rows(device), start=len(marked) + 1):
        yield metadata("thread_name", tid, label)
        for name, kind, start, end, step in spans[["name", "kind", "start", "end", "iteration"]].tolist():
            args = {} if step == MISSING else {"iteration": step}
            yield span(tid, device.names[name], Kind(kind).word, start, end, args)
