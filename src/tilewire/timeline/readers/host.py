"""What the host did: the evidence for `--why` and `--step`."""

import re
from array import array
from collections.abc import Mapping

import numpy as np

from tilewire.timeline.intervals import Ints
from tilewire.timeline.model import MISSING, SPAN, Label, Spans, as_int
from tilewire.timeline.times import TIME_LIMIT_NS

STEP_PREFIX = "ProfilerStep#"
TELLING_CALL = re.compile(r"Launch|Synchronize|Memcpy|Free")
"""The runtime calls that `Host.call` has a use for."""

# Copies and frees block only sometimes (pageable memory, a cold allocator). One that takes this long did.
_BLOCKING_NS = 50_000


class Host:
    """The launches, synchronisations and profiler steps of one process."""

    def __init__(self) -> None:
        self._launches = array("q")  # correlation, start, thread
        self._syncs: dict[str, array[int]] = {}  # start, end
        self._steps: list[tuple[int, int, int]] = []

    def call(
        self, name: str, start: int | None, end: int | None, thread: int | None, correlation: int | None
    ) -> None:
        """Record a runtime call whose name matches `TELLING_CALL`."""
        if "Launch" in name:
            self.launch(start, thread, correlation)
        elif (span := _checked(start, end)) and ("Synchronize" in name or span[1] - span[0] >= _BLOCKING_NS):
            self._syncs.setdefault(name, array("q")).extend(span)

    def launch(self, start: int | None, thread: int | None, correlation: int | None) -> None:
        if correlation is not None and (span := _checked(start, start)):
            self._launches.extend((correlation, span[0], MISSING if thread is None else thread))

    def step(self, name: str, start: int | None, end: int | None) -> None:
        """Record a profiler step, named by its number with or without `STEP_PREFIX`."""
        number = as_int(name.removeprefix(STEP_PREFIX).partition(",")[0])
        if number is not None and (span := _checked(start, end)):
            self._steps.append((*span, number))

    @property
    def has_launches(self) -> bool:
        return bool(self._launches)

    def absorb(self, other: "Host") -> None:
        self._launches += other._launches
        self._steps += other._steps
        for name, times in other._syncs.items():
            self._syncs.setdefault(name, array("q")).extend(times)

    def syncs(self, names: Mapping[str, int]) -> Spans:
        tables = [np.zeros(0, SPAN)]
        for name, times in self._syncs.items():
            table = np.zeros(len(times) // 2, SPAN)
            table["start"], table["end"], table["name"] = times[::2], times[1::2], names[name]
            tables.append(table)
        return np.concatenate(tables)

    def annotate(self, spans: Spans, rows: Ints, labels: Mapping[Label, int]) -> None:
        """Replace the correlation ids in these rows' `launch` by times, and fill in threads and steps."""
        wanted = spans["launch"][rows]
        spans["launch"][rows] = MISSING
        if self._launches:
            calls = np.frombuffer(self._launches, np.int64).reshape(-1, 3)
            # A runtime call and the driver call inside it share an id: the earlier one counts.
            correlation, start, thread = calls[np.lexsort((calls[:, 1], calls[:, 0]))].T
            call = np.searchsorted(correlation, wanted).clip(max=len(calls) - 1)
            found = correlation[call] == wanted
            spans["launch"][rows[found]] = start[call[found]]
            threads, which = np.unique(thread[call[found]], return_inverse=True)
            thread_labels = [labels[None if thread == MISSING else thread] for thread in threads.tolist()]
            spans["thread"][rows[found]] = np.array(thread_labels, np.int64)[which]
        if self._steps:
            # The device lags the host, so a kernel belongs to the step that launched it.
            start, end, number = np.array(sorted(self._steps), np.int64).T
            launch = spans["launch"][rows]
            time = np.where(launch == MISSING, spans["start"][rows], launch)
            step = np.searchsorted(start, time, side="right") - 1
            inside = (step >= 0) & (time < end[step])
            spans["iteration"][rows[inside]] = number[step[inside]]


def _checked(start: int | None, end: int | None) -> tuple[int, int] | None:
    if start is None or end is None or not -TIME_LIMIT_NS < start <= end < TIME_LIMIT_NS:
        return None
    return start, end
