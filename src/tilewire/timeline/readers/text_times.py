"""The times in a CSV or a log. The file may state neither their unit nor their decimal mark.

Neither is ever guessed. A record that can be read in two ways is held back until other records decide it.
"""

import math
import statistics
from collections.abc import Callable
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

from tilewire.text import parse_number
from tilewire.timeline.errors import NeedsOption
from tilewire.timeline.readers.builder import ReadOptions
from tilewire.timeline.times import TIME_LIMIT_NS, in_nanoseconds, split_unit

ROLES = ("start", "end", "duration")
Times = dict[str, Decimal]
"""Nanoseconds by role. A time that is missing, or is no number, has no entry."""

_RECORDS_PER_DECISION = 1000
_UNITS = (0, 3, 6, 9)

T = TypeVar("T")


class _Record(NamedTuple):
    digits: dict[str, str]
    units: dict[str, int]
    line: int

    def numbers(self, mark: str) -> dict[str, Decimal]:
        parsed = ((role, parse_number(text, mark)) for role, text in self.digits.items())
        return {role: number for role, number in parsed if number is not None}

    def has(self, marks: str) -> bool:
        return any(mark in text for text in self.digits.values() for mark in marks)


class TextTimes(Generic[T]):
    """Calls `deliver(times, line, rest)` for each record that is added, at the latest in `finish`."""

    def __init__(
        self,
        options: ReadOptions,
        deliver: Callable[[Times, int, T], None],
        *,
        points_may_group: bool = False,
    ) -> None:
        """`points_may_group` is for files from a locale that writes a thousand as 1.000."""
        self._deliver, self._given_unit = deliver, options.unit
        self._doubtful_marks = ".," if points_may_group else ","
        self._mark = options.decimal_mark
        self._votes = 0  # for a point, less those for a comma
        self._units: dict[str, int] = {}
        self._held: list[tuple[_Record, T]] = []

    def add(self, texts: dict[str, str], units: dict[str, int], line: int, rest: T) -> None:
        """`units` are those that the file states outside the texts themselves."""
        record = _Record({}, dict(units), line)
        for role, text in texts.items():
            record.digits[role], unit = split_unit(text)
            if unit is not None:
                record.units[role] = unit
        for role, other in (("start", "end"), ("end", "start")):  # readings of one clock
            if other in record.units:
                record.units.setdefault(role, record.units[other])
        if (self._mark or not record.has(".,")) and not self._lacking(record):
            self._release(record, rest)
            return
        self._held.append((record, rest))
        if not self._mark:
            self._votes += _vote(record)
        if len(self._held) % _RECORDS_PER_DECISION == 0 and (
            self._mark or self._votes or not record.has(".,")
        ):
            self._decide(is_final=False)

    def finish(self) -> None:
        self._decide(is_final=True)

    def _decide(self, *, is_final: bool) -> None:
        records = [record for record, _ in self._held]
        if not self._mark and self._votes:
            self._mark = "." if self._votes > 0 else ","
        if is_final and not self._mark:
            self._refuse_two_readings(records)
            self._mark = "."
        held, self._held = self._held, []
        ready = [record for record in records if self._mark or not record.has(".,")]
        for record, rest in held:
            if not self._mark and record.has(".,"):
                self._held.append((record, rest))
                continue
            for role in self._lacking(record):
                if role in record.numbers(self._mark or "."):
                    self._units[role] = self._unit_of(role, record, ready)
            self._release(record, rest)

    def _lacking(self, record: _Record) -> list[str]:
        return [role for role in record.digits if role not in record.units and role not in self._units]

    def _release(self, record: _Record, rest: T) -> None:
        units = self._units | record.units
        numbers = record.numbers(self._mark or ".")
        self._deliver(
            {role: in_nanoseconds(n, units[role]) for role, n in numbers.items()}, record.line, rest
        )

    def _refuse_two_readings(self, records: list[_Record]) -> None:
        for record in records:
            for text in record.digits.values():
                point, comma = parse_number(text, "."), parse_number(text, ",")
                if point != comma and any(mark in text for mark in self._doubtful_marks):
                    raise NeedsOption(
                        f"line {record.line}: {text.strip()} can be read in two ways, and the file does not "
                        "settle its decimal mark; give --decimal . or --decimal ,"
                    )

    def _unit_of(self, role: str, record: _Record, records: list[_Record]) -> int:
        mark = self._mark or "."
        unit = _unit_by_ratio(role, records, self._units, mark)
        if unit is None:
            unit = self._given_unit
        if unit is None and role != "duration" and abs(record.numbers(mark)[role]) >= TIME_LIMIT_NS // 1000:
            unit = 0  # in any larger unit, it would be centuries
        if unit is None:
            raise NeedsOption(
                f"line {record.line}: the {role} time {record.digits[role].strip()} has no unit, and the "
                "file does not settle it; give --unit ns, us, ms or s"
            )
        return unit


def _vote(record: _Record) -> int:
    """1 if the record shows a decimal point, -1 if it shows a decimal comma, and otherwise 0."""
    point, comma = record.numbers("."), record.numbers(",")
    if len(point) != len(comma):
        return 1 if len(point) > len(comma) else -1
    if len(point) < len(ROLES) or len(record.units) < len(ROLES):
        return 0

    def mismatch(numbers: dict[str, Decimal]) -> Decimal:
        start, end, duration = (in_nanoseconds(numbers[role], record.units[role]) for role in ROLES)
        return abs(end - start - duration) / (abs(end - start) + abs(duration) or 1)

    return round(mismatch(comma) - mismatch(point))


def _unit_by_ratio(role: str, records: list[_Record], known: dict[str, int], mark: str) -> int | None:
    """The unit in which durations equal end - start, if the other side of that equation has a unit."""
    other, sign = ("start", 1) if role == "duration" else ("duration", -1)
    powers = []
    for record in records[:_RECORDS_PER_DECISION]:
        numbers, units = record.numbers(mark), known | record.units
        if len(numbers) == len(ROLES) and other in units and role not in record.units:
            elapsed, duration = numbers["end"] - numbers["start"], numbers["duration"]
            if elapsed > 0 and duration > 0:
                powers.append(units[other] + sign * float((elapsed / duration).log10()))
    power = statistics.median(powers) if powers else math.inf
    return next((unit for unit in _UNITS if abs(power - unit) < math.log10(2)), None)
