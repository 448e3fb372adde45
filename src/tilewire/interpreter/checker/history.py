"""The accesses to one memory that a later access might still race with."""

from typing import Any

import numpy as np

from tilewire.interpreter.checker import clocks
from tilewire.interpreter.checker.clocks import Clock
from tilewire.interpreter.checker.footprint import Footprint
from tilewire.interpreter.checker.log import HIGH, LOW, RANGE, RELEASED, Log, Record, full
from tilewire.interpreter.core.modes import MODES
from tilewire.interpreter.core.raw import Array

_FORGOTTEN = Record._make([0] * len(Record._fields))  # a write that happens before everything

_CLOCK_WORDS = 1 << 25
_FIRST_COLLECTION = 1 << 18
_SIGNALS_PER_FLAG = 16
_CROWDED = 4  # updates of each byte


class History:
    """Lives in zero-filled memory, which may be shared; the caller then holds a lock."""

    NBYTES = 8 * (3 * Log.WORDS + _CLOCK_WORDS)

    def __init__(self, buffer: Any, offset: int, ranks: int) -> None:
        words = np.frombuffer(buffer, np.int64, self.NBYTES // 8, offset)
        self._logs = [Log(words[i * Log.WORDS :], ranks) for i in range(3)]
        # `signals` has each flag's latest signals, in order, as far back as any other write to it.
        self.reads, self.writes, self.signals = self._logs
        # Released clocks, each after its length. Word 0 counts the words used, word 1 those last found live.
        self._clocks = words[3 * Log.WORDS :]

    def log_signal(self, write: Record, before: int, after: int, clock: Clock) -> None:
        """`write` has changed a flag from `before` to `after`."""
        mode, previous = MODES[write.mode], self._signal_that_left(before, write)
        if mode.kind == "update":  # it passes on what was released through the flag before
            if previous is None or (previous.released and not MODES[previous.mode].releases_to_all):
                self.signals.forget_bytes(write.low, write.high)
                return
            if previous.released:
                clock = clocks.join(clock, self.released(previous.released))
        self.add_signal(write._replace(value=after, released=self.release(clock) if mode.releases else 0))

    def _signal_that_left(self, value: int, flag: Record) -> Record | None:
        """Logged now if it was not yet: a wait that `value` satisfies need not see the next signal.

        There is none if the value came from several writes that are no signals.
        """
        if (earlier := self.signals.starting_at(flag.low)).size:
            (latest,) = self.signals.read(earlier[-1:])
            if latest.value == value:
                return latest
            self.signals.forget_bytes(flag.low, flag.high)  # the host has written out of our sight
        writes = self.writes.touching(self.writes.near(flag.low, flag.high), Footprint(flag.low, flag.high))
        if writes.size > 1:
            return None
        write = self.writes.read(writes)[0] if writes.size else _FORGOTTEN
        self.add_signal(signal := write._replace(low=flag.low, high=flag.high, value=value))
        return signal

    def add_signal(self, signal: Record) -> None:
        table, earlier = self.signals.table, self.signals.starting_at(signal.low)
        if earlier.size < _SIGNALS_PER_FLAG:
            self.signals.append(signal)
        else:
            table[:, earlier[:-1]] = table[:, earlier[1:]]
            table[:, earlier[-1]] = signal

    def visible_signals(self, offset: int, clock: Clock) -> list[Record]:
        """Those that a read of this flag may see: from the last that happens before `clock`, oldest first."""
        signals = self.signals.starting_at(offset)
        known = self.signals.happen_before(signals, clock).nonzero()[0]
        return self.signals.read(signals[known[-1] if known.size else 0 :])

    def overwrite(self, footprint: Footprint) -> None:
        """After an atomic store, reading these bytes no longer acquires what was released through them."""
        if not (near := self._releases_near(footprint)).size:
            return
        if self.writes.unpack(near):
            near = self._releases_near(footprint)
        table, (starts, stops) = self.writes.table, footprint.runs
        run = (starts.searchsorted(table[LOW][near], "right") - 1).clip(0)
        covered = (table[LOW][near] >= footprint.low) & (table[HIGH][near] <= stops[run])
        for strided in footprint.ranges:
            covered |= np.equal(table[RANGE, near].T, strided).all(axis=1)
        table[RELEASED][near[covered]] = 0

    def _releases_near(self, footprint: Footprint) -> Array:
        near = self.writes.near(footprint.low, footprint.high)
        releases: Array = near[self.writes.table[RELEASED][near] > 0]
        return releases

    def acquire(self, writes: Array, footprint: Footprint, clock: Clock) -> Clock:
        """`clock`, joined with what those of `writes` that touch `footprint` have released."""
        log, span = self.writes, footprint.high - footprint.low
        if not footprint.ranges and writes.size * footprint.nbytes > _CROWDED * span:
            # In a histogram the last update follows nearly all the others, which then need no search.
            clock = self._join_releases(log.touching(writes[-1:], footprint), clock)
            writes = log.unordered(writes, clock)
        return self._join_releases(log.touching(writes, footprint), clock)

    def _join_releases(self, writes: Array, clock: Clock) -> Clock:
        places = self.writes.table[RELEASED]
        writes = writes[places[writes] > 0]
        while writes.size:
            clock = clocks.join(clock, self.released(places[writes[-1]]))
            writes = self.writes.unordered(writes[:-1], clock)
        return clock

    def release(self, clock: Clock) -> int:
        """Keep `clock` for those who acquire; returns where."""
        if self._clocks.item(0) > min(2 * self._clocks.item(1) + _FIRST_COLLECTION, _CLOCK_WORDS // 2):
            self._collect()
        return self._keep(clock)

    def released(self, place: int) -> Clock:
        return self._clocks[place + 1 : place + 1 + self._clocks.item(place)].copy()

    def _keep(self, clock: Clock) -> int:
        place = 2 + int(self._clocks.item(0))
        if place + 1 + clock.size > _CLOCK_WORDS:
            raise full()
        self._clocks[place] = clock.size
        self._clocks[place + 1 : place + 1 + clock.size] = clock
        self._clocks[0] += 1 + clock.size
        return place

    def _collect(self) -> None:
        """Slide the clocks that records still name to the front."""
        mentions = self.writes.records[RELEASED], self.signals.records[RELEASED]
        places = np.unique(np.concatenate(mentions))
        self._clocks[0] = 0
        moved = [place and self._slide(place) for place in places.tolist()]
        for released in mentions:
            released[:] = np.array(moved, np.int64)[places.searchsorted(released)]
        self._clocks[1] = self._clocks[0]
        if self._clocks.item(0) > _CLOCK_WORDS // 2:
            raise full()

    def _slide(self, place: int) -> int:
        if place != 2 + self._clocks.item(0):
            return self._keep(self.released(place))
        self._clocks[0] += 1 + self._clocks.item(place)
        return place

    def forget_before(self, clock: Clock) -> None:
        for log in self._logs:
            log.forget_before(clock)

    def forget_bytes(self, low: int, high: int) -> None:
        for log in self._logs:
            log.forget_bytes(low, high)
