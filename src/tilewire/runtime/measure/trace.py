# mypy: allow-untyped-defs
"""Recording the spans of every rank's kernels, and writing them as one Chrome trace."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from tilewire._files import replace_text
from tilewire.language import barrier, layout
from tilewire.language.target import clock
from tilewire.runtime.measure.group import Group
from tilewire.runtime.settings import whole_number

FORMAT_VERSION = 1

SPAN = np.dtype([("start", "i8"), ("end", "i8"), ("program_and_kind", "i8"), ("tile", "i8"), ("name", "S16")])
_KINDS = ("compute", "comm", "wait")


@triton.jit
def tilewire_local_read_clock(now, peers):
    barrier(peers)
    tl.store(now, clock())


@dataclass
class Recording:
    spans: np.ndarray  # of SPAN; any further fields become the events' arguments
    dropped: int
    origin: int  # this rank's clock as all ranks left a barrier


def read_clock_together(world: Group) -> int:
    """This rank's clock as all ranks leave a barrier. Collective."""
    now = torch.zeros(1, dtype=torch.int64, device=world.device)
    world._launch_uncounted(tilewire_local_read_clock, now, world._launcher.table)
    return int(now)


@contextmanager
def record_trace(world: Group, path: str | os.PathLike[str], capacity: int) -> Iterator[None]:
    launcher, table, target = world._launcher, world._launcher.table, Path(path)
    capacity = whole_number("capacity", capacity, 1)
    if launcher.peers is not table:
        raise ValueError("world.trace is already recording; traces do not nest")
    if not target.parent.is_dir() or target.is_dir():
        raise ValueError(f"cannot write a trace to {str(target)!r}: give a file in a folder that exists")
    buffer = torch.zeros(capacity, layout.SPAN_WORDS.value, dtype=torch.int64, device=world.device)
    world._sync_and_gather("barrier()", None)
    table[layout.TRACE_END.value], table[layout.SPANS.value] = buffer.data_ptr() + buffer.nbytes, -capacity
    origin = read_clock_together(world)
    launcher.peers = table.view(torch.uint64)
    try:
        yield
    finally:
        launcher.peers = table
        launcher.device.synchronize()
        begun = capacity + int(table[layout.SPANS.value])
        table[layout.SPANS.value] = 0  # no room, for graphs that were captured meanwhile
    spans = buffer[:begun].cpu().numpy().view(SPAN).ravel()
    own = Recording(spans[spans["end"] != 0], max(0, begun - capacity), origin)
    recordings = world._sync_and_gather("trace()", own)
    if dropped := sum(recording.dropped for recording in recordings):
        message = f"the trace's buffer was full, and {dropped} spans are missing; raise capacity={capacity}"
        warnings.warn(message, stacklevel=3)
    if world.rank == 0:
        replace_text(target, json.dumps(chrome_trace(world, dict(enumerate(recordings)))))
    world._sync_and_gather("barrier()", None)


def chrome_trace(world: Group, recordings: dict[int, Recording]) -> dict[str, Any]:
    """Of the ranks that `recordings` has."""
    hardware = world._launcher.hardware
    origins = {rank: recording.origin for rank, recording in recordings.items()}
    one_host = world.mode == "cpu" and world._launcher.size == world.size
    if one_host or hardware.ranks_per_card == world.size:  # then all read one clock
        origins = dict.fromkeys(origins, min(origins.values()))
    header = {
        "format": "tile-trace",
        "version": FORMAT_VERSION,
        "mode": world.mode,
        "link": world.link,
        "device": hardware.name,
        "world_size": world.size,
        "dropped_spans": sum(recording.dropped for recording in recordings.values()),
    }
    events = [
        event
        for rank, recording in recordings.items()
        for event in _events(rank, recording.spans, origins[rank])
    ]
    return {"tilewire": header, "displayTimeUnit": "ns", "traceEvents": events}


def _events(rank: int, spans: np.ndarray, origin: int) -> Iterator[dict[str, Any]]:
    """One lane for each program and kind, as kernels that run together number their programs alike."""
    yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    for lane in np.unique(spans["program_and_kind"]).tolist():
        label = f"program {lane // 4} {_KINDS[lane % 4]}"
        yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": lane, "args": {"name": label}}
    further = [name for name in spans.dtype.names or () if name not in (SPAN.names or ())]
    for start, end, lane, tile, name, *details in np.sort(spans, order="start").tolist():
        yield {
            "ph": "X",
            "name": name.decode(errors="ignore"),
            "cat": _KINDS[lane % 4],
            "pid": rank,
            "tid": lane,
            "ts": (start - origin) / 1000,
            "dur": (end - start) / 1000,
            "args": ({"tile": tile} if tile >= 0 else {}) | dict(zip(further, details, strict=True)),
        }
