"""The SQLite export of Nsight Systems."""

from collections.abc import Hashable
from typing import Any

from tilewire.timeline.model import Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity, Transfer
from tilewire.timeline.readers.database import Database
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL
from tilewire.timeline.readers.nsys_nccl import NcclCalls

_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
_ID_RANGE = 1 << 24  # a global id holds the thread in its low 24 bits, the pid in the next, then the machine


def is_nsys(database: Database) -> bool:
    return not database.tables.isdisjoint({"StringIds", _KERNELS, _GRAPHS})


def read_nsys(database: Database, builder: Builder) -> None:
    builder.format, builder.shares_clock = "nsys", True
    for (epoch,) in database.select("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
        builder.epoch = as_int(epoch) or 0
    export = _Export(database, builder)
    export.read_host_work()
    export.read_device_work()


class _Export:
    def __init__(self, database: Database, builder: Builder) -> None:
        self._database, self._builder = database, builder
        self._transfers: dict[tuple[int, int | None], Transfer] = {}  # by process and correlation id
        self._models = {
            as_label(gpu): str(name or "") or None
            for gpu, name in database.select("TARGET_INFO_GPU", "id", "name")
        }
        devices = database.select("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId", "uuid")
        self._gpus = {(as_int(pid), as_label(own)): (as_label(gpu), uuid) for pid, own, gpu, uuid in devices}
        self._first_users: dict[Hashable, int] = {}

    def read_host_work(self) -> None:
        database, hosts = self._database, self._builder.hosts
        nccl = NcclCalls(database)
        ranges = database.select("NVTX_EVENTS", "start", "end", "globalTid", "text", "textId", "binaryData")
        for start, end, global_id, text, text_id, payload in ranges:
            name = str(text or self._string(text_id))
            if name.startswith(STEP_PREFIX):
                hosts[_split_id(global_id)[0]].step(name, as_int(start), as_int(end))
            elif name.startswith("nccl"):
                nccl.add(global_id, name, as_int(start), as_int(end), payload)
        calls = database.select(
            "CUPTI_ACTIVITY_KIND_RUNTIME", "start", "end", "globalTid", "nameId", "correlationId"
        )
        for start, end, global_id, name_id, correlation in calls:
            name = self._string(name_id).partition("_v")[0]  # cudaLaunchKernel_v7000
            if TELLING_CALL.search(name):
                process, thread = _split_id(global_id)
                hosts[process].call(name, as_int(start), as_int(end), thread, as_int(correlation))
                if "LaunchKernel" in name and (transfer := nccl.launched(global_id, as_int(start))):
                    self._transfers[process, as_int(correlation)] = transfer

    def read_device_work(self) -> None:
        shared = ("start", "end", "deviceId", "streamId", "globalPid", "correlationId")
        process = 0  # a row that names no process is its neighbour's
        for table, kind in ((_KERNELS, None), (_GRAPHS, Kind.GRAPH), (_COPIES, Kind.COPY)):
            rows = self._database.select(table, *shared, "demangledName", "shortName", "graphId")
            for start, end, device, stream, global_id, correlation, full_name, short_name, graph in rows:
                process = process if global_id is None else _split_id(global_id)[0]
                correlation = as_int(correlation)
                if kind is None:
                    name = self._string(full_name) or self._string(short_name)
                else:
                    name = "memory copy" if kind == Kind.COPY else f"CUDA graph {graph or ''}"
                self._builder.add(
                    self._device(process, as_label(device) or 0),
                    name,
                    as_int(start),
                    as_int(end),
                    kind=kind,
                    stream=as_label(stream),
                    process=process,
                    correlation=correlation,
                    transfer=self._transfers.get((process, correlation)),
                )

    def _device(self, process: int, number: Label) -> Hashable:
        """`number` counts only the GPUs that the process sees. A table says which of the machine's it is."""
        identities = self._builder.identities
        if (process, number) not in identities:
            pid = process % _ID_RANGE
            if gpu := self._gpus.get((pid, number)):  # MIG instances of one GPU differ in their UUIDs
                identity = Identity(
                    gpu[0], None, self._models.get(gpu[0]), self._first_users.setdefault(gpu, pid)
                )
            else:
                models = set(self._models.values())
                identity = Identity(number, None, models.pop() if len(models) == 1 else None, pid or None)
            identities[process, number] = identity
        return process, number

    def _string(self, key: Any) -> str:
        return self._database.string("StringIds", "value", key)


def _split_id(global_id: Any) -> tuple[int, int]:
    return divmod(as_int(global_id) or 0, _ID_RANGE)
