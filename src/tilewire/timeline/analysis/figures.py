"""The figures of one device. Their meaning is in docs/overlap.md."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilewire.timeline.intervals import Cover, count_pairs, group_by, max_concurrency
from tilewire.timeline.model import COMPUTING, Device, Json, Kind, cover

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Breakdown:
    """Where a device's time went."""

    span: Cover
    busy: Cover
    compute: Cover
    comm: Cover
    overlap: Cover
    exposed_comm: Cover
    idle: Cover
    concurrent: Cover
    """Two or more kernels of any kind."""

    @staticmethod
    def of(device: Device) -> "Breakdown":
        kernels = device.kernels
        span = Cover.of(kernels["start"][:1], np.sort(kernels["end"])[-1:])
        busy, compute, comm = cover(kernels), device.cover(*COMPUTING), device.cover(Kind.COMM)
        return Breakdown(
            span, busy, compute, comm, comm & compute, comm - compute, span - busy, cover(kernels, at_least=2)
        )

    @property
    def max_saving(self) -> int:
        """Communication can hide only behind compute that hides none yet."""
        return min(self.compute.length, self.comm.length) - self.overlap.length


def percent(part: int, whole: int) -> float | None:
    return float(round(Fraction(100 * part, whole), 4)) if whole else None


def totals(device: Device, time: Breakdown) -> Json:
    kernels, copies = device.kernels, device.cover(Kind.COPY)
    return {
        **device.place,
        "format": device.format,
        "device_name": device.model,
        "kernels": len(kernels),
        "comm_kernels": len(device.of_kind(Kind.COMM)),
        "origin_ns": device.origin,
        "span_ns": time.span.length,
        "busy_ns": time.busy.length,
        "idle_ns": time.idle.length,
        "compute_ns": time.compute.length,
        "comm_ns": time.comm.length,
        "overlap_ns": time.overlap.length,
        "exposed_comm_ns": time.exposed_comm.length,
        "fused_ns": device.cover(Kind.FUSED).length,
        "graph_ns": device.cover(Kind.GRAPH).length,
        "overlap_pct": percent(time.overlap.length, time.comm.length),
        "max_saving_ns": time.max_saving,
        "max_saving_pct": percent(time.max_saving, time.span.length),
        "copy_ns": copies.length,
        "exposed_copy_ns": (copies - time.busy).length,
        "wait_ns": device.cover(Kind.WAIT).length,
        "overlapping_pairs": count_pairs(kernels["start"], kernels["end"]),
        "max_concurrency": max_concurrency(kernels["start"], kernels["end"]),
    }


def by_kernel(device: Device, time: Breakdown) -> list[Json]:
    """Statistics for each name, the costliest first. In a tile trace one name can have two kinds."""
    kernels = device.kernels
    overlapped = time.concurrent.within(kernels["start"], kernels["end"])
    table = []
    for key, rows in group_by(kernels["name"] * len(Kind) + kernels["kind"]).items():
        name, kind = divmod(key, len(Kind))
        durations = np.sort(kernels["duration"][rows]).tolist()  # Python's integers cannot overflow
        count, total = len(durations), sum(durations)
        table.append(
            {
                "name": device.names[name],
                "kind": Kind(kind).word,
                "count": count,
                "total_ns": total,
                "mean_ns": round(Fraction(total, count)),
                "min_ns": durations[0],
                "max_ns": durations[-1],
                # By nearest rank, so that a percentile is a duration that occurred.
                **{f"p{p}_ns": durations[(count * p - 1) // 100] for p in _PERCENTILES},
                "overlapped_ns": sum(overlapped[rows].tolist()),
            }
        )
    return sorted(table, key=lambda row: (-row["total_ns"], row["name"], row["kind"]))
