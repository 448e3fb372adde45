"""What was wrong with a file that could be read all the same."""

from collections import Counter

_LINES_LISTED = 100


class Notes:
    """The warnings about one file. A fault that repeats is reported once, with its count and lines."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, list[int]] = {}
        self.cut_short = False

    def add(self, message: str) -> None:
        """Note a fact about the whole file."""
        self._counts[message] += 0

    def add_cut(self, message: str) -> None:
        """Note that the rest of the file, or of a table in it, cannot be read."""
        self.cut_short = True
        self.add(message)

    def count(self, message: str, line: int | None = None, *, times: int = 1) -> None:
        """Note one more case of a fault."""
        if times:
            self._counts[message] += times
        if line is not None and self._counts[message] <= _LINES_LISTED:
            self._lines.setdefault(message, []).append(line)

    def messages(self) -> list[str]:
        return [self._describe(message, count) for message, count in self._counts.items()]

    def _describe(self, message: str, count: int) -> str:
        if message not in self._lines:
            return f"{message}: {count}" if count else message
        lines = self._lines[message]
        more = f" and {count - len(lines)} more" if count > len(lines) else ""
        return f"{message}: {', '.join(f'line {line}' for line in sorted(set(lines)))}{more}"
