"""The JSON output of rocprofv3."""

from array import array
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from tilewire.timeline.model import Kind
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.host import TELLING_CALL
from tilewire.timeline.readers.json_stream import JsonStream

_Int64 = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_GPU_AGENT = 2


class _Handle(msgspec.Struct, frozen=True):
    handle: _Int64 = 0


class _Correlation(msgspec.Struct, frozen=True):
    internal: _Int64 = 0


class _Agent(msgspec.Struct):
    id: _Handle
    type: int = _GPU_AGENT
    node_id: int | None = None
    logical_node_id: int | None = None
    product_name: str | None = None


class _Symbol(msgspec.Struct):
    kernel_id: int
    formatted_kernel_name: str = ""
    kernel_name: str = ""


class _DispatchInfo(msgspec.Struct, frozen=True):
    agent_id: _Handle = _Handle()
    queue_id: _Handle = _Handle()
    kernel_id: _Int64 = 0


class _Record(msgspec.Struct):
    """A dispatch, a copy or an API call."""

    start_timestamp: _Int64 | None = None
    end_timestamp: _Int64 | None = None
    thread_id: _Int64 = 0
    correlation_id: _Correlation = _Correlation()
    kind: _Int64 = 0
    operation: _Int64 = 0
    dispatch_info: _DispatchInfo = _DispatchInfo()
    src_agent_id: _Handle = _Handle()
    dst_agent_id: _Handle = _Handle()

    def details(self, table: str) -> tuple[int, int, int]:
        if table == "kernel_dispatch":
            info = self.dispatch_info
            return info.agent_id.handle, info.queue_id.handle, info.kernel_id
        if table == "memory_copy":
            return self.src_agent_id.handle, self.dst_agent_id.handle, 0
        return self.kind, self.operation, 0


def read_rocprof_processes(stream: JsonStream, builder: Builder) -> None:
    builder.format, builder.shares_clock = "rocprofv3", True
    for number, _ in enumerate(stream.elements()):
        process = _Process()
        try:
            process.read(stream)
        finally:  # a truncated file keeps what it has
            process.add_to(builder, number)


class _Process:
    """Records refer to agents, symbols and operations by number, and those tables may come after them."""

    def __init__(self) -> None:
        self._agents: dict[int, _Agent] = {}
        self._symbols: dict[int, str] = {}
        self._operations: Any = None
        self._tables = {name: array("q") for name in ("kernel_dispatch", "memory_copy", "hip_api")}

    def read(self, stream: JsonStream) -> None:
        for key in stream.members():
            if key == "agents":
                for agents in stream.records(_Agent):
                    self._agents |= {agent.id.handle: agent for agent in agents}
            elif key == "kernel_symbols":
                for symbols in stream.records(_Symbol):
                    self._symbols |= {s.kernel_id: s.formatted_kernel_name or s.kernel_name for s in symbols}
            elif key == "strings":
                for table in stream.members():
                    if table == "buffer_records":
                        self._operations = stream.value()
                    else:
                        stream.skip()
            elif key == "buffer_records":
                for table in stream.members():
                    self._read_table(stream, table)
            else:
                stream.skip()

    def _read_table(self, stream: JsonStream, table: str) -> None:
        if table not in self._tables:
            stream.skip()
            return
        for batch in stream.records(_Record):
            for record in batch:
                start, end = record.start_timestamp, record.end_timestamp
                times = (-1, -1) if start is None or end is None else (start, end)
                row = (*times, record.thread_id, record.correlation_id.internal, *record.details(table))
                self._tables[table].extend(row)

    def add_to(self, builder: Builder, process: int) -> None:
        for start, end, thread, correlation, agent, queue, kernel in self._rows("kernel_dispatch"):
            builder.add(
                self._device(builder, agent),
                self._symbols.get(kernel, f"kernel {kernel}"),
                None if start < 0 else start,
                end,
                stream=queue,
                thread=thread,
                process=process,
                correlation=correlation,
            )
        for start, end, thread, _, source, target, _ in self._rows("memory_copy"):
            from_gpu = source in self._agents and self._agents[source].type == _GPU_AGENT
            device = self._device(builder, source if from_gpu else target)
            if start >= 0:
                builder.add(device, "memory copy", start, end, kind=Kind.COPY, thread=thread, process=process)
        for start, end, thread, correlation, kind, operation, _ in self._rows("hip_api"):
            if start >= 0 and TELLING_CALL.search(name := self._operation_name(kind, operation)):
                builder.hosts[process].call(name, start, end, thread, correlation)

    def _rows(self, table: str) -> Iterator[tuple[int, ...]]:
        return zip(*[iter(self._tables[table])] * 7, strict=True)

    def _device(self, builder: Builder, handle: int) -> int:
        """An agent's number as rocprofv3's CSV gives it. Unlike the handle, all processes agree on it."""
        if not (agent := self._agents.get(handle)):
            return handle
        number = next(n for n in (agent.logical_node_id, agent.node_id, handle) if n is not None)
        if number not in builder.identities:
            builder.identities[number] = Identity(number, model=agent.product_name or None)
        return number

    def _operation_name(self, kind: int, operation: int) -> str:
        try:
            return str(self._operations[kind]["operations"][operation])
        except (LookupError, TypeError):
            return ""
