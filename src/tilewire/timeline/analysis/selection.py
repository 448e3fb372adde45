"""The filters: by name, device, stream, profiler step and time."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tilewire.text import printable
from tilewire.timeline.errors import TraceError
from tilewire.timeline.model import MISSING, Device, Label, Spans, is_kernel, listing
from tilewire.timeline.times import TIME_LIMIT_NS, format_time


@dataclass(frozen=True)
class Selection:
    """A span stays if it passes every filter that is set, by matching any of that filter's values."""

    names: tuple[re.Pattern[str], ...]
    devices: frozenset[Label]
    streams: frozenset[Label]
    steps: frozenset[int]
    start: int | None
    """Nanoseconds after the file's first kernel, as is `end`."""
    end: int | None

    def choose(self, devices: list[Device], what: str = "kernel") -> list[tuple[Device, Device]]:
        """Each device that keeps a kernel, whole and filtered. It is an error if none does."""
        chosen = [(device, part) for device in devices if (part := self._apply(device))]
        if not chosen:
            raise self._nothing_left(devices, what)
        return chosen

    def _apply(self, device: Device) -> Device | None:
        """The device with only the chosen spans, or None if the filters leave it no kernel."""
        if self.devices and device.id not in self.devices:
            return None
        spans = device.spans
        if self.names:
            wanted = [any(regex.search(name) for regex in self.names) for name in device.names]
            spans = spans[np.array(wanted, bool)[spans["name"]]]
        if self.streams:
            spans = spans[np.array([label in self.streams for label in device.labels], bool)[spans["stream"]]]
        if self.steps:
            spans = spans[np.isin(spans["iteration"], list(self.steps))]
        if self.start is not None or self.end is not None:
            start = min(device.origin + (self.start or 0), TIME_LIMIT_NS)
            end = TIME_LIMIT_NS if self.end is None else min(device.origin + self.end, TIME_LIMIT_NS)
            spans = _clipped(spans, start, end)
        if spans is device.spans:
            return device
        return dataclasses.replace(device, spans=spans) if is_kernel(spans).any() else None

    def _nothing_left(self, devices: list[Device], what: str) -> TraceError:
        """An error that says what there was to choose from."""
        kernels = [(device, device.kernels) for device in devices]
        facts = []
        if self.devices:
            facts.append(_listing("devices", (device.id for device in devices)))
        if self.streams:
            streams = (device.labels[i] for device, spans in kernels for i in set(spans["stream"].tolist()))
            facts.append(_listing("streams", streams))
        if self.steps:
            steps = (step for _, spans in kernels for step in set(spans["iteration"].tolist()) - {MISSING})
            facts.append(_listing("steps", steps))
        if self.start is not None or self.end is not None:
            last = max(int(spans["end"].max(initial=d.origin)) - d.origin for d, spans in kernels)
            facts.append(f"the last kernel ends at {format_time(last)}")
        if self.names:
            facts.append(f"names must match {' or '.join(repr(regex.pattern) for regex in self.names)}")
        return TraceError(printable(f"no {what} passes the filters ({'; '.join(facts)})"))


def _clipped(spans: Spans, start: int, end: int) -> Spans:
    """Spans that cross an edge of the window are cut at it."""
    spans = spans[(spans["start"] < end) & ((spans["end"] > start) | (spans["start"] >= start))]
    is_cut = (spans["start"] < start) | (spans["end"] > end)
    joined = spans["start"] + spans["wait"]
    for edge in ("start", "end"):
        spans[edge] = spans[edge].clip(start, end)
    spans["duration"] = np.where(is_cut, spans["end"] - spans["start"], spans["duration"])
    spans["wait"] = joined.clip(spans["start"], spans["end"]) - spans["start"]
    spans["inherited"] = np.minimum(spans["inherited"], spans["wait"])
    spans["bytes"][is_cut] = MISSING  # nothing says how many of them moved inside the window
    return spans


def _listing(what: str, values: Iterable[Label]) -> str:
    return f"{what} present: {listing(values)}"
