"""The top level of a JSON trace, whose keys may come in any order."""

from collections.abc import Iterator

from tilewire.timeline.errors import UnknownFormat
from tilewire.timeline.readers.builder import Builder
from tilewire.timeline.readers.chrome import HEADER_KEYS, ChromeTrace, Event
from tilewire.timeline.readers.json_stream import JsonStream, Stopped
from tilewire.timeline.readers.rocprof_json import read_rocprof_processes


def read_json(chunks: Iterator[bytes], builder: Builder) -> None:
    stream = JsonStream(chunks, builder.notes)
    chrome = ChromeTrace(builder)
    has_events = False
    try:
        for batch in _event_batches(stream, chrome, builder):
            has_events = has_events or any(event.ph for event in batch)
            chrome.read(batch)
        if stream.peek() not in (b"", b"`"):  # a closing code fence is no loss
            builder.notes.add("text after the end of the JSON was ignored")
    except Stopped as stop:
        builder.notes.add_cut(str(stop))
    if has_events:
        chrome.finish()
    elif not builder.format and not builder.notes.cut_short:
        raise UnknownFormat(
            "this JSON is not a trace: it has no `traceEvents` or `rocprofiler-sdk-tool` events"
        )


def _event_batches(stream: JsonStream, chrome: ChromeTrace, builder: Builder) -> Iterator[list[Event]]:
    """The Chrome events. Whatever lies around them is read on the way."""
    if stream.peek() == b"[":
        yield from stream.records(Event)
        return
    for key in stream.members():
        if key == "traceEvents":
            builder.format = "chrome"
            yield from stream.records(Event)
        elif key == "rocprofiler-sdk-tool":
            read_rocprof_processes(stream, builder)
        elif key in HEADER_KEYS:
            chrome.set_header(key, stream.value())
        else:
            stream.skip()
