"""What every reader produces and every report consumes: devices, each with a table of spans."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewire.timeline.intervals import Cover

Label = int | str | None
"""The name of a device, stream or thread: a number where the file gives one."""

MISSING = -(1 << 63)
TILE_TRACE = "tile-trace"
PERFETTO_EXPORT = "overlap-export"


class Kind(IntEnum):
    """What a span does. The first three are kernels."""

    COMPUTE = 0
    COMM = 1
    FUSED = 2
    COPY = 3
    WAIT = 4
    OTHER = 5  # fills, barriers and the like, which no figure counts

    @property
    def word(self) -> str:
        return self.name.lower()


SPAN_FIELDS = (
    "start",
    "end",
    "duration",  # as the file printed it, which can be finer than end - start
    "kind",
    "name",  # index into Device.names
    "stream",  # index into Device.labels
    "thread",  # likewise
    "iteration",  # the profiler step or logged iteration, or MISSING
    "launch",  # when the host began the call that launched it, or MISSING
    "wait",  # how long a collective ran before the last rank joined it
    "straggler",  # where wait > 0, that rank's index among all devices
)
SPAN = np.dtype([(field, np.int64) for field in SPAN_FIELDS])
Spans = NDArray[np.void]


@dataclass(frozen=True, eq=False)
class Device:
    """One device of one file."""

    file: str
    format: str
    rank: int | None
    id: Label
    model: str | None
    spans: Spans
    """Sorted by start."""
    syncs: Spans
    """Calls in which the host waited for the device. Only `start`, `end` and `name` are set."""
    names: list[str]
    labels: list[Label]
    origin: int
    """When the file's first kernel starts, on any device and before any filter."""
    epoch: int
    """The Unix time of the file's time 0, where it says; else 0."""

    @property
    def kernels(self) -> Spans:
        return self.spans[self.spans["kind"] <= Kind.FUSED]

    @property
    def title(self) -> str:
        return title(self.rank, self.id)

    def of_kind(self, *kinds: Kind) -> Spans:
        return self.spans[np.isin(self.spans["kind"], kinds)]

    def cover(self, *kinds: Kind) -> Cover:
        return cover(self.of_kind(*kinds))


def cover(spans: Spans, at_least: int = 1) -> Cover:
    return Cover.of(spans["start"], spans["end"], at_least)


def title(rank: int | None, device: Label) -> str:
    return f"device {device}" if rank is None else f"rank {rank}, device {device}"


def as_label(value: Any) -> Label:
    """A stream, thread or device id in one spelling: 7, 7.0, "7", "stream 7" and "Agent 7" are all 7."""
    if value is None or type(value) is int:
        return value
    text = str(value).strip()
    number = re.fullmatch(r"(?i)(?:(?:stream|agent|thread) #?)?(-?[0-9]{1,20})(?:[.,]0*)?", text)
    return int(number[1]) if number else text or None


def as_int(value: Any) -> int | None:
    """A count or id that fits in a span's field, however it is spelled."""
    label = value if type(value) is int else as_label(value)
    return label if isinstance(label, int) and abs(label) < -MISSING else None


def natural_order(value: object) -> list[tuple[int, str]]:
    """A sort key that puts rank-2 before rank-10."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"([0-9]{1,30})|([^0-9]+)", str(value))]
