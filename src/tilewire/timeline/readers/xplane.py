"""The `xplane.pb` of JAX and XLA. Its schema is tsl/profiler/protobuf/xplane.proto in openxla/xla."""

from collections.abc import Iterator
from typing import Any

from tilewire.timeline.readers.builder import Builder
from tilewire.timeline.readers.chrome import ChromeTrace, Event
from tilewire.timeline.readers.protobuf import first_fields, message_classes, text

MESSAGES = message_classes({
    "XPlane": {
        "name": (2, "bytes"), "lines": (3, "repeated XLine"), "event_metadata": (4, "repeated Entry"),
        "stat_metadata": (5, "repeated Entry"), "stats": (6, "repeated XStat"),
    },
    "XLine": {"name": (2, "bytes"), "timestamp_ns": (3, "int64"), "events": (4, "repeated XEvent")},
    "XEvent": {
        "metadata_id": (1, "int64"), "offset_ps": (2, "int64"), "duration_ps": (3, "int64"),
        "stats": (4, "repeated XStat"),
    },
    "XStat": {
        "metadata_id": (1, "int64"), "uint64_value": (3, "uint64"), "int64_value": (4, "int64"),
        "str_value": (5, "bytes"), "ref_value": (7, "uint64"),
    },
    "Entry": {"key": (1, "int64"), "value": (2, "Metadata")},
    "Metadata": {"name": (2, "bytes")},
})  # fmt: skip

_AFTER_PLANES = b"\x12\x1a\x22"  # the tags of errors, warnings and host names
_TELLING_STATS = ("correlation_id", "step_num", "hlo_op")


def read_xplane(chunks: Iterator[bytes], builder: Builder) -> None:
    """A plane is a process of the Chrome trace that XLA would make of it, and a line is a thread."""
    chrome = ChromeTrace(builder)
    for pid, plane in enumerate(first_fields(chunks, MESSAGES["XPlane"], builder.notes, then=_AFTER_PLANES)):
        stat_names = _names(plane.stat_metadata)
        for stat in plane.stats:
            if stat_names.get(stat.metadata_id) == "profile_start_time":
                chrome.set_header("baseTimeNanoseconds", _value(stat, stat_names))
        chrome.read(_events(plane, pid, stat_names))
    chrome.finish()


def _events(plane: Any, pid: int, stat_names: dict[int, str]) -> Iterator[Event]:
    is_host = plane.name.startswith(b"/host:")
    yield Event.of("M", pid, None, "process_name", args={"name": text(plane.name)})
    names = _names(plane.event_metadata)
    telling = {key: name for key, name in stat_names.items() if name in _TELLING_STATS}
    for tid, line in enumerate(plane.lines):
        if not is_host and not line.name.startswith(b"Stream"):
            continue
        yield Event.of("M", pid, tid, "thread_name", args={"name": text(line.name)})
        for event in line.events:
            name = names.get(event.metadata_id, "")
            args = {
                telling[s.metadata_id]: _value(s, stat_names) for s in event.stats if s.metadata_id in telling
            }
            if not is_host or args or "Synchronize" in name:
                start, end = event.offset_ps // 1000, (event.offset_ps + event.duration_ps) // 1000
                yield Event.of("X", pid, tid, name, line.timestamp_ns + start, dur=end - start, args=args)


def _names(metadata: Any) -> dict[int, str]:
    return {entry.key: text(entry.value.name) for entry in metadata}


def _value(stat: Any, stat_names: dict[int, str]) -> int | str | None:
    if stat.HasField("ref_value"):
        return stat_names.get(stat.ref_value)
    return text(stat.str_value) or int(stat.uint64_value or stat.int64_value)
