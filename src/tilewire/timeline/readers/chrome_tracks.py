"""Decides which spans of a Chrome trace are kernels, where no Kineto category says so."""

import re
from array import array
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from tilewire.timeline.kernel_names import operation_of
from tilewire.timeline.model import MISSING, TILE_TRACE, Collective, Interner, Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity, Transfer
from tilewire.timeline.times import TIME_LIMIT_NS

_TILE_KINDS = {"compute": Kind.COMPUTE, "comm": Kind.COMM, "wait": Kind.WAIT}
_XLA_DEVICE = re.compile(r"/device:GPU:(\d{1,9})")
_XLA_STREAM = re.compile(r"Stream #(\d{1,18})")
_XLA_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-(?:permute|broadcast))"
    r"(?:-start|-done)?(?:\.\d+)*"
)
_UNITRACE_RANK = re.compile(r"RANK (\d{1,9}) ")
_UNITRACE_MODEL = re.compile(r">\[([^\]]+)\]")
_UNITRACE_DEVICE = re.compile(r" #(\d{1,9})(\.\d+)?$")
_UNITRACE_THREAD = re.compile(r"Thread (\d{1,18}) (.+)")
_SOUNDS_LIKE_GPU = re.compile(r"(?i)(?<![a-z])(gpu|cuda|device|stream|kernel)s?(?![a-z])")
_SOUNDS_LIKE_HOST = re.compile(r"(?i)(?<![a-z])(cpu|host|api)(?![a-z])")


class _Track(NamedTuple):
    pid: Label
    tid: Label
    category: str


class Tracks:
    """Spans by process, thread and category, with the names that metadata gives to the first two."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._processes: dict[Label, str] = {}
        self._threads: dict[tuple[Label, Label], str] = {}
        self._names = Interner[tuple[str, str | None]]()  # with the collective that it ran for
        self._spans: dict[_Track, array[int]] = {}  # name, start, end, correlation

    def set_name(self, what: object, pid: Label, tid: Label, name: object) -> None:
        if what == "process_name" and name is not None:
            self._processes[pid] = str(name)
        elif what == "thread_name" and name is not None:
            self._threads[pid, tid] = str(name)

    def process_name(self, pid: Label) -> str:
        return self._processes.get(pid, "")

    def is_xla_host(self, pid: Label) -> bool:
        return "/host:" in self.process_name(pid)

    def add(
        self,
        pid: Label,
        tid: Label,
        category: object,
        name: str,
        start: int | None,
        end: int | None,
        correlation: int | None,
        hlo_op: object,
    ) -> None:
        collective = _XLA_COLLECTIVE.fullmatch(hlo_op) if isinstance(hlo_op, str) else None
        number = self._names[name, operation_of(collective[1]) if collective else None]
        if start is None or end is None or max(abs(start), abs(end)) >= TIME_LIMIT_NS:
            start = end = MISSING
        spans = self._spans.setdefault(_Track(pid, tid, str(category or "").strip().lower()), array("q"))
        spans.extend((number, start, end, MISSING if correlation is None else correlation))

    def add_tile_spans(self, header: dict[str, Any]) -> None:
        """A process is a rank, a thread is one program of one kernel, and the category is the kind."""
        builder = self._builder
        builder.format = TILE_TRACE
        if dropped := as_int(header.get("dropped_spans")):
            builder.notes.add(f"{dropped} spans were dropped while recording, so the figures are too low")
        model = str(header.get("device") or "") or None
        for pid in [*self._processes, *(track.pid for track in self._spans)]:
            builder.identities[pid] = Identity(pid, as_int(pid), model)
        for track, kind in [(track, _TILE_KINDS.get(track.category)) for track in self._spans]:
            if kind is not None:
                self._hand_over(track, track.pid, track.tid, self._threads.get(track[:2]), kind)
        self.note_unused({track.pid for track in self._spans})

    def add_kernels(self, rank: int | None, *, may_guess: bool) -> None:
        """Find the kernels by unitrace's category or XLA's names, or else, if allowed, by any names."""
        if gpu_ops := [track for track in self._spans if track.category == "gpu_op"]:
            self._add_unitrace(gpu_ops)
        elif any(_XLA_DEVICE.search(name) or "/host:" in name for name in self._processes.values()):
            self._add_xla()
        else:
            self._add_plain(rank, may_guess)

    def note_unused(self, pids: set[Any]) -> None:
        """Report the spans in these processes that no rule took."""
        unused: Counter[str] = Counter()
        for track, spans in self._spans.items():
            if track.pid in pids:
                unused[track.category] += len(spans) // 4
        for category, count in unused.most_common(10):
            self._builder.notes.count(f"spans of the unknown category {category!r}, left out", times=count)

    def _add_unitrace(self, tracks: list[_Track]) -> None:
        self._builder.format = "unitrace"
        for track in tracks:
            process = self._processes.get(track.pid, "")
            rank, model = _UNITRACE_RANK.match(process), _UNITRACE_MODEL.search(process)
            device: Label = track.pid
            if numbered := _UNITRACE_DEVICE.search(process):  # "#1.0" is tile 0 of card 1
                device = numbered[1] + numbered[2] if numbered[2] else int(numbered[1])
            self._builder.identities[track.pid] = Identity(
                device, int(rank[1]) if rank else None, model[1] if model else None, track.pid
            )
            if thread := _UNITRACE_THREAD.match(self._threads.get(track[:2], "")):
                self._hand_over(track, track.pid, thread[2], int(thread[1]))
            else:
                self._hand_over(track, track.pid, self._threads.get(track[:2], track.tid))

    def _add_xla(self) -> None:
        # A device's other threads (XLA Ops, XLA Modules, Steps...) show the same work again.
        self._builder.format = "xla"
        for track in list(self._spans):
            device = _XLA_DEVICE.search(self._processes.get(track.pid, ""))
            stream = _XLA_STREAM.match(self._threads.get(track[:2], ""))
            if device and stream:
                self._builder.identities[track.pid] = Identity(int(device[1]), process=track.pid)
                self._hand_over(track, track.pid, int(stream[1]))
        self._builder.shares_clock = sum(map(self.is_xla_host, self._processes)) <= 1

    def _add_plain(self, rank: int | None, may_guess: bool) -> None:
        builder = self._builder
        builder.format = "chrome"
        not_host = [track for track in self._spans if not _SOUNDS_LIKE_HOST.search(self._describe(track))]
        marked = {track for track in not_host if _SOUNDS_LIKE_GPU.search(self._describe(track))}
        if gpu_pids := {track.pid for track in marked}:
            # Beside the GPU's threads, one with no name is the GPU's too; one with another name is not.
            beside = [track for track in not_host if track.pid in gpu_pids]
            chosen = [track for track in beside if track in marked or track[:2] not in self._threads]
            for track in sorted(set(beside) - set(chosen), key=str):
                builder.notes.add(
                    f"thread {self._threads[track[:2]]!r} was taken for the host's, and left out"
                )
        else:
            chosen = not_host if may_guess else []
            if chosen:
                builder.notes.add(
                    "nothing marks the GPU's work, so all spans but the host's count as kernels"
                )
        for track in chosen:
            device = 0 if track.pid is None else track.pid
            builder.identities[device] = Identity(device, rank, self._processes.get(track.pid))
            self._hand_over(track, device, track.tid, as_label(self._threads.get(track[:2])))

    def _describe(self, track: _Track) -> str:
        process, thread = self._processes.get(track.pid, track.pid), self._threads.get(track[:2], track.tid)
        return f"{process} {thread} {track.category}"

    def _hand_over(
        self, track: _Track, device: Hashable, stream: Label, thread: Label = None, kind: Kind | None = None
    ) -> None:
        names, fields = self._names.keys_by_number, iter(self._spans.pop(track))
        for number, start, end, correlation in zip(fields, fields, fields, fields, strict=True):
            name, operation = names[number]
            self._builder.add(
                device,
                name,
                None if start == MISSING else start,
                end,
                kind=kind,
                stream=stream,
                thread=thread,
                correlation=correlation,
                transfer=Transfer(Collective(operation)) if operation else None,
            )
