"""Chrome trace events, as Kineto, XLA, unitrace, tilewire and others write them.

Kineto's categories say what each event is, so those go straight to the builder or are dropped. The meaning
of the rest depends on metadata that may come last: they wait, in compact form, in `Tracks`.
"""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from tilewire.timeline.errors import TraceError
from tilewire.timeline.model import PERFETTO_EXPORT, TILE_TRACE, Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.chrome_tracks import Tracks
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL
from tilewire.timeline.readers.json_stream import JsonStream
from tilewire.timeline.times import MICROSECONDS, parse_time, whole_ns

HEADER_KEYS = ("tilewire", "distributedInfo", "deviceProperties", "baseTimeNanoseconds")
TILE_TRACE_VERSION = 1

# Kineto's categories in lower case; the short ones are from 2021.
_KERNEL = ("kernel",)
_COPY = ("gpu_memcpy", "memcpy")
_RUNTIME = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "xpu_driver")
_HOST = ("cpu_op", "operator", "user_annotation")
_IGNORED = (
    *("gpu_memset", "memset", "gpu_user_annotation", "cuda_sync", "cuda_event", "cuda_profiler_range"),
    *("python_function", "overhead", "trace"),
)
_OPEN_SPANS_SEARCHED = 64
_NULL = Raw(b"null")

_Scalar = str | int | float | None


class _Event(msgspec.Struct, gc=False):
    # Most events are dropped unread, so times and arguments stay as text until they are needed.
    ph: _Scalar = None
    cat: _Scalar = None
    name: _Scalar = None
    pid: _Scalar = None
    tid: _Scalar = None
    ts: Raw = _NULL
    dur: Raw = _NULL
    args: Raw = _NULL


class _Args(msgspec.Struct, gc=False):
    name: Any = None
    device: Any = None
    stream: Any = None
    correlation: Any = None
    correlation_id: Any = None  # XLA
    step_num: Any = None  # XLA


_ARGS = msgspec.json.Decoder(_Args | None)
_NO_ARGS = _Args()
_label = functools.lru_cache(4096)(as_label)


class ChromeTrace:
    def __init__(self, builder: Builder) -> None:
        self.has_events = False
        self._builder = builder
        self._host = builder.hosts[0]
        self._header: dict[str, Any] = {}
        self._tracks = Tracks(builder)
        self._open: dict[tuple[Label, Label], list[_Event]] = {}
        self._saw_host_categories = False
        self._handler_for = functools.lru_cache(4096)(self._choose_handler)

    def set_header(self, key: str, value: Any) -> None:
        self._header[key] = value
        written_as = _field(value, "format") if key == "tilewire" else None
        if written_as == PERFETTO_EXPORT:  # its marks would be counted as kernels
            raise TraceError("this was written by --perfetto; give the trace that it was made from")
        if written_as == TILE_TRACE:
            version = as_int(value.get("version"))
            if version is None or version > TILE_TRACE_VERSION:
                raise TraceError(
                    f"this is a version {value.get('version')!r} tile trace, and this release reads up to "
                    f"version {TILE_TRACE_VERSION}: upgrade tilewire"
                )

    def read_events(self, stream: JsonStream) -> None:
        for batch in stream.records(_Event):
            self.has_events = self.has_events or any(event.ph for event in batch)
            for event in batch:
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
        builder.notes.count("begin events with no end, left out", times=sum(map(len, self._open.values())))
        builder.epoch = as_int(header.get("baseTimeNanoseconds")) or 0
        if _field(header.get("tilewire"), "format") == TILE_TRACE:
            self._tracks.add_tile_spans(header["tilewire"])
            return
        rank = as_int(_field(header.get("distributedInfo"), "rank"))
        if not (devices := builder.device_keys()):
            self._tracks.add_kernels(rank, may_guess=not self._saw_host_categories)
            return
        builder.format = "kineto"
        properties = header.get("deviceProperties")
        models = {
            as_label(_field(entry, "id")): str(_field(entry, "name") or "") or None
            for entry in (properties if isinstance(properties, list) else [])
        }
        for device in map(as_label, devices):
            builder.identities[device] = Identity(device, rank, models.get(device))
        self._tracks.note_unused(set(devices))

    def _choose_handler(self, category: _Scalar) -> Callable[[_Event], None]:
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

    def _device_span(self, event: _Event, kind: Kind | None = None) -> None:
        args = _args(event)
        device = _label(event.pid) if args.device is None else as_label(args.device)
        self._builder.add(
            0 if device is None else device,
            _name(event),
            *self._times(event),
            kind=kind,
            stream=_label(event.tid) if args.stream is None else as_label(args.stream),
            correlation=as_int(args.correlation),
        )

    def _runtime_call(self, event: _Event) -> None:
        if TELLING_CALL.search(name := _name(event)):
            self._host.call(name, *self._times(event), as_int(event.tid), as_int(_args(event).correlation))

    def _host_span(self, event: _Event) -> None:
        if type(event.name) is str and event.name.startswith(STEP_PREFIX):
            self._host.step(event.name, *self._times(event))

    def _other_span(self, event: _Event) -> None:
        pid, args, name = _label(event.pid), _args(event), _name(event)
        correlation = as_int(args.correlation_id)
        if name.startswith(STEP_PREFIX):
            self._host_span(event)
        elif not self._tracks.is_xla_host(pid):
            self._tracks.add(pid, _label(event.tid), event.cat, name, *self._times(event), correlation)
        elif args.step_num is not None:
            self._host.step(str(args.step_num), *self._times(event))
        elif "Synchronize" in name:
            self._host.call(name, *self._times(event), None, None)
        elif correlation is not None:  # on CUDA, XLA names a launch after its kernel
            self._host.launch(self._time(event.ts), as_int(event.tid), correlation)

    def _begin(self, event: _Event) -> None:
        # A Raw keeps its whole batch alive.
        event.ts, event.dur, event.args = event.ts.copy(), _NULL, event.args.copy()
        self._open.setdefault((_label(event.pid), _label(event.tid)), []).append(event)

    def _end(self, event: _Event) -> None:
        stack = self._open.get((_label(event.pid), _label(event.tid)))
        if not stack:
            self._builder.notes.count("end events with no beginning, left out")
            return
        # Spans should nest. Where they cross instead, the end's name tells which one it closes.
        newest_first = range(len(stack))[: -_OPEN_SPANS_SEARCHED - 1 : -1]
        begin = stack.pop(next((i for i in newest_first if stack[i].name == event.name), -1))
        start, end = self._time(begin.ts), self._time(event.ts)
        if start is not None and end is not None:
            begin.dur = Raw(b"%de-3" % (end - start))
        self._handler_for(begin.cat)(begin)

    def _times(self, event: _Event) -> tuple[int | None, int | None]:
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


def _name(event: _Event) -> str:
    return "" if event.name is None else str(event.name)


def _args(event: _Event) -> _Args:
    try:
        return _ARGS.decode(event.args) or _NO_ARGS
    except UnicodeDecodeError:
        event.args = Raw(bytes(event.args).decode(errors="replace"))
        return _args(event)
    except msgspec.DecodeError:
        return _NO_ARGS


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
