"""Compares ranks: who waited for whom, where that waiting began, and which rank is the slowest."""

from collections import defaultdict

import numpy as np

from tilewire.timeline.analysis.matching import Matched, Matching
from tilewire.timeline.intervals import Ints
from tilewire.timeline.model import COMPUTING, NOBODY, PLACE, Device, Json

_NO_COMPUTE = "they show no waiting in collectives, and no compute"
_UNSEEN_ORIGIN = "most of the waiting began in collectives that could not be matched"


def mark_waits(devices: list[Device], matching: Matching) -> None:
    """Set `wait`, `straggler`, `inherited` and `culprit` on every collective that was matched.

    The last rank to join may have been late because it was waiting elsewhere. Whatever it waited since
    the group last met, with no compute to hide it, is passed on to the rank at which that wait began.
    """
    for group in matching.matched:
        for member, rows, waits in zip(group.members, group.rows, group.waits, strict=True):
            spans = devices[member].spans
            spans["wait"][rows], spans["straggler"][rows] = waits, group.last
    if not matching.matched:
        return
    stalls = [_stalls(device, matching.unmatched.get(index, [])) for index, device in enumerate(devices)]
    for group, column, since, row in _late_after_stalling(devices, matching.matched, stalls):
        straggler = int(group.last[column])
        spans = devices[straggler].spans
        between = spans[since:row]
        # A wait that went on beside this collective held it up only until it started.
        stalled = np.minimum(stalls[straggler][since:row], spans["start"][row] - between["start"])
        passed_on = np.minimum(between["inherited"], stalled)
        origins = np.append(between["straggler"], between["culprit"]) - NOBODY
        by_origin = np.bincount(origins, np.append(stalled - passed_on, passed_on))
        culprit = int(by_origin.argmax()) + NOBODY
        for member, own, wait in zip(
            group.members, group.rows[:, column], group.waits[:, column], strict=True
        ):
            if member != culprit:  # a rank that is waiting now does not wait for itself
                spans = devices[member].spans
                spans["inherited"][own], spans["culprit"][own] = min(wait, stalled.sum()), culprit


def _stalls(device: Device, unmatched: list[Ints]) -> Ints:
    """For each span, how long its wait held the device up. An unmatched collective may be all wait.

    A wait moves the collective's end, so it costs time as far as the collective is exposed, in any part.
    """
    starts, ends = device.spans["start"], device.spans["end"]
    exposed = ends - starts - device.cover(*COMPUTING).within(starts, ends)
    stalls: Ints = np.minimum(device.spans["wait"], exposed)
    for rows in unmatched:
        stalls[rows] = exposed[rows]
    return stalls


def _late_after_stalling(
    devices: list[Device], groups: list[Matched], stalls: list[Ints]
) -> list[tuple[Matched, int, int, int]]:
    """The collectives whose last rank had stalled since the group last met, causes before effects.

    Each comes with the range of that rank's spans from the last meeting up to the collective.
    """
    memberships = defaultdict(list)
    for group in groups:
        everyone = set(group.members)
        for member, rows in zip(group.members, group.rows, strict=True):
            memberships[member].append((everyone, rows))
    stalled_before = [np.append(0, np.cumsum(each)) for each in stalls]
    clocks = _job_clocks(groups)
    found = []
    for group in groups:
        has_waits = group.waits.any(axis=0)
        for member, rows in zip(group.members, group.rows, strict=True):
            columns = np.flatnonzero(has_waits & (group.last == member))
            meetings = [own for everyone, own in memberships[member] if everyone.issuperset(group.members)]
            met = np.sort(np.concatenate([[-1], *meetings]))
            late = rows[columns]
            since = met[np.searchsorted(met, late) - 1] + 1
            times = devices[member].spans["start"][late] - devices[member].origin - clocks[member]
            for i in np.flatnonzero(stalled_before[member][late] > stalled_before[member][since]):
                found.append((int(times[i]), group, int(columns[i]), int(since[i]), int(late[i])))
    return [entry[1:] for entry in sorted(found, key=lambda entry: entry[0])]


def _job_clocks(groups: list[Matched]) -> dict[int, int]:
    """How far each device's clock is ahead of one that all the groups connected to it share."""
    clocks: dict[int, int] = {}
    pending = list(groups)
    while pending:
        linked = (i for i, group in enumerate(pending) if not clocks.keys().isdisjoint(group.members))
        group = pending.pop(next(linked, 0))
        leads = dict(zip(group.members, group.clocks.tolist(), strict=True))
        base = next((clocks[member] - lead for member, lead in leads.items() if member in clocks), 0)
        clocks = {member: base + lead for member, lead in leads.items()} | clocks
    return clocks


def slowest_rank(devices: list[Device], chosen: list[Device], matching: Matching) -> Json | None:
    """The rank at which most waiting began. If no rank waited, the one that computed longest."""
    if len(chosen) < 2:
        return None
    direct, caused = np.zeros((2, len(devices) + 1), np.int64)  # the last place is NOBODY's
    for device in chosen:
        spans = device.spans
        np.add.at(direct, spans["straggler"], spans["wait"])
        np.add.at(caused, spans["straggler"], spans["wait"] - spans["inherited"])
        np.add.at(caused, spans["culprit"], spans["inherited"])
    index = int(caused.argmax())
    if index == len(devices):
        return _nobody(_UNSEEN_ORIGIN)
    doubt = "; ".join(matching.doubts) or None
    if doubt and (not caused.any() or _is_mostly_unmatched(devices, matching)):
        return _nobody(doubt)
    if caused.any():
        times = int(direct[index]), int(caused[index])
        return _verdict(devices[index].place, "kept_others_waiting", *times, reason=doubt)
    compute, slowest = max(((d.cover(*COMPUTING).length, d) for d in chosen), key=lambda pair: pair[0])
    return _verdict(slowest.place, "most_compute", compute) if compute else _nobody(_NO_COMPUTE)


def _is_mostly_unmatched(devices: list[Device], matching: Matching) -> bool:
    def time(member: int, rows: Ints) -> float:
        return float(devices[member].spans["duration"][rows].sum(dtype=float))

    matched = sum(time(*own) for g in matching.matched for own in zip(g.members, g.rows, strict=True))
    return matched < sum(time(member, rows) for member, each in matching.unmatched.items() for rows in each)


def _verdict(place: Json, basis: str, time: int, caused: int = 0, reason: str | None = None) -> Json:
    return place | {"basis": basis, "time_ns": time, "caused_ns": caused, "reason": reason}


def _nobody(reason: str) -> Json:
    return _verdict(dict.fromkeys(PLACE), "unknown", 0, reason=reason)
