"""An option's value from its text, on the command line or in a cell. Each error says what would do."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

Parse = Callable[[str], Any]

_BYTES = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(ib?|b)?|b)?", re.ASCII | re.IGNORECASE)
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LONG_TYPE_NAMES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def whole(lowest: int = 1) -> Parse:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text, re.ASCII) or int(text) < lowest:
            raise ValueError(f"must be a whole number, at least {lowest}")
        return int(text)

    return parse


def exponent(text: str) -> float:
    if not re.fullmatch(r"\d(\.\d*)?|\.\d+", text, re.ASCII):
        raise ValueError("must be a number from 0 to below 10, such as 1.2")
    return float(text)


def one_of(*choices: object) -> Parse:
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> object:
        if text.lower() not in by_text:
            raise ValueError(f"must be one of {', '.join(by_text)}")
        return by_text[text.lower()]

    return parse


def datatype(text: str) -> object:
    name = text.lower().removeprefix("torch.")
    return one_of("fp16", "bf16", "fp32", "fp8")(_LONG_TYPE_NAMES.get(name, name))


def truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("must be true or false")
    return _TRUTHS[text.lower()]


def names(text: str) -> str:
    return ",".join(name.strip() for name in text.lower().replace("-", "_").split(","))


def byte_count(text: str) -> int:
    """`KiB` and a bare `K` are 1024 bytes, as in nccl-tests; `KB` is 1000."""
    if match := _BYTES.fullmatch(text.strip()):
        digits, prefix, suffix = match.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = Decimal(digits) * (1000 if suffix.lower() == "b" else 1024) ** power
        if count >= 1 and count == int(count):
            return int(count)
    raise ValueError("must be a number of bytes, such as 4096 or 16KiB")


def byte_range(text: str) -> tuple[int, ...]:
    """One size, or `FIRST:LAST`, which doubles from the first up to the last."""
    start, colon, stop = text.partition(":")
    first, last = byte_count(start), byte_count(stop if colon else start)
    if last < first:
        raise ValueError("must go from the smaller size to the larger, such as 1KiB:1GiB")
    return tuple(first << step for step in range((last // first).bit_length()))


def format_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} B"
