"""Chrome trace events, as Kineto, XLA, unitrace, tilewire and others write them.

Kineto's categories say what each event is, so those go straight to the builder or are dropped. The meaning
of the rest depends on metadata that may come last: they wait, in compact form, in `Tracks`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw

from tilewire.timeline.errors import TraceError
from tilewire.timeline.model import PERFETTO_EXPORT, TILE_TRACE, Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder
from tilewire.timeline.readers.chrome_tracks import Tracks
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL
from tilewire.timeline.readers.kineto import Args, Kineto, field
from tilewire.timeline.times import MICROSECONDS, format_microseconds, parse_time, whole_ns

HEADER_KEYS = ("tilewire", "distributedInfo", "deviceProperties", "baseTimeNanoseconds")
TILE_TRACE_VERSION = 1

# Kineto's categories in lower case; the short ones are from 2021.
_KERNEL = ("kernel", "mtia_ccp_events")
_COPY = ("gpu_memcpy", "memcpy")
_RUNTIME = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "xpu_driver", "mtia_runtime")
_HOST = ("cpu_op", "operator", "user_annotation")
_IGNORED = (
    *("gpu_memset", "memset", "gpu_user_annotation", "cuda_sync", "cuda_event", "cuda_profiler_range"),
    *("python_function", "overhead", "trace"),
)
_OPEN_SPANS_SEARCHED = 64
_NULL = Raw(b"null")

_Scalar = str | int | float | None


class Event(msgspec.Struct, gc=False):
    # Most events are dropped unread, so times and arguments stay as text until they are needed.
    ph: _Scalar = None
    cat: _Scalar = None
    name: _Scalar = None
    pid: _Scalar = None
    tid: _Scalar = None
    ts: Raw = _NULL
    dur: Raw = _NULL
    args: Raw = _NULL

    @staticmethod
    def of(phase: str, pid: Label, tid: Label, name: str, ns: int = 0, **fields: Any) -> "Event":
        """An event from a binary format. `fields` are `cat`, `dur` in nanoseconds, and `args`."""
        start, duration = (Raw(format_microseconds(time).encode()) for time in (ns, fields.get("dur", 0)))
        args = Raw(msgspec.json.encode(fields["args"])) if fields.get("args") else _NULL
        return Event(phase, fields.get("cat"), name, pid, tid, start, duration, args)


_ARGS = msgspec.json.Decoder(Args | None)
_NO_ARGS = Args()
_is_telling = functools.lru_cache(4096)(TELLING_CALL.search)
_label = functools.lru_cache(4096)(as_label)


class ChromeTrace:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._kineto = Kineto(builder)
        self._header: dict[str, Any] = {}
        self._tracks = Tracks(builder)
        self._open: dict[tuple[Label, Label], list[Event]] = {}
        self._saw_host_categories = False
        self._host_pid: _Scalar = None
        self._handler_for = functools.lru_cache(4096)(self._choose_handler)

    def set_header(self, key: str, value: Any) -> None:
        self._header[key] = value
        written_as = field(value, "format") if key == "tilewire" else None
        if written_as == PERFETTO_EXPORT:  # its marks would be counted as kernels
            raise TraceError("this was written by --perfetto; give the trace that it was made from")
        if written_as == TILE_TRACE:
            version = as_int(value.get("version"))
            if version is None or version > TILE_TRACE_VERSION:
                raise TraceError(
                    f"this is a version {value.get('version')!r} tile trace, and this release reads up to "
                    f"version {TILE_TRACE_VERSION}: upgrade tilewire"
                )

    def read(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.ph == "X":
                self._handler_for(event.cat)(event)
            elif event.ph == "M":
                self._tracks.set_name(event.name, _label(event.pid), _label(event.tid), _args(event).name)
            elif event.ph == "B":
                self._begin(event)
            elif event.ph == "E":
                self._end(event)

    def finish(self) -> None:
        builder, header = self._builder, self._header
        builder.lose("begin events with no end, left out", times=sum(map(len, self._open.values())))
        builder.epoch = as_int(header.get("baseTimeNanoseconds")) or 0
        if field(header.get("tilewire"), "format") == TILE_TRACE:
            self._tracks.add_tile_spans(header["tilewire"])
            return
        builder.hosts[0] = self._kineto.all_hosts()
        if pids := self._kineto.pids:
            self._kineto.finish(header, self._tracks.process_name)
            self._tracks.note_unused(pids)
        else:
            rank = as_int(field(header.get("distributedInfo"), "rank"))
            self._tracks.add_kernels(rank, may_guess=not self._saw_host_categories)

    def _choose_handler(self, category: _Scalar) -> Callable[[Event], None]:
        word = str(category).strip().lower()
        if word in _KERNEL:
            return self._device_span
        if word in _COPY:
            return functools.partial(self._device_span, kind=Kind.COPY)
        if word in _RUNTIME:
            return self._runtime_call
        if word in _HOST:
            self._saw_host_categories = True
            return self._host_span
        return (lambda event: None) if word in _IGNORED else self._other_span

    def _device_span(self, event: Event, kind: Kind | None = None) -> None:
        pid, tid = _label(event.pid), _label(event.tid)
        self._kineto.add(pid, tid, _name(event), *self._times(event), _args(event), kind)

    def _runtime_call(self, event: Event) -> None:
        if not _is_telling(name := _name(event)):
            return
        host, thread = self._kineto.host(_label(event.pid)), as_int(event.tid)
        if "Launch" in name:  # most calls are, and when they end is of no use
            host.launch(self._time(event.ts), thread, as_int(_args(event).correlation))
        else:
            host.call(name, *self._times(event), thread, None)

    def _host_span(self, event: Event) -> None:
        if event.pid != self._host_pid:  # most events come here, so this path is kept short
            self._host_pid = event.pid
            self._kineto.host(_label(event.pid))
        if type(event.name) is str and event.name.startswith(STEP_PREFIX):
            self._kineto.host(_label(event.pid)).step(event.name, *self._times(event))

    def _other_span(self, event: Event) -> None:
        pid, tid, args, name = _label(event.pid), _label(event.tid), _args(event), _name(event)
        correlation = as_int(args.correlation_id)
        if name.startswith(STEP_PREFIX):
            self._host_span(event)
        elif not self._tracks.is_xla_host(pid):
            self._tracks.add(pid, tid, event.cat, name, *self._times(event), correlation, args.hlo_op)
        elif args.step_num is not None:
            self._kineto.host(pid).step(str(args.step_num), *self._times(event))
        elif "Synchronize" in name:
            self._kineto.host(pid).call(name, *self._times(event), None, None)
        elif correlation is not None:  # on CUDA, XLA names a launch after its kernel
            self._kineto.host(pid).launch(self._time(event.ts), as_int(event.tid), correlation)

    def _begin(self, event: Event) -> None:
        # A Raw keeps its whole batch alive.
        event.ts, event.dur, event.args = event.ts.copy(), _NULL, event.args.copy()
        self._open.setdefault((_label(event.pid), _label(event.tid)), []).append(event)

    def _end(self, event: Event) -> None:
        stack = self._open.get((_label(event.pid), _label(event.tid)))
        if not stack:
            self._builder.lose("end events with no beginning, left out")
            return
        # Spans should nest. Where they cross instead, the end's name tells which one it closes.
        newest_first = range(len(stack))[: -_OPEN_SPANS_SEARCHED - 1 : -1]
        begin = stack.pop(next((i for i in newest_first if stack[i].name == event.name), -1))
        start, end = self._time(begin.ts), self._time(event.ts)
        if start is not None and end is not None:
            begin.dur = Raw(format_microseconds(end - start).encode())
        self._handler_for(begin.cat)(begin)

    def _times(self, event: Event) -> tuple[int | None, int | None]:
        start, duration = self._time(event.ts), self._time(event.dur)
        return start, None if start is None or duration is None else start + duration

    def _time(self, microseconds: Raw) -> int | None:
        text = bytes(microseconds)
        whole, _, fraction = text.partition(b".")
        if len(fraction) <= 3 and len(whole) <= 20 and (whole + fraction).isdigit():
            return int(whole + fraction.ljust(3, b"0"))
        time = whole_ns(parse_time(text.strip(b'"').decode(errors="replace"), MICROSECONDS))
        if time is not None and text.startswith(b'"'):
            self._builder.notes.add("times written as strings were read as numbers")
        return time


def _name(event: Event) -> str:
    return "" if event.name is None else str(event.name)


def _args(event: Event) -> Args:
    try:
        return _ARGS.decode(event.args) or _NO_ARGS
    except UnicodeDecodeError:
        event.args = Raw(bytes(event.args).decode(errors="replace"))
        return _args(event)
    except msgspec.DecodeError:
        return _NO_ARGS
