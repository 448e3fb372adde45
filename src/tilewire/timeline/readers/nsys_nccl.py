"""NCCL's NVTX ranges in an Nsight export, which tell a kernel's collective, communicator and size."""

import bisect
import struct
from collections import defaultdict
from typing import Any, NamedTuple

from tilewire.timeline.kernel_names import operation_of
from tilewire.timeline.model import Collective, Group, as_int
from tilewire.timeline.readers.builder import Transfer
from tilewire.timeline.readers.database import Database

_PAYLOAD_HEADER = struct.Struct("<QQ16x")  # domain and schema; the schema's fields follow
_COMMUNICATOR, _BYTES, _RANKS = "NCCL communicator ID", "Message size [bytes]", "No. of ranks"
_FIELD_BYTES = {_COMMUNICATOR: 8, _BYTES: 8, _RANKS: 4}
_GROUP_END = "ncclGroupEnd"
_SIZED_PER_RANK = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")


class _Call(NamedTuple):
    start: int
    end: int
    name: str
    communicator: int | None
    bytes: int | None


class NcclCalls:
    def __init__(self, database: Database) -> None:
        self._offsets: defaultdict[tuple[Any, Any], dict[str, int]] = defaultdict(dict)
        entries = database.select("NVTX_PAYLOAD_SCHEMA_ENTRIES", "domainId", "schemaId", "name", "offset")
        for domain, schema, name, offset in entries:
            if name in _FIELD_BYTES:
                self._offsets[domain, schema][name] = _PAYLOAD_HEADER.size + abs(as_int(offset) or 0)
        self._calls: defaultdict[Any, list[_Call]] = defaultdict(list)  # by thread, in order of start
        self._sizes: dict[int | None, int] = {}

    def add(self, thread: Any, name: str, start: int | None, end: int | None, payload: Any) -> None:
        fields = self._fields(payload)
        if _RANKS in fields and _COMMUNICATOR in fields:
            self._sizes[fields[_COMMUNICATOR]] = fields[_RANKS]
        is_call = name.isalpha() and (name in ("ncclGroupStart", _GROUP_END) or operation_of(name) != "other")
        if is_call and start is not None and end is not None:
            call = _Call(start, end, name, fields.get(_COMMUNICATOR), fields.get(_BYTES))
            bisect.insort(self._calls[thread], call, key=lambda call: call.start)

    def launched(self, thread: Any, time: int | None) -> Transfer | None:
        """What the kernel does that this thread launched at this time, if NCCL launched it."""
        calls = self._calls.get(thread, [])
        index = -1 if time is None else bisect.bisect_right(calls, time, key=lambda call: call.start) - 1
        if time is None or index < 0 or time > calls[index].end:
            return None
        batch = _grouped(calls, index) if calls[index].name == _GROUP_END else [calls[index]]
        operations = {operation_of(call.name) for call in batch}
        communicators = {call.communicator for call in batch}
        operation = "send_recv" if operations == {"send", "recv"} else min(operations, default="other")
        if (
            operation == "other"
            or len(communicators) > 1
            or (len(operations) > 1 and operation != "send_recv")
        ):
            return None  # several kernels may share such a batch, and nothing says which took what
        (communicator,) = communicators
        if communicator is None:
            return Transfer(Collective(operation))
        ranks = self._sizes.get(communicator)
        size = sum(call.bytes or 0 for call in batch if operation != "send_recv" or call.name == "ncclSend")
        total = size * (ranks or 0) if operation in _SIZED_PER_RANK else size
        return Transfer(Collective(operation, Group(f"{communicator:#x}", size=ranks)), total or None)

    def _fields(self, payload: Any) -> dict[str, int]:
        if not isinstance(payload, bytes) or len(payload) < _PAYLOAD_HEADER.size:
            return {}
        return {
            name: int.from_bytes(payload[offset : offset + _FIELD_BYTES[name]], "little")
            for name, offset in self._offsets.get(_PAYLOAD_HEADER.unpack_from(payload), {}).items()
            if offset + _FIELD_BYTES[name] <= len(payload)
        }


def _grouped(calls: list[_Call], end: int) -> list[_Call]:
    """The calls between an `ncclGroupEnd` and its `ncclGroupStart`. Groups nest."""
    batch, depth = [], 0
    for index in range(end, -1, -1):
        name = calls[index].name
        depth += (name == _GROUP_END) - (name == "ncclGroupStart")
        if not depth:
            break
        if not name.startswith("ncclGroup"):
            batch.append(calls[index])
    return batch
