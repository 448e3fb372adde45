"""A `.pftrace`. rocprofv3's categories say what a slice is; other writers' are read like a Chrome trace."""

import re
from collections.abc import Iterator
from typing import Any

from tilewire.timeline.model import Interner, Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.chrome import ChromeTrace, Event
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL
from tilewire.timeline.readers.perfetto_packets import Packets, Slice
from tilewire.timeline.readers.protobuf import text

_ROCPROF_CATEGORY = re.compile(r"(?:rocm_)?(kernel_dispatch|memory_copy|hip_api|marker_api)")
_MAX_TRACK_DEPTH = 32


def read_perfetto(chunks: Iterator[bytes], builder: Builder) -> None:
    packets, chrome, rocprof = Packets(builder), ChromeTrace(builder), _Rocprof(builder)
    places: dict[int, tuple[Label, Label]] = {}
    for span in packets.slices(chunks):
        if span.track not in places:
            places[span.track], names = _describe(span.track, packets.tracks, len(places))
            chrome.read(names)
        pid, tid = places[span.track]
        if category := _ROCPROF_CATEGORY.fullmatch(span.category):
            rocprof.add(category[1], span, pid, tid)
        else:
            fields = {"cat": span.category, "dur": span.end - span.start, "args": span.args}
            chrome.read([Event.of("X", pid, tid, span.name, span.start, **fields)])
    if rocprof.has_kernels:
        builder.shares_clock = rocprof.is_one_process
    else:
        chrome.finish()
    builder.format = "perfetto"


def _describe(uuid: int, tracks: dict[int, Any], number: int) -> tuple[tuple[Label, Label], list[Event]]:
    """A track's process and thread, and their names. Where it has no process, its topmost parent is one."""
    line: list[Any] = []
    while uuid in tracks and len(line) < _MAX_TRACK_DEPTH:
        line.append(tracks[uuid])
        if not (uuid := line[-1].parent_uuid):
            break
    names = [text(t.name or t.static_name or t.thread.thread_name or t.process.process_name) for t in line]
    pid: Label = next(filter(None, (track.process.pid or track.thread.pid for track in line)), None)
    if pid is None:
        pid = names[-1] or line[-1].uuid if len(line) > 1 else 0
    # A process may hold a track for each GPU, with the streams under it.
    if len(line) > 2 and names[-2] and not line[-2].HasField("thread"):
        pid, names = f"{pid} {names[-2]}", names[:-1]
    tid = line[0].thread.tid if line and line[0].HasField("thread") else number
    events = [Event.of("M", pid, tid, "thread_name", args={"name": names[0]})] if names and names[0] else []
    if len(names) > 1 and names[-1]:
        events.append(Event.of("M", pid, None, "process_name", args={"name": names[-1]}))
    return (pid, tid), events


class _Rocprof:
    def __init__(self, builder: Builder) -> None:
        self._builder, self.has_kernels = builder, False
        self._processes = Interner[Label]()

    @property
    def is_one_process(self) -> bool:
        return len(self._processes) == 1

    def add(self, category: str, span: Slice, pid: Label, tid: Label) -> None:
        builder, args, process = self._builder, span.args, self._processes[pid]
        thread, correlation = as_int(args.get("tid")), as_int(args.get("corr_id"))
        if category == "marker_api":
            if span.name.startswith(STEP_PREFIX):
                builder.hosts[process].step(span.name, span.start, span.end)
        elif category == "hip_api":
            if TELLING_CALL.search(span.name):
                builder.hosts[process].call(span.name, span.start, span.end, thread, correlation)
        else:
            is_copy = category == "memory_copy"
            self.has_kernels |= not is_copy
            key = "agent" if not is_copy else "dst_agent" if "HOST_TO" in span.name else "src_agent"
            agent = as_label(args.get(key)) or 0
            builder.identities[pid, agent] = Identity(agent, process=pid)
            builder.add(
                (pid, agent),
                span.name,
                span.start,
                span.end,
                kind=Kind.COPY if is_copy else None,
                stream=None if is_copy else as_label(args.get("queue", tid)),
                thread=thread,
                process=process,
                correlation=correlation,
            )
