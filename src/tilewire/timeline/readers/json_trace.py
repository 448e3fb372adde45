"""The top level of a JSON trace, whose keys may come in any order."""

from collections.abc import Iterator

from tilewire.timeline.errors import NoKernels
from tilewire.timeline.readers.builder import Builder
from tilewire.timeline.readers.chrome import HEADER_KEYS, ChromeTrace
from tilewire.timeline.readers.json_stream import JsonStream, Stopped
from tilewire.timeline.readers.rocprof_json import read_rocprof_processes


def read_json(chunks: Iterator[bytes], builder: Builder) -> None:
    stream = JsonStream(chunks, builder.notes)
    chrome = ChromeTrace(builder)
    try:
        if stream.peek() == b"[":
            chrome.read_events(stream)
        else:
            _read_members(stream, chrome, builder)
        if stream.peek() not in (b"", b"`"):  # a closing code fence is no loss
            builder.notes.add("text after the end of the JSON was ignored")
    except Stopped as stop:
        builder.notes.add_cut(str(stop))
    if chrome.has_events:
        chrome.finish()
    elif not builder.format:
        raise NoKernels("this JSON is not a trace: it has no `traceEvents` or `rocprofiler-sdk-tool` events")


def _read_members(stream: JsonStream, chrome: ChromeTrace, builder: Builder) -> None:
    for key in stream.members():
        if key == "traceEvents":
            builder.format = "chrome"
            chrome.read_events(stream)
        elif key == "rocprofiler-sdk-tool":
            read_rocprof_processes(stream, builder)
        elif key in HEADER_KEYS:
            chrome.set_header(key, stream.value())
        else:
            stream.skip()
