"""The database that rocprofv3 writes by default. Its views, unlike its tables, keep their shape."""

import re
from collections.abc import Hashable
from typing import Any

from tilewire.timeline.model import Interner, Kind, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity
from tilewire.timeline.readers.database import Database
from tilewire.timeline.readers.host import STEP_PREFIX, TELLING_CALL

_STEP = re.compile(rf"{STEP_PREFIX}\d+")


def is_rocpd(database: Database) -> bool:
    return "kernels" in database.tables and any(table.startswith("rocpd_") for table in database.tables)


def read_rocpd(database: Database, builder: Builder) -> None:
    builder.format = "rocpd"
    processes = Interner[Hashable]()
    agents = database.select("rocpd_info_agent", "nid", "logical_index", "product_name")
    models = {(node, agent): str(name or "") or None for node, agent, name in agents}

    def device(node: Any, agent: Any) -> Hashable:
        """Agents are numbered as in rocprofv3's CSV. All processes on a node agree on the numbers."""
        if (node, agent) not in builder.identities:
            model = models.get((node, agent))
            builder.identities[node, agent] = Identity(as_label(agent) or 0, None, model, as_label(node))
        return node, agent

    shared = ("nid", "pid", "tid", "start", "end", "stack_id")
    kernels = database.select("kernels", *shared, "name", _agent_column("agent"), "queue_id")
    for node, pid, tid, start, end, correlation, name, agent, queue in kernels:
        builder.add(
            device(node, agent),
            str(name or ""),
            as_int(start),
            as_int(end),
            stream=as_label(queue),
            thread=as_label(tid),
            process=processes[node, pid],
            correlation=as_int(correlation),
        )
    ends = ("src_agent_type", _agent_column("src_agent"), _agent_column("dst_agent"))
    for node, pid, _, start, end, _, source_type, source, target in database.select(
        "memory_copies", *shared, *ends
    ):
        gpu = device(node, source if source_type == "GPU" else target)
        builder.add(
            gpu, "memory copy", as_int(start), as_int(end), kind=Kind.COPY, process=processes[node, pid]
        )
    regions = database.select("regions", *shared, "name", "extdata")
    for node, pid, tid, start, end, correlation, name, details in regions:
        host, name = builder.hosts[processes[node, pid]], str(name)
        if name.startswith("hip") and TELLING_CALL.search(name):
            host.call(name, as_int(start), as_int(end), as_int(tid), as_int(correlation))
        elif step := _STEP.search(f"{name} {details}"):  # a marker's text is in its details
            host.step(step[0], as_int(start), as_int(end))
    builder.shares_clock = len({who.process for who in builder.identities.values()}) == 1


def _agent_column(prefix: str) -> str:
    return f"{prefix}_log_index|{prefix}_logical_index"  # by the schema's version
