"""Times as files spell them, read exactly: nothing here passes through a float."""

import decimal
import functools
import re
import unicodedata
from decimal import Decimal

from tilewire.text import parse_number

# Any two times within this bound have a difference that fits in an int64. It is the year 2116 in Unix time.
TIME_LIMIT_NS = 1 << 62

MICROSECONDS = 3  # a unit is a power of ten of nanoseconds
UNIT_PATTERN = r"(?:(?:nano|micro|milli)-?sec(?:ond)?s?|[nuµμm]?s(?:ec(?:ond)?s?)?)"
_UNIT = re.compile(UNIT_PATTERN)
_PREFIXES = {"n": 0, "u": 3, "μ": 3, "mic": 3, "m": 6, "s": 9}
_TRAILING_UNIT = re.compile(rf"{UNIT_PATTERN}$", re.IGNORECASE)
_EXACT = decimal.Context(prec=100, rounding=decimal.ROUND_HALF_EVEN)


@functools.lru_cache(256)
def parse_unit(text: str) -> int | None:
    """A time unit as a power of ten of nanoseconds: 3 for `us`, `µs` or `microseconds`."""
    word = unicodedata.normalize("NFKC", text).strip().lower()
    if not _UNIT.fullmatch(word):
        return None
    return next(power for prefix, power in _PREFIXES.items() if word.startswith(prefix))


def split_unit(text: str) -> tuple[str, int | None]:
    """`"1.5 ms"` as `("1.5 ", 6)`; the unit is None if the text ends in none."""
    if text[-1:].isdigit() or not (found := _TRAILING_UNIT.search(text.rstrip())):
        return text, None
    return text[: found.start()], parse_unit(found[0])


def parse_time(text: str, unit: int) -> Decimal | None:
    """A time in nanoseconds, with the digits that were printed. A unit in `text` overrides `unit`."""
    digits, own_unit = split_unit(text)
    number = parse_number(digits)
    return None if number is None else in_nanoseconds(number, unit if own_unit is None else own_unit)


def in_nanoseconds(number: Decimal, unit: int) -> Decimal:
    return number.scaleb(unit, _EXACT)


def whole_ns(time: Decimal | None) -> int | None:
    return None if time is None else int(time.to_integral_value(context=_EXACT))


def format_time(ns: int) -> str:
    """A time in the largest unit that keeps it above 1, to three decimals."""
    for power, unit in ((9, "s"), (6, "ms"), (3, "us")):
        if abs(ns) >= 10**power:
            return f"{ns / 10**power:.3f} {unit}"
    return f"{ns} ns"


def format_microseconds(ns: int) -> str:
    """Exactly, as a Chrome trace has its times."""
    return f"{'-' if ns < 0 else ''}{abs(ns) // 1000}.{abs(ns) % 1000:03}"


class Resolution:
    """How finely a file prints its timestamps.

    `%g` keeps a fixed number of digits but drops trailing zeros, so no one value shows it: it follows
    from the most digits seen, applied to the largest value.
    """

    def __init__(self) -> None:
        self._digits = 0
        self._magnitude = 0

    def observe(self, time: Decimal | None) -> None:
        if time and time.copy_abs() < TIME_LIMIT_NS:
            self._digits = max(self._digits, len(time.as_tuple().digits))
            self._magnitude = max(self._magnitude, time.adjusted() + 1)

    def warning(self) -> str | None:
        power = self._magnitude - self._digits
        if power <= 3:
            return None
        step = format_time(10**power).replace(".000", "")
        return f"timestamps resolve only {step}, so overlaps and gaps may be wrong by that much"
