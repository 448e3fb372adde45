"""Compares ranks: who waited for whom, and which is the slowest."""

import numpy as np

from tilewire.timeline.intervals import Ints, group_by
from tilewire.timeline.model import TILE_TRACE, Device, Json, Kind


def mark_waits(devices: list[Device]) -> None:
    """Set `wait` and `straggler` on every collective that can be followed across all devices.

    The k-th run of a communication kernel is taken as the same collective on each device, if all ran it
    equally often. Clocks on different hosts disagree, but a collective ends on all ranks at about the same
    moment: each clock is shifted by the median difference of those ends. A run counts only if, on the
    shifted clocks, all ranks are inside it at some instant, and they leave closer together than they came.
    """
    if not _are_one_job(devices):
        return
    runs = [_collectives(device) for device in devices]
    common = [
        name for name, rows in runs[0].items() if all(len(run.get(name, ())) == len(rows) for run in runs)
    ]
    if not common:
        return
    rows = [np.concatenate([run[name] for name in common]) for run in runs]
    starts, ends = (
        np.stack([device.spans[edge][own] - device.origin for device, own in zip(devices, rows, strict=True)])
        for edge in ("start", "end")
    )
    shift = np.sort(ends - ends[0], axis=1)[:, [ends.shape[1] // 2]]
    starts, ends = starts - shift, ends - shift
    last_arrival = starts.max(axis=0)
    is_joint = (last_arrival < ends.min(axis=0)) & (np.ptp(ends, axis=0) <= np.ptp(starts, axis=0) // 2)
    waits = np.where(is_joint, last_arrival - starts, 0)
    stragglers = starts.argmax(axis=0)
    for device, own, wait in zip(devices, rows, waits, strict=True):
        device.spans["wait"][own] = wait
        device.spans["straggler"][own] = stragglers


def _are_one_job(devices: list[Device]) -> bool:
    """Two entries for the same rank and device are two runs. A tile trace records its waits itself."""
    places = {(device.rank, device.id, device.process) for device in devices}
    return len(places) == len(devices) > 1 and all(device.format != TILE_TRACE for device in devices)


def _collectives(device: Device) -> dict[str, Ints]:
    comm = np.flatnonzero(device.spans["kind"] == Kind.COMM)
    return {device.names[name]: comm[rows] for name, rows in group_by(device.spans["name"][comm]).items()}


def slowest_rank(devices: list[Device], chosen: list[Device], entries: list[Json]) -> Json | None:
    """The rank that the others waited for longest; without such evidence, the one that computed longest."""
    if len(chosen) < 2:
        return None
    delays = np.zeros(len(devices), np.int64)
    for device in chosen:
        np.add.at(delays, device.spans["straggler"], device.spans["wait"])
    if delays.any():
        slowest, basis, amount = devices[delays.argmax()], "kept_others_waiting", int(delays.max())
    else:
        index = max(range(len(chosen)), key=lambda i: entries[i]["compute_ns"])
        slowest, basis, amount = chosen[index], "most_compute", entries[index]["compute_ns"]
    return slowest.place | {"basis": basis, "time_ns": amount}
