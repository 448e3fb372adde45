"""`ctx.tracing`: the buffers that kernels record events in, and their export as a tile trace."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import merge_arrays

from tilewire._files import replace_text
from tilewire.iris import hip
from tilewire.iris._events import DETAILS, DETAILS_END
from tilewire.iris._logging import logger
from tilewire.language import layout
from tilewire.runtime import SPAN, Recording, World, chrome_trace, read_clock_together, whole_number

_DETAILS = np.dtype([(name, "i8") for name in DETAILS])


class Tracing:
    """Collects the events of kernels whose `Context` has `tracing=True`. It is off until `enable`."""

    def __init__(self, world: World, words: torch.Tensor) -> None:
        self.enabled, self.max_events = False, 0
        self._world, self._words = world, words

    def enable(self, max_events: int = 1_000_000) -> None:
        """Start to record on this rank, with room for `max_events`."""
        self.enabled, self.max_events = True, whole_number("max_events", max_events, 1)
        self._world._launcher.device.synchronize()
        self._table = self._zeros(DETAILS_END.value + 1)
        self._spans = self._zeros(self.max_events, layout.SPAN_WORDS.value)
        self._details = self._zeros(self.max_events, len(DETAILS))
        for word, buffer in (layout.TRACE_END, self._spans), (DETAILS_END, self._details):
            self._table[word.value] = buffer.data_ptr() + buffer.nbytes
        self._words[0], self._words[1] = 1, self._table.data_ptr()
        # Kernels reach the buffers through the device context, which may outlive this object.
        vars(self._words.untyped_storage())["buffers"] = self._table, self._spans, self._details
        self.reset()

    def reset(self) -> None:
        """Forget the events so far."""
        if self.enabled:
            self._world._launcher.device.synchronize()
            self._table[layout.SPANS.value] = -self.max_events
            self._world._launcher.device.synchronize()  # the next kernel may be on another stream

    @property
    def trace_counter(self) -> torch.Tensor:
        """The number of events begun, with those that found no room, as a (1,) tensor."""
        return self._table[layout.SPANS.value, None] + self.max_events if self.enabled else self._zeros(1)

    @property
    def trace_buffers(self) -> dict[str, torch.Tensor]:
        """Iris's (max_events,) columns, by name. `duration_cycles` is an event's end on the clock, or 0."""
        if not self.enabled:
            return {}
        start, end, lane, *_ = self._spans.unbind(1)
        tick_ns = 1_000_000 // hip.get_wall_clock_rate()
        return dict(zip(DETAILS, self._details.unbind(1), strict=True)) | {
            "pid": lane // 4,
            "cur_rank": torch.full_like(lane, self._world.rank),
            "op_index": torch.arange(self.max_events, device=lane.device),
            "timestamp": start // tick_ns,
            "duration_cycles": end // tick_ns,
        }

    def export(self, filename: str | os.PathLike[str] = "trace.json", merge: bool = False) -> dict[str, Any]:
        """Write this rank's events to a file such as `trace_rank0.json`, and return what was written.

        With `merge` the call is collective. Rank 0 then also writes all ranks' events to `filename` and
        returns those, and the other ranks return an empty dictionary.
        """
        if not self.enabled:
            logger.warning("there is no trace to export; call tracing.enable() first")
            return {}
        world, path, own = self._world, Path(filename), self._recording()
        if own.dropped:
            logger.warning(f"{own.dropped} events found no room; raise max_events={self.max_events}")
        trace = self._write(path.with_stem(f"{path.stem}_rank{world.rank}"), {world.rank: own})
        if not merge:
            return trace
        # Ranks may read different clocks. Each counts from equally long before a barrier that they share.
        now = read_clock_together(world)
        own.origin = now - max(
            world._sync_and_gather("tracing.export()", now - own.origin if len(own.spans) else 0)
        )
        recordings = world._sync_and_gather("tracing.export()", own)
        return self._write(path, dict(enumerate(recordings))) if world.rank == 0 else {}

    def _recording(self) -> Recording:
        self._world._launcher.device.synchronize()
        begun = int(self.trace_counter)
        parts = [
            buffer[:begun].cpu().numpy().view(fields).ravel()
            for buffer, fields in ((self._spans, SPAN), (self._details, _DETAILS))
        ]
        spans = merge_arrays(parts, flatten=True)
        spans["end"] = np.maximum(spans["start"], spans["end"])
        return Recording(spans, begun - len(spans), int(spans["start"].min()) if len(spans) else 0)

    def _write(self, path: Path, recordings: dict[int, Recording]) -> dict[str, Any]:
        trace = chrome_trace(self._world, recordings)
        replace_text(path, json.dumps(trace))
        return trace

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self._world.device)
