"""The files of a folder or an archive, which need not all be traces, put together as one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from tilewire.text import printable
from tilewire.timeline.errors import NeedsOption, NoKernels, TraceError, UnknownFormat
from tilewire.timeline.model import Device, natural_order

_XLA_JSON = re.compile(r"(?:\.trace|/perfetto_trace)\.json(?:\.gz)?$")


@dataclass
class Trace:
    name: str
    devices: list[Device]
    warnings: list[str]
    is_collection: bool = False


def is_hidden(path: PurePath) -> bool:
    return any(part == "__MACOSX" or (part.startswith(".") and part != "..") for part in path.parts)


def combine(name: str, results: Iterable[Trace | TraceError]) -> Trace:
    """Files that are not traces, or that repeat a recording, are skipped with a warning."""
    traces, refusals = [], []
    for result in results:
        if isinstance(result, NeedsOption):
            raise result
        if isinstance(result, Trace):
            traces.append(result)
        else:
            refusals.append(result)
    if not traces:
        # A damaged trace says more than one without kernels, and that says more than a stray file.
        cause = min(refusals, key=lambda e: (isinstance(e, UnknownFormat), isinstance(e, NoKernels)))
        raise TraceError(f"{cause} (no file in {printable(name)} can be analysed)")
    whole = Trace(name, [], [f"skipped {refusal}" for refusal in refusals], is_collection=True)
    repeats = _repeats(traces)
    for trace in sorted(traces, key=lambda trace: natural_order(trace.name)):
        if original := repeats.get(trace.name):
            whole.warnings.append(f"skipped {trace.name}: it is the same recording as {original}")
        else:
            whole.devices += trace.devices
            whole.warnings += trace.warnings
    return whole


def _repeats(traces: list[Trace]) -> dict[str, str]:
    """Profilers write one recording in several formats, and an archive may lie beside its own contents."""
    # XLA's JSON is made from the xplane.pb beside it, and is cut at a million events.
    xplanes = {PurePath(t.name).parent: t.name for t in traces if t.name.endswith(".xplane.pb")}
    repeats = {
        trace.name: original
        for trace in traces
        if _XLA_JSON.search(trace.name) and trace.devices[0].format == "xla"
        if (original := xplanes.get(PurePath(trace.name).parent))
    }
    seen: dict[tuple[int | None, ...], Trace] = {}
    # A CSV has the kernels alone, so any other form tells more.
    for trace in sorted(traces, key=lambda trace: (trace.is_collection, trace.devices[0].format == "csv")):
        if trace.name in repeats:
            continue
        firsts = [seen.setdefault(_outline(device), trace) for device in trace.devices]
        if all(
            first is not trace and (trace.is_collection or first.devices[0].format != trace.devices[0].format)
            for first in firsts
        ):
            repeats[trace.name] = firsts[0].name
    return repeats


def _outline(device: Device) -> tuple[int | None, ...]:
    kernels = device.kernels
    return device.rank, len(kernels), *kernels["start"][:1].tolist(), int(kernels["end"].max(initial=0))
