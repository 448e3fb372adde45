"""Collects what a reader finds, in flat integer arrays, and turns it into devices."""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tilewire.text import Notes
from tilewire.timeline.intervals import group_by
from tilewire.timeline.kernel_names import kind_of
from tilewire.timeline.model import (
    MISSING,
    SPAN,
    SPAN_FIELDS,
    TILE_TRACE,
    Device,
    Kind,
    Label,
    Spans,
    natural_order,
)
from tilewire.timeline.readers.host import Host
from tilewire.timeline.times import MICROSECONDS, TIME_LIMIT_NS

NO_TIMESTAMP = "kernels with no usable timestamp, left out"
_UNNAMED = "(unnamed)"
_BY_NAME = -1
_HOUR_NS = 3600 * 10**9

# A span as `add` stores it. `finish` turns it into a `SPAN` in place, which needs these last three fields.
_AS_ADDED = np.dtype([(field, np.int64) for field in (*SPAN_FIELDS[:-3], "correlation", "process", "device")])

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class ReadOptions:
    pattern: re.Pattern[str] | None = None
    unit: int | None = None
    comm: tuple[re.Pattern[str], ...] = ()
    fused: tuple[re.Pattern[str], ...] = ()


@dataclass(frozen=True)
class Identity:
    """Which device a span ran on."""

    id: Label = 0
    rank: int | None = None
    model: str | None = None


class Interner(dict[T, int], Generic[T]):
    """Numbers its keys in order of first use."""

    def __init__(self) -> None:
        self.keys_by_number: list[T] = []

    def __missing__(self, key: T) -> int:
        self[key] = len(self)
        self.keys_by_number.append(key)
        return self[key]


class Builder:
    """One file's spans. A reader calls `add` for each, and fills in the attributes when it learns them."""

    def __init__(self, file: str, options: ReadOptions) -> None:
        self.file, self.options = file, options
        self.notes = Notes()
        self.format = ""
        self.epoch = 0
        self.identities: dict[Hashable, Identity] = {}
        """By the key given to `add`. A key that is not here is the device's id."""
        self.hosts: defaultdict[int, Host] = defaultdict(Host)
        """By process."""
        self._rows = array("q")
        self._names = Interner[str]()
        self._labels = Interner[Label]()
        self._devices = Interner[Hashable]()

    def add(
        self,
        device: Hashable,
        name: str,
        start: int | None,
        end: int | None = None,
        *,
        duration: int | None = None,
        kind: Kind | None = None,
        stream: Label = None,
        thread: Label = None,
        iteration: int | None = None,
        process: int = 0,
        correlation: int | None = None,
        line: int | None = None,
    ) -> None:
        """Add a span with an end, a duration or both. With no `kind`, its name decides."""
        if start is not None and end is None and duration is not None:
            end = start + duration
        if start is None or end is None:
            self.notes.count(NO_TIMESTAMP, line)
            return
        if duration is None:
            duration = end - start
        if end < start or duration < 0:
            self.notes.count("kernels that end before they start, left out", line)
        elif start <= -TIME_LIMIT_NS or end >= TIME_LIMIT_NS or duration >= 2 * TIME_LIMIT_NS:
            self.notes.count("kernels with a time out of range (is the unit right?), left out", line)
        else:
            self._rows.extend((
                start, end, duration, _BY_NAME if kind is None else kind,
                self._names[name], self._labels[stream], self._labels[thread],
                MISSING if iteration is None else iteration,
                MISSING if correlation is None else correlation, process, self._devices[device],
            ))  # fmt: skip

    def default_unit(self) -> int:
        """The unit of times that state none."""
        if self.options.unit is not None:
            return self.options.unit
        self.notes.add("times with no unit were read as microseconds; --unit says otherwise")
        return MICROSECONDS

    def device_keys(self) -> list[Hashable]:
        return list(self._devices)

    def finish(self) -> list[Device]:
        """The devices that ran a kernel, in order of rank and id."""
        spans = np.frombuffer(self._rows, SPAN)
        names = Interner[str]()
        tidy = [names[_tidy(name)] for name in self._names]
        spans["name"] = np.array(tidy, np.int64)[spans["name"]]
        if _UNNAMED in names:
            self.notes.add(f"kernels with no name are listed as {_UNNAMED}")
        self._classify(spans, list(names))
        keep = (spans["kind"] != Kind.OTHER) & self._has_timestamp(spans)
        kernel_starts = spans["start"][keep & (spans["kind"] <= Kind.FUSED)]
        if not len(kernel_starts):
            return []

        process, device = (spans.view(_AS_ADDED)[field].copy() for field in ("process", "device"))
        spans["wait"] = spans["straggler"] = 0
        for number, rows in group_by(process).items():
            self.hosts[number].annotate(spans, rows, self._labels)
        syncs = {number: host.syncs(names) for number, host in self.hosts.items()}

        order = np.flatnonzero(keep)[np.argsort(spans["start"][keep], kind="stable")]
        rows_by_device = group_by(device[order])
        name_list, label_list, origin = list(names), list(self._labels), int(kernel_starts.min())
        devices = []
        for key in dict.fromkeys([*self._devices, *self.identities]):
            rows = order[rows_by_device.get(self._devices[key], order[:0])]
            # In a tile trace, a rank that only waited is worth showing.
            if self.format != TILE_TRACE and not (spans["kind"][rows] <= Kind.FUSED).any():
                continue
            who = self.identities.get(key) or Identity(key if isinstance(key, int | str) else 0)
            own_syncs = np.concatenate([spans[:0], *(syncs[number] for number in group_by(process[rows]))])
            devices.append(Device(
                self.file, self.format, who.rank, who.id, who.model, spans[rows], own_syncs,
                name_list, label_list, origin, self.epoch,
            ))  # fmt: skip
        return sorted(devices, key=lambda device: (natural_order(device.rank), natural_order(device.id)))

    def _classify(self, spans: Spans, names: list[str]) -> None:
        by_name = np.array([kind_of(name) for name in names], np.int64)[spans["name"]]
        spans["kind"] = np.where(spans["kind"] == _BY_NAME, by_name, spans["kind"])
        for kind, patterns in ((Kind.COMM, self.options.comm), (Kind.FUSED, self.options.fused)):
            named = np.array([any(pattern.search(name) for pattern in patterns) for name in names], bool)
            spans["kind"][named[spans["name"]] & (spans["kind"] <= Kind.FUSED)] = kind

    def _has_timestamp(self, spans: Spans) -> np.ndarray:
        # Profilers write 0 for a time that they failed to get. It is a real time only near other spans.
        stamped: np.ndarray = spans["start"] != 0
        if not stamped.any() or spans["start"][stamped].min() < _HOUR_NS:
            return np.ones_like(stamped)
        self.notes.count(NO_TIMESTAMP, times=int((~stamped & (spans["kind"] <= Kind.FUSED)).sum()))
        return stamped


def _tidy(name: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ").strip() or _UNNAMED
