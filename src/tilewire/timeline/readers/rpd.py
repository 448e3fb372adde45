"""The `.rpd` database of ROCm's rocmProfileData."""

from typing import Any

from tilewire.timeline.kernel_names import kind_of
from tilewire.timeline.model import Interner, Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.database import Database
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL

_KERNEL_TYPES = ("KernelExecution", "Task", "NativeKernel")  # a graph's kernels are tasks


def is_rpd(database: Database) -> bool:
    return database.tables >= {"rocpd_op", "rocpd_string"}


def read_rpd(database: Database, builder: Builder) -> None:
    builder.format, builder.shares_clock = "rpd", True
    processes = Interner[Label]()

    def string(key: Any) -> str:
        return database.string("rocpd_string", "string", key)

    callers = {}
    calls = database.select("rocpd_api", "id", "pid", "tid", "start", "end", "apiName_id", "args_id")
    for call, pid, tid, start, end, name_id, text_id in calls:
        name, host = string(name_id), builder.hosts[processes[as_label(pid)]]
        if TELLING_CALL.search(name):
            callers[call] = as_label(pid)
            host.call(name, as_int(start), as_int(end), as_int(tid), as_int(call))
        elif name == "UserMarker":
            # Later schemas keep a call's text in a table of its own.
            texts = "rocpd_ustring" if "rocpd_ustring" in database.tables else "rocpd_string"
            if (text := database.string(texts, "string", text_id)).startswith(STEP_PREFIX):
                host.step(text, as_int(start), as_int(end))

    launches = dict(database.select("rocpd_api_ops", "op_id", "api_id"))
    # Each process writes its operations together, so one with no known caller is its neighbour's.
    owner = next(iter(callers.values()), None)
    columns = ("id", "gpuId", "queueId", "start", "end", "description_id", "opType_id")
    for operation, gpu, queue, start, end, name_id, type_id in database.select("rocpd_op", *columns):
        owner = callers.get(call := launches.get(operation), owner)
        if (owner, gpu) not in builder.identities:
            builder.identities[owner, gpu] = Identity(as_label(gpu) or 0, process=owner)
        name, kind = string(name_id) or string(type_id), None
        if string(type_id) not in _KERNEL_TYPES:
            kind = Kind.COPY if kind_of(string(type_id)) == Kind.COPY else Kind.OTHER
        builder.add(
            (owner, gpu),
            name,
            as_int(start),
            as_int(end),
            kind=kind,
            stream=as_label(queue),
            process=processes[owner],
            correlation=as_int(call),
        )
