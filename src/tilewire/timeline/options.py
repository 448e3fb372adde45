"""Checks the arguments of `analyze`, before any file is opened."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from tilewire.timeline.analysis.selection import Selection
from tilewire.timeline.model import Label, as_int, as_label
from tilewire.timeline.readers.builder import ReadOptions
from tilewire.timeline.readers.log import PATTERN_GROUPS
from tilewire.timeline.times import parse_time, parse_unit, split_unit, whole_ns

T = TypeVar("T")
OneOrMany: TypeAlias = T | Iterable[T] | None
Regex = str | re.Pattern[str]


def read_options(
    pattern: Regex | None,
    unit: str | None,
    decimal: str | None,
    comm: OneOrMany[Regex],
    fused: OneOrMany[Regex],
) -> ReadOptions:
    power = None if unit is None else parse_unit(unit)
    if unit is not None and power is None:
        raise ValueError(f"unit {unit!r} is not one of ns, us, ms and s")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal {decimal!r} is neither '.' nor ','")
    return ReadOptions(
        None if pattern is None else _log_pattern(pattern),
        power,
        decimal,
        _regexes("comm", comm),
        _regexes("fused", fused),
    )


def selection(
    name: OneOrMany[Regex],
    device: OneOrMany[int | str],
    stream: OneOrMany[int | str],
    step: OneOrMany[int],
    start: int | str | None,
    end: int | str | None,
) -> Selection:
    first, last = _offset("start", start), _offset("end", end)
    if last is not None and last <= (first or 0):
        raise ValueError(f"end {end!r} is not after start {start or 0!r}")
    return Selection(
        _regexes("name", name),
        _labels(device),
        _labels(stream),
        frozenset(map(_step, _each(step))),
        first,
        last,
    )


def _each(values: object) -> list[Any]:
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _step(value: object) -> int:
    if (number := as_int(value)) is None:
        raise ValueError(f"step {value!r} is not a whole number")
    return number


def _labels(values: OneOrMany[int | str]) -> frozenset[Label]:
    return frozenset(map(as_label, _each(values)))


def _regexes(argument: str, values: OneOrMany[Regex]) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(re.compile(value) for value in _each(values))
    except re.error as error:
        raise ValueError(f"{argument} {error.pattern!r} is not a regular expression: {error}") from None


def _log_pattern(pattern: Regex) -> re.Pattern[str]:
    (regex,) = _regexes("pattern", pattern)
    groups = regex.groupindex.keys()
    if unknown := sorted(groups - PATTERN_GROUPS):
        raise ValueError(f"pattern has the group {unknown[0]!r}; those known are {', '.join(PATTERN_GROUPS)}")
    if not groups >= {"name", "start"} or groups.isdisjoint({"end", "duration"}):
        raise ValueError(
            f"pattern {regex.pattern!r} needs the groups (?P<name>...), (?P<start>...), "
            "and (?P<end>...) or (?P<duration>...)"
        )
    return regex


def _offset(argument: str, value: int | str | None) -> int | None:
    if value is None:
        return None
    ns = whole_ns(parse_time(str(value), 0))
    lacks_unit = isinstance(value, str) and ns != 0 and split_unit(value)[1] is None
    if ns is None or ns < 0 or lacks_unit:
        raise ValueError(f"{argument} {value!r} is not a time after the first kernel, such as 250us or 1.5s")
    return ns
