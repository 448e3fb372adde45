"""The accesses to one memory that a later access might still race with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewire.errors import TilewireError
from tilewire.interpreter._checker import _clocks as clocks
from tilewire.interpreter._checker._clocks import Clock
from tilewire.interpreter._checker._footprint import Footprint
from tilewire.interpreter._modes import MODES
from tilewire.interpreter._numbers import Array


class Record(NamedTuple):
    """One comb of one access. A log keeps each field in an array of its own."""

    low: int
    high: int
    length: int
    stride: int
    mode: int
    component: int
    tick: int
    released: int  # where the clock that it released is kept, or 0
    site: int
    launch: int
    program: int
    value: int = 0  # of a signal


LOW, HIGH, MODE, COMPONENT, TICK, RELEASED = map(
    Record._fields.index, ("low", "high", "mode", "component", "tick", "released")
)
COMB = slice(0, MODE)

_FORGOTTEN = Record._make([0] * len(Record._fields))  # a write that happens before everything

_RECORDS = 1 << 21
_CLOCK_WORDS = 1 << 25
_FIRST_COLLECTION = 1 << 18
_FEW_COMBS = 4
_SIGNALS_PER_FLAG = 16


def _full() -> TilewireError:
    return TilewireError("the race checker's history is full; world.barrier() empties it")


class Log:
    WORDS = 1 + len(Record._fields) * _RECORDS

    def __init__(self, words: Array) -> None:
        self._count = words[:1]
        self.table = words[1 : self.WORDS].reshape(-1, _RECORDS)
        self._lows, self._highs = self.table[LOW], self.table[HIGH]

    @property
    def records(self) -> Array:
        return self.table[:, : self._count.item()]

    def near(self, low: int, high: int) -> Array:
        """The indices of the records that may touch the bytes from `low` to `high`."""
        count = self._count.item()
        near: Array = ((self._lows[:count] < high) & (self._highs[:count] > low)).nonzero()[0]
        return near

    def around(self, footprint: Footprint) -> Array:
        """The same for `footprint`, without the many that lie in a scatter's gaps."""
        if len(footprint.combs) <= _FEW_COMBS:
            return self.near(footprint.low, footprint.high)
        lows, highs = self.records[LOW], self.records[HIGH]
        near: Array = (footprint.may_meet(lows, highs) & (lows < footprint.high)).nonzero()[0]
        return near

    def starting_at(self, low: int) -> Array:
        found: Array = (self._lows[: self._count.item()] == low).nonzero()[0]
        return found

    def append(self, combs: Sequence[Any] | Array, details: tuple[int, ...]) -> None:
        start = self._count.item()
        stop = start + len(combs)
        if stop > _RECORDS:
            raise _full()
        if len(combs) == 1:
            self.table[:, start] = (*combs[0], *details)
        else:
            self.table[COMB, start:stop] = np.asarray(combs).T
            self.table[MODE:, start:stop] = np.array(details)[:, None]
        self._count[0] = stop

    def keep(self, wanted: Callable[[Array], Array]) -> None:
        if self._count.item():
            kept = self.records[:, wanted(self.records)]
            self.table[:, : kept.shape[1]] = kept
            self._count[0] = kept.shape[1]

    def forget_bytes(self, low: int, high: int) -> None:
        if self._count.item() and self.near(low, high).size:
            self.keep(lambda records: (records[LOW] >= high) | (records[HIGH] <= low))


class History:
    """Lives in zero-filled memory, which may be shared; the caller then holds a lock."""

    NBYTES = 8 * (3 * Log.WORDS + _CLOCK_WORDS)

    def __init__(self, buffer: Any, offset: int, ranks: int) -> None:
        words = np.frombuffer(buffer, np.int64, self.NBYTES // 8, offset)
        # `signals` has each flag's latest signals, in order, as far back as any other write to it.
        self._logs = self.reads, self.writes, self.signals = [Log(words[i * Log.WORDS :]) for i in range(3)]
        # Released clocks, each after its length. Word 0 counts the words used, word 1 those last found live.
        self._clocks = words[3 * Log.WORDS :]
        self._ranks = ranks

    def unordered(self, log: Log, footprint: Footprint, clock: Clock) -> Array | None:
        """The records near `footprint` that do not happen before `clock`, if there are any."""
        near = log.around(footprint)
        if near.size:
            near = near[log.table[TICK][near] > clocks.read(clock, log.table[COMPONENT][near])]
        return log.table[:, near] if near.size else None

    def add(self, log: Log, footprint: Footprint, record: Record, clock: Clock) -> None:
        """Record an access, in place of an earlier one that could tell nothing more, so that loops fit."""
        details = record[MODE:]
        if len(footprint.combs) > _FEW_COMBS:
            log.append(footprint.combs, details)
            return
        mode, rank = record.mode, record.component % self._ranks
        for comb in footprint.combs:
            alike = log.starting_at(comb[LOW])
            if alike.size:
                alike = alike[log.table[TICK][alike] <= clocks.read(clock, log.table[COMPONENT][alike])]
            for index in alike[::-1].tolist():
                old = log.table[: COMPONENT + 1, index].tolist()
                if old[COMB] == [*comb] and old[MODE] == mode and old[COMPONENT] % self._ranks == rank:
                    log.table[MODE:, index] = details
                    break
            else:
                log.append([comb], details)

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
            latest = Record._make(self.signals.table[:, earlier[-1]].tolist())
            if latest.value == value:
                return latest
            self.signals.forget_bytes(flag.low, flag.high)  # the host has written out of our sight
        writes = self.writes.table[:, self.writes.near(flag.low, flag.high)]
        if writes.size:
            writes = writes[:, Footprint.of(np.array([flag.low]), flag.high - flag.low).touches(writes[COMB])]
        if writes.shape[1] > 1:
            return None
        write = Record._make(writes[:, 0].tolist()) if writes.size else _FORGOTTEN
        self.add_signal(signal := write._replace(low=flag.low, high=flag.high, value=value))
        return signal

    def add_signal(self, signal: Record) -> None:
        table, earlier = self.signals.table, self.signals.starting_at(signal.low)
        if earlier.size < _SIGNALS_PER_FLAG:
            self.signals.append([signal[:MODE]], signal[MODE:])
        else:
            table[:, earlier[:-1]] = table[:, earlier[1:]]
            table[:, earlier[-1]] = signal

    def visible_signals(self, offset: int, clock: Clock) -> list[Record]:
        """Those that a read of this flag may see: from the last that happens before `clock`, oldest first."""
        signals = self.signals.table[:, self.signals.starting_at(offset)]
        known = (signals[TICK] <= clocks.read(clock, signals[COMPONENT])).nonzero()[0]
        return list(map(Record._make, signals[:, known[-1] if known.size else 0 :].T.tolist()))

    def overwrite(self, footprint: Footprint) -> None:
        """After a store, reading these bytes no longer acquires what was released through them before."""
        table = self.writes.table
        near = self.writes.records[RELEASED].nonzero()[0]
        if near.size:
            near = near[(table[LOW][near] < footprint.high) & (table[HIGH][near] > footprint.low)]
        if near.size:
            starts, stops = footprint.runs
            run = (starts.searchsorted(table[LOW][near], "right") - 1).clip(0)
            covered = (table[LOW][near] >= footprint.low) & (table[HIGH][near] <= stops[run])
            covered |= np.equal(table[COMB, near].T, footprint.combs[0]).all(axis=1)
            table[RELEASED][near[covered]] = 0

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
            raise _full()
        self._clocks[place] = clock.size
        self._clocks[place + 1 : place + 1 + clock.size] = clock
        self._clocks[0] += 1 + clock.size
        return place

    def _collect(self) -> None:
        """Slide the clocks that records still name to the front."""
        mentions = self.writes.records[RELEASED], self.signals.records[RELEASED]
        places = np.unique(np.concatenate(mentions))
        self._clocks[0] = 0
        moved = [place and self._keep(self.released(place)) for place in places.tolist()]
        for released in mentions:
            released[:] = np.array(moved, np.int64)[places.searchsorted(released)]
        self._clocks[1] = self._clocks[0]
        if self._clocks.item(0) > _CLOCK_WORDS // 2:
            raise _full()

    def forget_before(self, clock: Clock) -> None:
        for log in self._logs:
            log.keep(lambda records: records[TICK] > clocks.read(clock, records[COMPONENT]))

    def forget_bytes(self, low: int, high: int) -> None:
        for log in self._logs:
            log.forget_bytes(low, high)
