"""Collects what a reader finds, in flat integer arrays, and turns it into devices."""

import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewire.text import Notes
from tilewire.timeline.intervals import Ints, group_by
from tilewire.timeline.kernel_names import kind_of
from tilewire.timeline.model import (
    MISSING,
    NOBODY,
    SPAN,
    TILE_TRACE,
    Collective,
    Device,
    Interner,
    Kind,
    Label,
    Spans,
    is_kernel,
    natural_order,
)
from tilewire.timeline.readers.host import Host
from tilewire.timeline.times import TIME_LIMIT_NS

NO_TIMESTAMP = "kernels with no usable timestamp, left out"
_UNNAMED = "(unnamed)"
_BY_NAME = -1
_HOUR_NS = 3600 * 10**9

# A span as `add` stores it. `launch` holds a correlation id until the host replaces it with a time.
_KEPT_FIELDS = ("start", "end", "duration", "kind", "name", "stream", "thread", "iteration", "launch")
_AS_ADDED = np.dtype([(field, np.int64) for field in (*_KEPT_FIELDS, "process", "device")])


@dataclass(frozen=True)
class ReadOptions:
    pattern: re.Pattern[str] | None = None
    unit: int | None = None
    decimal_mark: str | None = None
    comm: tuple[re.Pattern[str], ...] = ()
    fused: tuple[re.Pattern[str], ...] = ()


@dataclass(frozen=True)
class Identity:
    """Which device a span ran on. Spans are one device's if they agree in all but the model."""

    id: Label = 0
    rank: int | None = None
    model: str | None = field(default=None, compare=False)
    process: Label = None
    """Set unless the id is known to mean the same GPU in every process."""


class Transfer(NamedTuple):
    """A trace's own evidence that a kernel communicates."""

    collective: Collective
    bytes: int | None = None
    sequence: int | None = None


class Builder:
    """One file's spans. A reader calls `add` for each, and fills in the attributes when it learns them."""

    def __init__(self, file: str, options: ReadOptions) -> None:
        self.file, self.options = file, options
        self.notes = Notes()
        self.format = ""
        self.epoch = 0
        self.lost_records = False
        """Whether something that may have been a kernel could not be read."""
        self.shares_clock = False
        self.world_size: int | None = None
        self.identities: dict[Hashable, Identity] = {}
        """By the key given to `add`. A key that is not here is the device's id."""
        self.hosts: defaultdict[int, Host] = defaultdict(Host)
        """By process."""
        self._rows = array("q")
        self._names = Interner[str]()
        self._labels = Interner[Label]()
        self._devices = Interner[Hashable]()
        self._transfers = array("q")  # row, collective, bytes, sequence
        self._collectives = Interner[Collective]()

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
        transfer: Transfer | None = None,
        line: int | None = None,
    ) -> None:
        """Add a span with an end, a duration or both. With no `kind`, its name decides."""
        if start is not None and end is None and duration is not None:
            end = start + duration
        if start is None or end is None:
            self.lose(NO_TIMESTAMP, line)
            return
        if duration is None:
            duration = end - start
        if end < start or duration < 0:
            self.lose("kernels that end before they start, left out", line)
        elif start <= -TIME_LIMIT_NS or end >= TIME_LIMIT_NS or duration >= 2 * TIME_LIMIT_NS:
            self.lose("kernels with a time out of range (is the unit right?), left out", line)
        else:
            if transfer:
                self._add_transfer(transfer)
            self._rows.extend((
                start, end, duration, _BY_NAME if kind is None else kind,
                self._names[name], self._labels[stream], self._labels[thread],
                MISSING if iteration is None else iteration,
                MISSING if correlation is None else correlation, process, self._devices[device],
            ))  # fmt: skip

    def lose(self, message: str, line: int | None = None, *, times: int = 1) -> None:
        """Note records that are left out, and that may have been kernels."""
        self.lost_records |= times > 0
        self.notes.count(message, line, times=times)

    def amend_collectives(self, amend: Callable[[Collective], Collective]) -> None:
        """For what a file says about its groups only after their kernels."""
        self._collectives.keys_by_number[:] = map(amend, self._collectives.keys_by_number)

    def finish(self) -> list[Device]:
        """The devices that ran a kernel, in order of rank and id."""
        added = np.frombuffer(self._rows, _AS_ADDED)
        names = Interner[str]()
        tidy = [names[_tidy(name)] for name in self._names]
        added["name"] = np.array(tidy, np.int64)[added["name"]]
        if _UNNAMED in names:
            self.notes.add(f"kernels with no name are listed as {_UNNAMED}")
        self._classify(added, list(names))
        keep = (added["kind"] != Kind.OTHER) & self._has_timestamp(added)
        if not (keep & is_kernel(added)).any():
            return []
        origin = int(added["start"][keep & is_kernel(added)].min())
        for number, rows in group_by(added["process"]).items():
            self.hosts[number].annotate(added, rows, self._labels)
        syncs = {host: host.syncs(names) for host in self.hosts.values()}

        rows_by_device = self._rows_by_device(added, np.flatnonzero(keep))
        namesakes = Counter((who.rank, who.id) for who in rows_by_device)
        name_list, label_list = list(names), list(self._labels)
        collectives = [None, *self._collectives.keys_by_number]
        devices = []
        for who, rows in rows_by_device.items():
            hosts = dict.fromkeys(self.hosts[number] for number in group_by(added["process"][rows]))
            devices.append(Device(
                self.file, self.format, who.rank, who.id,
                who.process if namesakes[who.rank, who.id] > 1 else None, who.model,
                self._spans(added, rows), np.concatenate([np.zeros(0, SPAN), *map(syncs.__getitem__, hosts)]),
                name_list, label_list, collectives, origin, self.epoch, self.shares_clock, self.world_size,
            ))  # fmt: skip
        return sorted(devices, key=lambda d: [natural_order(part) for part in (d.rank, d.id, d.process)])

    def _add_transfer(self, transfer: Transfer) -> None:
        row = len(self._rows) // (_AS_ADDED.itemsize // self._rows.itemsize)
        counts = (MISSING if n is None or not 0 <= n < -MISSING else n for n in transfer[1:])
        self._transfers.extend((row, 1 + self._collectives[transfer.collective], *counts))

    def _transfer_table(self) -> Ints:
        return np.frombuffer(self._transfers, np.int64).reshape(-1, 4)

    def _rows_by_device(self, added: Spans, kept: Ints) -> dict[Identity, Ints]:
        """Each device's rows, in order of start."""
        identities = Interner[Identity]()
        numbers = [
            identities[self.identities.get(key) or Identity(key if isinstance(key, int | str) else 0)]
            for key in dict.fromkeys([*self._devices, *self.identities])
        ]
        order = kept[np.argsort(added["start"][kept], kind="stable")]
        own = group_by(np.array(numbers)[added["device"][order]])
        rows = {who: order[own.get(number, order[:0])] for who, number in identities.items()}
        # In a tile trace, a rank that only waited is worth showing.
        kernels = is_kernel(added)
        return {who: rows[who] for who in rows if self.format == TILE_TRACE or kernels[rows[who]].any()}

    def _spans(self, added: Spans, rows: Ints) -> Spans:
        spans = np.zeros(len(rows), SPAN)
        for name in _KEPT_FIELDS:
            spans[name] = added[name][rows]
        spans["bytes"] = spans["sequence"] = MISSING
        spans["straggler"] = spans["culprit"] = NOBODY
        if len(transfers := self._transfer_table()):
            found = transfers[np.searchsorted(transfers[:, 0], rows).clip(max=len(transfers) - 1)]
            has_one = found[:, 0] == rows
            for column, name in enumerate(("collective", "bytes", "sequence"), start=1):
                spans[name][has_one] = found[has_one, column]
        return spans

    def _classify(self, added: Spans, names: list[str]) -> None:
        """The caller's patterns count for most, then the trace's own evidence, then the name."""
        kinds = added["kind"]
        by_name = np.array([kind_of(name) for name in names], np.int64)[added["name"]]
        kinds[:] = np.where(kinds == _BY_NAME, by_name, kinds)
        transfers = self._transfer_table()[:, 0]
        kinds[transfers[kinds[transfers] == Kind.COMPUTE]] = Kind.COMM
        for kind, patterns in ((Kind.COMM, self.options.comm), (Kind.FUSED, self.options.fused)):
            named = np.array([any(pattern.search(name) for pattern in patterns) for name in names], bool)
            kinds[named[added["name"]] & is_kernel(added)] = kind

    def _has_timestamp(self, spans: Spans) -> np.ndarray:
        # Profilers write 0 for a time that they failed to get. It is a real time only near other spans.
        stamped: np.ndarray = spans["start"] != 0
        if not stamped.any() or spans["start"][stamped].min() < _HOUR_NS:
            return np.ones_like(stamped)
        self.notes.count(NO_TIMESTAMP, times=int((~stamped & is_kernel(spans)).sum()))
        return stamped


def _tidy(name: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ").strip() or _UNNAMED
