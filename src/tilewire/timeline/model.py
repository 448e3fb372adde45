"""What every reader produces and every report consumes: devices, each with a table of spans."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewire.timeline.intervals import Cover, Ints, group_by

Json = dict[str, Any]
Label = int | str | None
"""The name of a device, stream or thread: a number where the file gives one."""

T = TypeVar("T", bound=Hashable)

MISSING = -(1 << 63)
NOBODY = -1
PLACE = ("file", "rank", "device", "process")
TILE_TRACE = "tile-trace"
PERFETTO_EXPORT = "overlap-export"


class Kind(IntEnum):
    """What a span does. The first four are kernels."""

    COMPUTE = 0
    COMM = 1
    FUSED = 2
    GRAPH = 3  # a whole replay, recorded without the kernels in it
    COPY = 4
    WAIT = 5
    OTHER = 6  # fills, barriers and the like, which no figure counts

    @property
    def word(self) -> str:
        return self.name.lower()


COMPUTING = (Kind.COMPUTE, Kind.FUSED, Kind.GRAPH)
"""The kinds that can hide communication."""


class Group(NamedTuple):
    """A process group or communicator. Every member's trace gives the same."""

    name: str
    description: str | None = None
    size: int | None = None
    ranks: tuple[int, ...] | None = None


class Collective(NamedTuple):
    """What a communication kernel does, where the trace says."""

    operation: str
    group: Group | None = None
    peer: int | None = None
    """The other rank of a send or a receive."""


SPAN = np.dtype(
    [
        ("start", np.int64),
        ("end", np.int64),
        ("duration", np.int64),  # as the file printed it, which can be finer than end - start
        ("iteration", np.int64),  # the profiler step or logged iteration, or MISSING
        ("launch", np.int64),  # when the host began the call that launched it, or MISSING
        ("bytes", np.int64),  # a collective's size as nccl-tests counts it, or MISSING
        ("sequence", np.int64),  # a collective's number in its group, or MISSING
        ("wait", np.int64),  # how long a collective ran before the last rank joined it
        ("inherited", np.int64),  # how much of that wait is due to the last rank's own waiting
        ("straggler", np.int32),  # the last rank's index among all devices, or NOBODY if not matched
        ("culprit", np.int32),  # where inherited > 0, the rank at which that waiting began, or NOBODY
        ("kind", np.int32),
        ("name", np.int32),  # index into Device.names
        ("stream", np.int32),  # index into Device.labels
        ("thread", np.int32),  # likewise
        ("collective", np.int32),  # index into Device.collectives
    ],
    align=True,
)
Spans = NDArray[np.void]


@dataclass(frozen=True, eq=False)
class Device:
    """One device of one file."""

    file: str
    format: str
    rank: int | None
    id: Label
    process: Label
    """Set only where several processes in the file have a device with this id."""
    model: str | None
    spans: Spans
    """Sorted by start."""
    syncs: Spans
    """Calls in which the host waited for the device. Only `start`, `end` and `name` are set."""
    names: list[str]
    labels: list[Label]
    collectives: list[Collective | None]
    origin: int
    """When the file's first kernel starts, on any device and before any filter."""
    epoch: int
    """The Unix time of the file's time 0, where it says; else 0."""
    shares_clock: bool
    """Whether one profiler timed all the devices in the file."""
    world_size: int | None

    @property
    def kernels(self) -> Spans:
        return self._where(is_kernel(self.spans))

    @property
    def place(self) -> Json:
        """The keys by which a report names a device."""
        return dict(zip(PLACE, (self.file, self.rank, self.id, self.process), strict=True))

    def of_kind(self, *kinds: Kind) -> Spans:
        return self._where(np.isin(self.spans["kind"], kinds))

    def cover(self, *kinds: Kind) -> Cover:
        return cover(self.of_kind(*kinds))

    def comm_series(self) -> Iterator[tuple[Collective | None, str, Ints]]:
        """The rows of the communication kernels, for each collective and name."""
        comm = np.flatnonzero(self.spans["kind"] == Kind.COMM)
        keys = self.spans["collective"][comm].astype(np.int64) * len(self.names) + self.spans["name"][comm]
        for key, rows in group_by(keys).items():
            collective, name = divmod(key, len(self.names))
            yield self.collectives[collective], self.names[name], comm[rows]

    def _where(self, wanted: NDArray[np.bool_]) -> Spans:
        """Only to be read: it may be `spans` itself."""
        return self.spans if wanted.all() else self.spans[wanted]


class Interner(dict[T, int], Generic[T]):
    """Numbers its keys in order of first use."""

    def __init__(self) -> None:
        self.keys_by_number: list[T] = []

    def __missing__(self, key: T) -> int:
        self[key] = len(self)
        self.keys_by_number.append(key)
        return self[key]


def is_kernel(spans: Spans) -> NDArray[np.bool_]:
    kernel: NDArray[np.bool_] = spans["kind"] <= Kind.GRAPH
    return kernel


def cover(spans: Spans, at_least: int = 1) -> Cover:
    return Cover.of(spans["start"], spans["end"], at_least)


def title(place: Json) -> str:
    return ", ".join(f"{key} {place[key]}" for key in ("rank", "process", "device") if place[key] is not None)


def titles(places: list[Json]) -> list[str]:
    """With their files, if nothing else tells the devices apart."""
    plain = list(map(title, places))
    return plain if len(set(plain)) == len(plain) else [f"{title(p)} in {p['file']}" for p in places]


def as_label(value: Any) -> Label:
    """A stream, thread or device id in one spelling: 7, 7.0, "7", "stream 7" and "Agent 7" are all 7."""
    if value is None or type(value) is int:
        return value
    text = str(value).strip()
    number = re.fullmatch(r"(?i)(?:(?:stream|agent|thread)[ -]#?)?(-?[0-9]{1,20})(?:[.,]0*)?", text)
    return int(number[1]) if number else text or None


def as_int(value: Any) -> int | None:
    """A count or id that fits in a span's field, however it is spelled."""
    label = value if type(value) is int else as_label(value)
    return label if isinstance(label, int) and abs(label) < -MISSING else None


def listing(values: Iterable[Label], most: int = 12) -> str:
    known = sorted(set(values) - {None}, key=natural_order)
    return (", ".join(map(str, known[:most])) or "none") + (", ..." if len(known) > most else "")


def natural_order(value: object) -> list[tuple[int, str]]:
    """A sort key that puts rank-2 before rank-10."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"([0-9]{1,30})|([^0-9]+)", str(value))]
