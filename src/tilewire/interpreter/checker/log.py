"""A table of accesses, and which of them share a byte with a new one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewire.errors import TilewireError
from tilewire.interpreter.checker import clocks
from tilewire.interpreter.checker.clocks import Clock
from tilewire.interpreter.checker.footprint import Footprint, StridedRange
from tilewire.interpreter.checker.pieces import Pieces
from tilewire.interpreter.core.raw import Array


class Record(NamedTuple):
    """One strided range of one access, or a whole scatter. A log keeps each field in an array of its own."""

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
    # A scatter's range only bounds its pieces: its length is 0, and its stride a checksum of them.
    first_piece: int = 0
    pieces: int = 0
    cell_bits: int = 0


LOW, HIGH, STRIDE, MODE, COMPONENT, TICK, RELEASED = map(
    Record._fields.index, ("low", "high", "stride", "mode", "component", "tick", "released")
)
FIRST_PIECE, PIECES, CELL_BITS = map(Record._fields.index, ("first_piece", "pieces", "cell_bits"))
RANGE, DETAILS, SCATTER = slice(0, MODE), slice(MODE, FIRST_PIECE), slice(FIRST_PIECE, None)

_RECORDS = 1 << 21


def full() -> TilewireError:
    return TilewireError("the race checker's history is full; world.barrier() empties it")


def _bounds(scatter: Footprint) -> StridedRange:
    return scatter.low, scatter.high, 0, scatter.checksum


class Log:
    WORDS = 1 + len(Record._fields) * _RECORDS + Pieces.WORDS

    def __init__(self, words: Array, ranks: int) -> None:
        self._count, self._ranks = words[:1], ranks
        self.table = words[1 : self.WORDS - Pieces.WORDS].reshape(-1, _RECORDS)
        self._lows, self._highs = self.table[LOW], self.table[HIGH]
        self._pieces = Pieces(words[self.WORDS - Pieces.WORDS :])

    @property
    def records(self) -> Array:
        return self.table[:, : self._count.item()]

    def near(self, low: int, high: int) -> Array:
        """The indices of the records that may touch the bytes from `low` to `high`."""
        count = self._count.item()
        near: Array = ((self._lows[:count] < high) & (self._highs[:count] > low)).nonzero()[0]
        return near

    def starting_at(self, low: int) -> Array:
        found: Array = (self._lows[: self._count.item()] == low).nonzero()[0]
        return found

    def happen_before(self, indices: Array, clock: Clock) -> Array:
        ticks, components = self.table[TICK].take(indices), self.table[COMPONENT].take(indices)
        ordered: Array = ticks <= clocks.read(clock, components)
        return ordered

    def unordered(self, indices: Array, clock: Clock) -> Array:
        return indices[~self.happen_before(indices, clock)] if indices.size else indices

    def concurrent(self, footprint: Footprint, clock: Clock) -> Array:
        """The records that may touch `footprint`, and do not happen before `clock`."""
        return self.unordered(self.near(footprint.low, footprint.high), clock)

    def related(self, indices: Array, relation: Array, rank: int) -> Array:
        """For each of these records, `relation[its mode, whether it is rank's]`."""
        components = self.table[COMPONENT].take(indices)
        is_own = components // self._ranks * self._ranks + rank == components  # faster than a remainder
        related: Array = relation.take(2 * self.table[MODE].take(indices) + is_own)
        return related

    def touching(self, indices: Array, footprint: Footprint) -> Array:
        """Those of these records that share a byte with `footprint`."""
        if not indices.size:
            return indices
        table, counts = self.table, self.table[PIECES][indices]
        scatters = np.count_nonzero(counts)
        if scatters == indices.size:
            touched = self._pieces.touched(
                table[FIRST_PIECE][indices], counts, table[CELL_BITS][indices], footprint
            )
        elif not scatters:
            touched = footprint.touches(table[RANGE, indices])
        else:
            kinds = indices[counts > 0], indices[counts == 0]
            return np.union1d(*(self.touching(kind, footprint) for kind in kinds))
        touching: Array = indices[touched]
        return touching

    def first_shared(self, index: int, footprint: Footprint) -> int:
        """The lowest byte that is both in this record and in `footprint`."""
        ranges = self._unpacked(index)[RANGE] if self.table[PIECES, index] else self.table[RANGE, [index]]
        return min(map(footprint.first_shared, ranges[:, footprint.touches(ranges)].T))

    def read(self, indices: Array) -> list[Record]:
        """Without their pieces."""
        return [Record(*fields) for fields in self.table[:FIRST_PIECE, indices].T.tolist()]

    def add(self, footprint: Footprint, record: Record, clock: Clock) -> None:
        """Record an access, in place of an earlier one that could tell nothing more, so that loops fit."""
        if not footprint.ranges:
            self._add_scatter(footprint, record, clock)
        for strided in footprint.ranges:
            if (index := self._outdated(self.starting_at(strided[LOW]), strided, record, clock)) is None:
                self.append((*strided, *record[MODE:]))
            else:
                self.table[DETAILS, index] = record[DETAILS]

    def _add_scatter(self, footprint: Footprint, record: Record, clock: Clock) -> None:
        if (index := self._outdated_scatter(footprint, record, clock)) is not None:
            self.table[DETAILS, index] = record[DETAILS]
            return
        starts, stops = footprint.pieces(bits := footprint.cell_bits)
        if not self._pieces.has_room(starts.size):
            raise full()
        where = self._pieces.add(starts, stops, bits), starts.size, bits
        self.append(_bounds(footprint) + tuple(record)[DETAILS] + where)

    def retire(self, scatter: Footprint, record: Record, clock: Clock) -> None:
        """No search will find this access again."""
        if (index := self._outdated_scatter(scatter, record, clock)) is not None:
            self.table[TICK, index] = 0

    def _outdated_scatter(self, footprint: Footprint, record: Record, clock: Clock) -> int | None:
        alike = (self.records[STRIDE] == footprint.checksum).nonzero()[0]
        if (index := self._outdated(alike, _bounds(footprint), record, clock)) is None:
            return None
        same = all(map(np.array_equal, self._bytes_of(index), footprint.pieces(footprint.cell_bits)))
        return index if same else None

    def _outdated(self, alike: Array, strided: StridedRange, record: Record, clock: Clock) -> int | None:
        """The last of `alike` with this range, and with `record`'s mode and rank, that happens before it."""
        if alike.size:
            wanted, rank = [*strided, record.mode], record.component % self._ranks
            for index in alike[self.happen_before(alike, clock)][::-1].tolist():
                *old, component = self.table[: COMPONENT + 1, index].tolist()
                if old == wanted and component % self._ranks == rank:
                    return int(index)
        return None

    def append(self, record: Sequence[int]) -> None:
        self.table[:, self._grow(1)] = record

    def _grow(self, count: int) -> int:
        start: int = self._count.item()
        if start + count > _RECORDS:
            raise full()
        self._count[0] = start + count
        return start

    def unpack(self, indices: Array) -> bool:
        """Give each piece of the scatters among these a record of its own. Returns whether records moved."""
        scatters = indices[self.table[PIECES][indices] > 0]
        if not scatters.size:
            return False
        ranges, firsts = np.hstack([*map(self._unpacked, scatters)]), self.table[FIRST_PIECE][scatters]
        start = self._grow(ranges.shape[1])
        self.records[:, start:] = ranges
        self._keep(lambda records: ~np.isin(records[FIRST_PIECE], firsts))
        return True

    def forget_before(self, clock: Clock) -> None:
        self._keep(lambda records: records[TICK] > clocks.read(clock, records[COMPONENT]))

    def forget_bytes(self, low: int, high: int) -> None:
        if self._count.item() and (near := self.near(low, high)).size:
            self.unpack(near[(self._lows[near] < low) | (self._highs[near] > high)])
            self._keep(lambda records: (records[LOW] >= high) | (records[HIGH] <= low))

    def _keep(self, wanted: Callable[[Array], Array]) -> None:
        if self._count.item():
            kept = self.records[:, wanted(self.records)]
            self.table[:, : kept.shape[1]] = kept
            self._count[0] = kept.shape[1]
            if self._pieces and 2 * kept[PIECES].sum() <= len(self._pieces):
                self._repack()

    def _repack(self) -> None:
        live = {index: self._bytes_of(index) for index in self.records[PIECES].nonzero()[0].tolist()}
        self._pieces.forget_all()
        for index, (starts, stops) in live.items():
            self.table[FIRST_PIECE, index] = self._pieces.add(starts, stops, self.table[CELL_BITS, index])

    def _bytes_of(self, scatter: int) -> tuple[Array, Array]:
        first, count, _ = self.table[SCATTER, scatter].tolist()
        return self._pieces.bytes_of(np.arange(first, first + count))

    def _unpacked(self, scatter: int) -> Array:
        starts, stops = self._bytes_of(scatter)
        records: Array = self.table[:, [scatter]].repeat(starts.size, axis=1)
        records[RANGE], records[SCATTER] = (starts, stops, stops - starts, stops - starts), 0
        return records
