"""Finds the kernels on different devices that are one collective, and when each rank joined it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewire.timeline.intervals import Ints
from tilewire.timeline.kernel_names import operation_of
from tilewire.timeline.model import MISSING, TILE_TRACE, Collective, Device, Group, listing

_POINT_TO_POINT = ("send", "recv", "send_recv")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")  # a rank may leave these before another has joined

_MAX_DRIFT = 1e-4  # between two hosts' clocks
_RUNS_TO_FIT_DRIFT = 16
_CLOCK_ERROR_NS = 5000
_AGREEING_SHARE = 0.75
_GAPS_COMPARED = range(4, 129)
_MAX_OFFSET = 512


@dataclass(frozen=True)
class Matched:
    """The collectives of one group. A matrix has a row for each member and a column for each run."""

    members: list[int]
    """Indices of devices."""
    rows: Ints
    """Indices of those devices' spans."""
    waits: Ints
    last: Ints
    """For each collective, the device that joined it last."""
    clocks: Ints
    """For each member, how far its time since `origin` is ahead of the first member's."""


@dataclass
class Matching:
    matched: list[Matched] = field(default_factory=list)
    unmatched: defaultdict[int, list[Ints]] = field(default_factory=lambda: defaultdict(list))
    """By device, the spans that found no partner though no rank's trace is known to be missing."""
    doubts: list[str] = field(default_factory=list)
    """Why it cannot be told who waited for whom, in some collectives or in all."""


class _Party(NamedTuple):
    """Who takes part in a collective."""

    group: Group | None
    size: int | None
    is_stated: bool
    """If not, only the timing can show that all of these devices took part."""
    pair: tuple[int, int] | None = None


_Series = dict[int, Ints]
"""By device, the runs of one operation in order of start."""


def match(devices: list[Device]) -> Matching:
    matching = Matching()
    parties = _parties(devices)
    if len(devices) < 2 or not parties:
        return matching
    if not _are_one_job(devices):
        matching.doubts.append("the files are from different runs (--baseline compares two runs)")
        return matching
    incomplete, irregular = [], []
    for party, operations in parties.items():
        members = sorted({device for series in operations.values() for device in series})
        if party.size == 1:
            continue
        if _lacks_a_rank(party, members, devices):
            incomplete.append(party.group)
            continue
        matched, covered = _match_party(devices, members, operations, party)
        if matched:
            matching.matched.append(matched)
        for operation, series in operations.items():
            if operation not in covered:
                irregular.append(party.group)
                for device, rows in series.items():
                    matching.unmatched[device].append(rows)
    if incomplete:
        matching.doubts.append(f"{_naming(incomplete)} need the traces of {_absent(incomplete, devices)}")
    if irregular:
        matching.doubts.append(f"{_naming(irregular)} do not line up across the ranks")
    return matching


def _are_one_job(devices: list[Device]) -> bool:
    """Files that name no rank may each call their GPU device 0, but only if they ran at the same time."""
    places = [(device.rank, device.id, device.process) for device in devices]
    if len(set(places)) == len(places):
        return True
    if any(device.rank is not None for device in devices):
        return False
    ends = (device.epoch + int(device.spans["end"].max(initial=device.origin)) for device in devices)
    return max(device.epoch + device.origin for device in devices) < min(ends)


def _parties(devices: list[Device]) -> dict[_Party, dict[str, _Series]]:
    parts: defaultdict[tuple[_Party, str, int], list[Ints]] = defaultdict(list)
    for index, device in enumerate(devices):
        if device.format == TILE_TRACE:  # it records its waits itself
            continue
        for collective, name, rows in device.comm_series():
            parts[*_party_of(collective, name, device.rank), index].append(rows)
    parties: dict[_Party, dict[str, _Series]] = {}
    for (party, operation, index), pieces in parts.items():
        parties.setdefault(party, {}).setdefault(operation, {})[index] = np.sort(np.concatenate(pieces))
    return parties


def _party_of(collective: Collective | None, name: str, rank: int | None) -> tuple[_Party, str]:
    operation, group, peer = collective or Collective("")
    if group is None:
        return _Party(None, None, is_stated=False), name
    if operation not in _POINT_TO_POINT:
        return _Party(group, group.size, is_stated=True), operation
    if operation != "send_recv" and peer is not None and rank is not None:
        return _Party(
            group, 2, is_stated=True, pair=(rank, peer) if operation == "send" else (peer, rank)
        ), "send"
    return _Party(group, group.size, is_stated=group.size == 2), "send_recv"


def _lacks_a_rank(party: _Party, members: list[int], devices: list[Device]) -> bool:
    """The rank that is not there may be the one that all the others waited for."""
    if party.group is None:
        return len(devices) < max(device.world_size or 0 for device in devices)
    given = {device.rank for device in devices}
    if (ranks := party.pair or party.group.ranks) and None not in given:
        return not given.issuperset(ranks)
    return len(members) < (party.size or 2)


def _match_party(
    devices: list[Device], members: list[int], operations: dict[str, _Series], party: _Party
) -> tuple[Matched | None, list[str]]:
    """What could be matched, and which operations it covers."""
    if not 1 < len(members) <= (party.size or len(members)):
        return None, []
    own, is_stated = [devices[member] for member in members], party.is_stated
    paired = {
        operation: rows
        for operation, series in operations.items()
        if len(series) == len(members) and (rows := _pair_runs(own, [series[m] for m in members])) is not None
    }
    if not paired:
        return None, []
    rows = np.concatenate(list(paired.values()), axis=1)
    operation = np.repeat(np.arange(len(paired)), [each.shape[1] for each in paired.values()])
    # With no group stated, sends and receives are judged like collectives: they may be an all-to-all.
    loose = (*_ROOTED, *_POINT_TO_POINT) if is_stated else _ROOTED
    is_barrier = np.array([operation_of(name) not in loose for name in paired])[operation]
    starts, ends = (
        np.stack([device.spans[edge][at] - device.origin for device, at in zip(own, rows, strict=True)])
        for edge in ("start", "end")
    )
    # The devices of one file share their list of names.
    is_one_clock = all(device.shares_clock and device.names is own[0].names for device in own)
    ahead = np.zeros_like(ends) if is_one_clock else _clock_lead(ends, is_barrier | (not is_barrier.any()))
    starts, ends = starts - ahead, ends - ahead

    arrival, departure = starts.max(axis=0), ends.min(axis=0)
    leave_together = np.ptp(ends, axis=0) <= np.ptp(starts, axis=0) // 2
    is_joint = (arrival < departure) & (leave_together | (is_barrier & is_stated))
    if is_stated:  # then only the pairing can be wrong, and it is if ranks leave before others join
        weight, agrees = is_barrier.astype(np.int64), arrival < departure + _CLOCK_ERROR_NS
    else:
        weight, agrees = is_barrier * np.maximum(np.ptp(starts, axis=0), np.ptp(ends, axis=0)), is_joint
    if is_stated or is_one_clock:
        is_sound = np.bincount(operation, weight * agrees) >= _AGREEING_SHARE * np.bincount(operation, weight)
    else:  # clocks that were fitted to the wrong partners would make any one operation look sound
        is_sound = np.full(len(paired), weight[agrees].sum() >= _AGREEING_SHARE * weight.sum())
    if not (kept := is_sound[operation]).any():
        return None, []
    waits, last = np.where(is_joint, arrival - starts, 0), np.array(members)[starts.argmax(axis=0)]
    matched = Matched(members, rows[:, kept], waits[:, kept], last[kept], ahead[:, 0])
    return matched, [name for name, sound in zip(paired, is_sound, strict=True) if sound]


def _pair_runs(devices: list[Device], runs: list[Ints]) -> Ints | None:
    """A column for each run that all devices recorded. Profilers may start and stop at different runs."""
    numbers = [device.spans["sequence"][rows] for device, rows in zip(devices, runs, strict=True)]
    if not all(each.min() > MISSING and len(np.unique(each)) == len(each) for each in numbers):
        gaps = [np.diff(device.spans["end"][rows]) for device, rows in zip(devices, runs, strict=True)]
        offsets = [0, *(_offset(gaps[0], other) for other in gaps[1:])]
        if None in offsets and len(set(map(len, runs))) > 1:
            return None
        numbers = [np.arange(len(rows)) - (offset or 0) for rows, offset in zip(runs, offsets, strict=True)]
    distinct, counts = np.unique(np.concatenate(numbers), return_counts=True)
    if not len(common := distinct[counts == len(runs)]):
        return None
    found = (np.intersect1d(each, common, return_indices=True)[1] for each in numbers)
    return np.stack([rows[at] for rows, at in zip(runs, found, strict=True)])


def _offset(gaps: Ints, others: Ints) -> int | None:
    """How many more runs `others` has at its start, if the gaps between their ends fit in only one way."""
    width = min(len(gaps) // 2, len(others) // 2, _GAPS_COMPARED[-1])
    if width not in _GAPS_COMPARED:
        return None
    at = (min(len(gaps), len(others)) - width) // 2
    first = max(at - _MAX_OFFSET, 0)
    windows = np.lib.stride_tricks.sliding_window_view(others[first : at + _MAX_OFFSET + width], width)
    misfit = np.abs(windows - gaps[at : at + width]).mean(axis=1)
    best, second = np.partition(misfit, 1)[:2]
    return first + int(misfit.argmin()) - at if 4 * best < second else None


def _clock_lead(ends: Ints, usable: NDArray[np.bool_]) -> Ints:
    """How far each clock is ahead of the first, at each collective: it ends on all ranks at once."""
    order = np.flatnonzero(usable)[np.argsort(ends[0, usable])]
    lead, drift = ends - ends[0], np.zeros_like(ends)
    if len(order) >= _RUNS_TO_FIT_DRIFT:
        early, late = np.array_split(order, 2)
        gained = np.median(lead[:, late], axis=1) - np.median(lead[:, early], axis=1)
        rate = gained / max(np.median(ends[0, late]) - np.median(ends[0, early]), 1)
        drift = np.outer(rate.clip(-_MAX_DRIFT, _MAX_DRIFT), ends[0]).round().astype(np.int64)
    fitted: Ints = np.sort((lead - drift)[:, order], axis=1)[:, [len(order) // 2]] + drift
    return fitted


def _naming(groups: Iterable[Group | None]) -> str:
    groups = set(groups)
    names = {group.name for group in groups if group}
    named = [f"of {'groups' if len(names) > 1 else 'group'} {listing(names)}"] if names else []
    return f"the collectives {' and those '.join(named + ['with no stated group'] * (None in groups))}"


def _absent(groups: list[Group | None], devices: list[Device]) -> str:
    given = {device.rank for device in devices}
    if None in given or not all(group and group.ranks for group in groups):
        size = max(device.world_size or 0 for device in devices)
        return f"all {size} ranks, not {len(devices)}" if size > len(devices) else "more ranks"
    absent = {rank for group in groups if group for rank in group.ranks or ()} - given
    return f"{'ranks' if len(absent) > 1 else 'rank'} {listing(absent)} too"
