"""The largest stretches of exposed communication and of idleness, and their causes.

A cause that is a period (a wait, a synchronisation, a late launch, a copy) must fill half of the stretch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewire.timeline.analysis.figures import Breakdown
from tilewire.timeline.model import COMPUTING, MISSING, NOBODY, Device, Json, Kind, Spans, cover
from tilewire.timeline.times import format_time

Cause = tuple[str, str]
"""A keyword for programs, and the evidence for people."""

_UNKNOWN: Cause = ("unknown", "the file has no evidence for a cause")


class _Periods:
    """Spans, indexed so that asking about one stretch does not scan them all."""

    def __init__(self, spans: Spans) -> None:
        is_sorted = (np.diff(spans["start"]) >= 0).all()  # then a second copy is spared
        self.spans = spans if is_sorted else spans[np.argsort(spans["start"], kind="stable")]
        self._cover = cover(spans)
        self._starts = self.spans["start"].copy()
        self._reach = np.maximum.accumulate(self.spans["end"])

    def longest_in(self, start: int, end: int) -> np.void:
        """The span with the most time in a stretch that some span touches."""
        near = self.spans[
            np.searchsorted(self._reach, start, side="right") : np.searchsorted(self._starts, end)
        ]
        longest: np.void = near[np.argmax(near["end"].clip(max=end) - near["start"].clip(min=start))]
        return longest

    def filling(self, start: int, end: int) -> int:
        """The time that these spans take of a stretch, if it is at least half; else 0."""
        covered = int(self._cover.within(np.array([start]), np.array([end]))[0])
        return covered if 2 * covered >= end - start else 0

    def around(self, time: int) -> tuple[np.void | None, np.void | None]:
        """The last span to start before `time`, and the first to start from it on."""
        index = int(np.searchsorted(self._starts, time))
        before = self.spans[index - 1] if index else None
        return before, self.spans[index] if index < len(self.spans) else None


@dataclass(frozen=True)
class Evidence:
    """What a device did, before any filter: leaving a kernel out of the figures does not undo it."""

    device: Device
    peers: list[str]
    compute: _Periods
    syncs: _Periods
    copies: _Periods
    joining: _Periods
    """The part of each collective before its last rank arrived."""
    waits: _Periods
    """A tile trace's. They explain only idleness: one program's wait does not slow another's transfer."""

    @staticmethod
    def of(unfiltered: Device, peers: list[str]) -> "Evidence":
        """`peers` name all devices, in the order that `straggler` counts them."""
        late = unfiltered.spans[unfiltered.spans["wait"] > 0]
        late["end"] = late["start"] + late["wait"]
        return Evidence(
            unfiltered,
            peers,
            compute=_Periods(unfiltered.of_kind(*COMPUTING)),
            syncs=_Periods(unfiltered.syncs),
            copies=_Periods(unfiltered.of_kind(Kind.COPY)),
            joining=_Periods(late),
            waits=_Periods(unfiltered.of_kind(Kind.WAIT)),
        )


_Explanation = Callable[[Evidence, int, int, np.void], Cause]


def largest_stretches(device: Device, time: Breakdown, top: int | None, evidence: Evidence | None) -> Json:
    """With `evidence`, each has a cause."""

    def describe(start: int, end: int, kernel: np.void, why: _Explanation) -> Json:
        stretch = {
            "start_ns": start,
            "end_ns": end,
            "length_ns": end - start,
            "kernel": device.names[kernel["name"]],
            "stream": device.labels[kernel["stream"]],
        }
        if evidence:
            stretch["cause"], stretch["evidence"] = why(evidence, start, end, kernel)
        return stretch

    # An exposed stretch names the kernel that fills most of it, and an idle one the kernel that ends it.
    comm, kernels = _Periods(device.of_kind(Kind.COMM)), _Periods(device.kernels)
    exposed = [describe(a, b, comm.longest_in(a, b), _why_exposed) for a, b in time.exposed_comm.longest(top)]
    idle = []
    for start, end in time.idle.longest(top):
        _, kernel = kernels.around(end)
        assert kernel is not None, "idleness lies inside the span, so a kernel ends it"
        idle.append(describe(start, end, kernel, _why_idle))
    return {"exposed_stretches": exposed, "idle_stretches": idle}


def _why_exposed(evidence: Evidence, start: int, end: int, kernel: np.void) -> Cause:
    # Waiting comes first: it makes the kernel itself long, whatever then keeps compute from hiding it.
    previous, following = evidence.compute.around(end)
    return (
        _slower_rank(evidence, start, end)
        or _shared_stream(evidence, kernel, previous if following is None else following)
        or _host_sync(evidence, start, end, following)
        or _late_launch(start, end, following, "compute kernel")
        or _UNKNOWN
    )


def _why_idle(evidence: Evidence, start: int, end: int, following: np.void) -> Cause:
    if waited := evidence.waits.filling(start, end):
        return "slower_rank", f"it waited {format_time(waited)} for a slower rank's signal"
    if copying := evidence.copies.filling(start, end):
        return "copy", f"a copy ran for {format_time(copying)} of it"
    return (
        _host_sync(evidence, start, end, following)
        or _late_launch(start, end, following, "kernel")
        or _UNKNOWN
    )


def _slower_rank(evidence: Evidence, start: int, end: int) -> Cause | None:
    if not (waited := evidence.joining.filling(start, end)):
        return None
    collective, time = evidence.joining.longest_in(start, end), format_time(waited)
    last = evidence.peers[collective["straggler"]]
    if 2 * collective["inherited"] <= collective["wait"]:
        return "slower_rank", f"it waited {time} for a slower rank: {last}"
    if collective["culprit"] == NOBODY:
        return "slower_rank", f"it waited {time} for {last}, which may itself have been waiting"
    culprit = evidence.peers[collective["culprit"]]
    return "slower_rank", f"it waited {time} for a slower rank: {culprit}, which had held up {last}"


def _shared_stream(evidence: Evidence, kernel: np.void, neighbour: np.void | None) -> Cause | None:
    stream = evidence.device.labels[kernel["stream"]]
    if neighbour is None or stream is None or neighbour["stream"] != kernel["stream"]:
        return None
    return "shared_stream", f"it shares stream {stream} with compute"


def _host_sync(evidence: Evidence, start: int, end: int, following: np.void | None) -> Cause | None:
    if not (blocked := evidence.syncs.filling(start, end)):
        return None
    call = evidence.syncs.longest_in(start, end)
    if following is not None and MISSING < following["launch"] < max(call["start"], start):
        return None  # the next kernel was queued already, so the host held nothing up
    name = evidence.device.names[call["name"]]
    return "host_sync", f"the host was synchronising for {format_time(blocked)} of it, in {name}"


def _late_launch(start: int, end: int, following: np.void | None, what: str) -> Cause | None:
    if following is None or 2 * (delay := int(following["launch"]) - start) < end - start:
        return None
    return "late_launch", f"the next {what} was launched late, {format_time(delay)} after it began"
