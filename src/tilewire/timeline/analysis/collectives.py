"""The figures of each process group and kind of collective on one device."""

from collections import defaultdict

import numpy as np

from tilewire.timeline.analysis.figures import Breakdown
from tilewire.timeline.intervals import Ints
from tilewire.timeline.kernel_names import operation_of
from tilewire.timeline.model import MISSING, NOBODY, Collective, Device, Group, Json, Spans, cover

# How often each byte crosses a rank's link, as nccl-tests has it. Each pass spares the rank's own share.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "gather": 1, "scatter": 1}
_WHOLE_MESSAGE = ("broadcast", "reduce", "send", "recv", "send_recv")


def by_collective(device: Device, time: Breakdown) -> list[Json]:
    """A row for each group and operation, the most exposed first."""
    parts: defaultdict[tuple[Group | None, str], list[Ints]] = defaultdict(list)
    for collective, name, rows in device.comm_series():
        operation, group, _ = collective or Collective(operation_of(name))
        parts[group, operation].append(rows)
    table = [_row(*key, device.spans[np.concatenate(rows)], time) for key, rows in parts.items()]
    return sorted(table, key=lambda row: (-row["exposed_ns"], row["group"] or "", row["operation"]))


def _row(group: Group | None, operation: str, spans: Spans, time: Breakdown) -> Json:
    running, sized = cover(spans), spans[spans["bytes"] != MISSING]
    size = sum(sized["bytes"].tolist()) if len(sized) else None
    # A rank that waits for another moves nothing, so its wait says nothing about the link.
    moving = sum((sized["end"] - sized["start"] - sized["wait"]).tolist())
    factor = _bus_factor(operation, group.size if group else None)
    return {
        "group": group and group.name,
        "group_description": group and group.description,
        "group_size": group and group.size,
        "operation": operation,
        "count": len(spans),
        "comm_ns": running.length,
        "exposed_ns": (running - time.compute).length,
        "wait_ns": sum(spans["wait"].tolist()) if (spans["straggler"] != NOBODY).any() else None,
        "bytes": size,
        "bus_gbps": round(size * factor / moving, 4) if size and factor and moving else None,
    }


def _bus_factor(operation: str, ranks: int | None) -> float | None:
    if operation in _WHOLE_MESSAGE:
        return 1
    return _PASSES[operation] * (ranks - 1) / ranks if operation in _PASSES and ranks and ranks > 1 else None
