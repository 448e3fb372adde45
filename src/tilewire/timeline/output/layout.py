"""Places spans on rows and on one clock, for the page and for Perfetto."""

import heapq
from collections.abc import Iterator

import numpy as np

from tilewire.timeline.analysis.figures import Breakdown
from tilewire.timeline.intervals import Cover, group_by
from tilewire.timeline.model import TILE_TRACE, Device, Kind, Spans, natural_order


def zero_times(devices: list[Device]) -> list[int]:
    """For each device, the time on its own clock that is drawn at 0.

    Files that were recorded at the same time share a clock. Otherwise each starts at its first kernel.
    """
    begins = [device.epoch + device.origin for device in devices]
    ends: dict[int, int] = {}  # by beginning, which the devices of one file share
    for device, begin in zip(devices, begins, strict=True):
        end = device.epoch + int(device.spans["end"].max(initial=device.origin))
        ends[begin] = max(end, ends.get(begin, end))
    if max(begins) > min(ends.values()):
        return [device.origin for device in devices]
    return [min(begins) - device.epoch for device in devices]


def marks(device: Device) -> list[tuple[str, str, Cover]]:
    """The kind, title and extent of each thing that a timeline marks above the kernels."""
    time = Breakdown.of(device)
    every = [
        ("hidden", "hidden communication", time.overlap),
        ("exposed", "exposed communication", time.exposed_comm),
        ("concurrent", "kernels overlap", time.concurrent),
    ]
    return [mark for mark in every if mark[2].length]


def rows(device: Device) -> Iterator[tuple[str, Spans]]:
    """A title and spans that do not overlap, sorted by start: a row for each stream, or more if need be."""
    spans = device.spans
    has_stream = np.array([label is not None for label in device.labels], bool)[spans["stream"]]
    lanes = group_by(np.where(has_stream, spans["stream"], len(device.labels) + spans["thread"]))
    for key in sorted(lanes, key=lambda key: natural_order(device.labels[key % len(device.labels)])):
        lane = spans[lanes[key]]
        title = _title(device, lane)
        for members in _pack(lane):
            yield title, lane[members]


def _title(device: Device, lane: Spans) -> str:
    stream = device.labels[lane["stream"][0]]
    thread = device.labels[lane["thread"][0]]
    if device.format == TILE_TRACE:
        return str(thread or f"lane {stream}")
    if stream is not None:
        return f"stream {stream}"
    if (lane["kind"] == Kind.COPY).all():
        return "copies"
    return "kernels" if thread is None else f"thread {thread}"


def _pack(lane: Spans) -> list[list[int]]:
    """Each span goes on the first row that is free."""
    packed: list[list[int]] = []
    taken: list[tuple[int, int]] = []  # until when, which row
    free: list[int] = []
    for index, (start, end) in enumerate(lane[["start", "end"]].tolist()):
        while taken and taken[0][0] <= start:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if not free:
            free.append(len(packed))
            packed.append([])
        row = heapq.heappop(free)
        packed[row].append(index)
        heapq.heappush(taken, (end, row))
    return packed
