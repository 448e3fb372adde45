"""Free-text logs: thread logs of a known form, or any other through the caller's pattern."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tilewire.timeline.model import as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.text_times import ROLES, TextTimes, Times
from tilewire.timeline.times import UNIT_PATTERN, Resolution, parse_unit, whole_ns

PATTERN_GROUPS = (
    *("name", *ROLES, "thread", "stream", "iteration", "device", "rank"),
    *("unit", "start_unit", "end_unit", "duration_unit"),
)


def _time(group: str) -> str:
    about = r"(?:(?:about|approximately|approx\.?|roughly|[~≈]) ?){0,2}"
    number = r"[+-]?(?:\d++(?:[.,]\d++)*+|\.\d++)(?:e[+-]?\d++)?+"
    return rf"{about}(?P<{group}>{number})(?: ?(?P<{group}_unit>{UNIT_PATTERN})\b)?"


_THREAD = r"(?:(?!Thread )[\w#:.-]){1,40}"
# Messages are matched after `_squeeze`.
_HEAD = rf"Thread (?P<thread>{_THREAD}) ?, ?iteration (?P<iteration>\d++)"
_BODY = (
    rf"{_HEAD} ?, ?(?P<name>.+?) executed in {_time('duration')} ?[.,;]? ?"
    rf"Kernel start ?: ?{_time('start')} ?[.,;]? ?(?:Kernel )?end ?: ?{_time('end')}"
)
# A remark may follow, but not a word in the unit's place: that could be a unit unknown to us.
_RECORD = re.compile(rf"{_BODY}(?:[.,;]? ?$|[.,;] | ?[(\[|#]|(?(end_unit) |(?!)))", re.IGNORECASE)
_STARTED = re.compile(rf"{_HEAD} ?, ?(?:(?! executed in ).)+? started\b\.*", re.IGNORECASE)
_BEFORE_HEAD = re.compile(rf"(?=Thread ++{_THREAD} *+, *+iteration )", re.IGNORECASE)
_CUT_HEAD = re.compile(r"Thread \d{0,40}$")
LOOKS_LIKE_RECORD = re.compile(r"(?i)kernel start ?:|\bthread \S{1,40} ?iteration .{0,9999}executed")

# What launchers put before each line: torchrun, mpirun --tag-output, srun --label and Intel MPI.
_RANK_PREFIX = re.compile(
    r"(?i)\[(?:rank|default)[ :=]?(\d{1,9})\]|\[\d+,(\d{1,9})\] ?<std"
    r"|^(\d{1,9}): |^\[(\d{1,6})\] |\brank (\d{1,9}):"
)
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)
_MAX_UNFINISHED = 16
_UNREADABLE = "lines that look like records but cannot be read, left out"

_Fields = dict[str, str | None]


@dataclass
class _Unfinished:
    """The beginning of a message that another thread interrupted."""

    text: str
    line: int
    prefix: str

    def continued(self, text: str) -> str:
        # Whatever labelled the first line (a rank, a time) labels the rest too, with other digits.
        label = text[: len(self.prefix)]
        is_labelled = label.translate(_ZERO_DIGITS) == self.prefix.translate(_ZERO_DIGITS)
        return _squeeze(self.text + (text[len(label) :] if is_labelled else text))


class LogReader:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._resolution = Resolution()
        self._times = TextTimes(builder.options, self._add_timed)
        self._unfinished: defaultdict[int | None, list[_Unfinished]] = defaultdict(list)  # by rank

    def read(self, lines: Iterable[str]) -> None:
        builder, pattern = self._builder, self._builder.options.pattern
        for number, line in enumerate(lines, start=1):
            if pattern:
                for record in pattern.finditer(line.rstrip()):
                    self._add(record.groupdict(), number, _rank_in(line[: record.start()].lstrip()))
            elif "thread" in (lower := line.lower()) or "start" in lower or any(self._unfinished.values()):
                self._read_thread_line(re.sub(r"[^\S ]", " ", line.rstrip("\n")), number, line.endswith("\n"))
        self._times.finish()
        for unfinished in self._unfinished.values():
            for message in unfinished:
                self._unreadable(message.line)
        if warning := self._resolution.warning():
            builder.notes.add(warning)

    def _read_thread_line(self, text: str, line: int, is_whole: bool) -> None:
        """Threads that share a stream interrupt each other between any two fields.

        The interrupting message then starts in mid-line, and the rest of the first one follows it.
        """
        lead, *messages = _BEFORE_HEAD.split(text)
        rank = _rank_in(lead.lstrip())
        prefix = lead
        if messages and (cut_head := _CUT_HEAD.search(lead)):
            prefix = lead[: cut_head.start()]
            messages.insert(0, cut_head[0])
        elif self._resume(lead, rank, line, is_cut=bool(messages)):
            prefix = ""
        for position, message in enumerate(map(_squeeze, messages), start=1):
            is_cut = position < len(messages)
            if record := _RECORD.match(message):
                self._add(record.groupdict(), line, rank)
            elif started := _STARTED.match(message):
                self._resume(message[started.end() :], rank, line, is_cut=is_cut)
            elif is_cut:
                unfinished = self._unfinished[rank]
                unfinished.append(_Unfinished(message, line, prefix))
                if len(unfinished) > _MAX_UNFINISHED:
                    self._unreadable(unfinished.pop(0).line)
            elif not is_whole or LOOKS_LIKE_RECORD.search(message):
                self._unreadable(line)

    def _resume(self, text: str, rank: int | None, line: int, *, is_cut: bool) -> bool:
        """Give text with no head to the interrupted message that it continues, if there is one."""
        unfinished = self._unfinished[rank] if text.strip() else []
        fitting = [
            (message, found)
            for message in unfinished
            if (found := _RECORD.match(whole := message.continued(text)) or _STARTED.match(whole))
        ]
        if fitting:
            message, found = fitting[-1]
            unfinished.remove(message)
            if found.re is _RECORD:
                self._add(found.groupdict(), message.line, rank)
                self._builder.notes.count("records cut by another thread's output, rejoined", message.line)
                if len(fitting) > 1:
                    self._builder.notes.count("rejoined records that may have swapped ends", message.line)
            return True
        if unfinished and is_cut and (longer := unfinished[-1].continued(text)) != unfinished[-1].text:
            unfinished[-1].text = longer
            return True
        if LOOKS_LIKE_RECORD.search(_squeeze(text)):
            self._unreadable(line)
        return False

    def _unreadable(self, line: int) -> None:
        self._builder.format = "log"
        self._builder.lose(_UNREADABLE, line)

    def _add(self, fields: _Fields, line: int, rank: int | None) -> None:
        texts = {role: text for role in ROLES if (text := fields.get(role))}
        words = {role: word for role in texts if (word := fields.get(f"{role}_unit") or fields.get("unit"))}
        units = {role: unit for role, word in words.items() if (unit := parse_unit(word)) is not None}
        if "start" in texts and len(units) == len(words):
            self._times.add(texts, units, line, (fields, rank))
        else:
            self._unreadable(line)

    def _add_timed(self, times: Times, line: int, rest: tuple[_Fields, int | None]) -> None:
        builder, (fields, rank) = self._builder, rest
        if any(fields.get(role) and role not in times for role in ROLES):
            self._unreadable(line)
            return
        builder.format = "log"
        self._resolution.observe(times["start"])
        self._resolution.observe(times.get("end"))
        device = as_label(fields.get("device")) or 0
        rank = as_int(fields["rank"]) if "rank" in fields else rank
        builder.identities[rank, device] = Identity(device, rank)
        builder.add(
            (rank, device),
            fields["name"] or "",
            whole_ns(times["start"]),
            whole_ns(times.get("end")),
            duration=whole_ns(times.get("duration")),
            stream=as_label(fields.get("stream")),
            thread=as_label(fields.get("thread")),
            iteration=as_int(fields.get("iteration")),
            line=line,
        )


def _squeeze(text: str) -> str:
    return re.sub("  +", " ", text)


def _rank_in(prefix: str) -> int | None:
    found = _RANK_PREFIX.search(prefix)
    return int(found[found.lastindex or 0]) if found else None
