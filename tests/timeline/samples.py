"""Small traces of our own, and ways to analyse them. Times given here are microseconds."""

import io
import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

from tilewire.timeline import analyze

NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
TILE_TRACE_V1 = Path(__file__).with_name("data") / "tile_trace_v1.json"


def span(name, ts, dur, cat=None, pid=0, tid=0, **args):
    event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}
    return {key: value for key, value in event.items() if value is not None}


def kernel(name, ts, dur, stream=7, device=0, cat="kernel", **args):
    return span(name, ts, dur, cat, device, stream, device=device, stream=stream, **args)


def call(name, ts, dur, **args):
    return span(name, ts, dur, "cuda_runtime", 900, 901, **args)


def launch(ts, correlation):
    return call("cudaLaunchKernel", ts, 1, correlation=correlation)


def named(pid, name, tid=None):
    what = "process_name" if tid is None else "thread_name"
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}


def chrome(*events, rank=None, **header):
    if rank is not None:
        header["distributedInfo"] = {"rank": rank}
    return json.dumps({**header, "traceEvents": events})


# One scene in every format: a GEMM, an all-reduce that it partly hides, a gap, and a ReLU.
SCENE = [("gemm", 100, 100, 7), (NCCL, 150, 110, 8), ("relu", 300, 10.5, 7)]
SCENE_FIGURES = {
    "kernels": 3,
    "comm_kernels": 1,
    "span_ns": 210_500,
    "busy_ns": 170_500,
    "idle_ns": 40_000,
    "compute_ns": 110_500,
    "comm_ns": 110_000,
    "overlap_ns": 50_000,
    "exposed_comm_ns": 60_000,
    "overlap_pct": 45.4545,
    "overlapping_pairs": 1,
    "max_concurrency": 2,
}
SCENE_NS = [(name, int(ts * 1000), int((ts + dur) * 1000), stream) for name, ts, dur, stream in SCENE]
EVENTS = [kernel(*row) for row in SCENE]
KINETO = chrome(*EVENTS)
CSV = "name,start (us),duration (us),stream\n" + "".join(f"{n},{ts},{dur},{s}\n" for n, ts, dur, s in SCENE)
LOG = "".join(
    f"Thread {s}, iteration 0, {name} executed in {dur} us. Kernel start: {ts} us, end: {ts + dur}\n"
    for name, ts, dur, s in SCENE
)


class Job:
    """Simulates ranks that compute and meet in collectives, and writes what Kineto would record."""

    def __init__(self, size, *, stated=True, numbered=False):
        self.events, self._now = [[] for _ in range(size)], [1000] * size
        self._stated, self._numbered, self._counts = stated, numbered, Counter()

    def compute(self, lengths):
        for rank, length in enumerate(lengths):
            self._run(rank, "gemm", self._now[rank] + length, 7, {})

    def collective(self, ranks, length):
        end = max(self._now[rank] for rank in ranks) + length
        self._counts[ranks] += 1
        number = {"Seq": self._counts[ranks]} if self._numbered else {}
        for rank in ranks:
            self._run(rank, NCCL, end, 20, self._arguments("allreduce", ranks) | number)

    def send(self, source, target, length):
        end, everyone = max(self._now[source], self._now[target]) + length, range(len(self.events))
        self._run(source, NCCL, end, 20, self._arguments("send", everyone) | {"Dst Rank": target})
        self._run(target, NCCL, end, 20, self._arguments("recv", everyone) | {"Src Rank": source})

    def traces(self, clocks=None):
        size = len(self.events)
        return [
            chrome(
                *(event | {"ts": event["ts"] + clock} for event in events),
                distributedInfo={"rank": rank, "world_size": size},
            )
            for rank, (events, clock) in enumerate(zip(self.events, clocks or [0] * size, strict=True))
        ]

    def _arguments(self, name, ranks):
        group = {"Process Group Name": f"{ranks[0]}-{ranks[-1]}", "Process Group Ranks": str(list(ranks))}
        size = {"In msg nelems": 1_000_000, "dtype": "BFloat16"}
        return {"Collective name": name, **group, **size} if self._stated else {}

    def _run(self, rank, name, end, stream, arguments):
        self.events[rank].append(kernel(name, self._now[rank], end - self._now[rank], stream, **arguments))
        self._now[rank] = end + 2


def rocprof_process(**records):
    dispatches = [
        {
            "thread_id": 901,
            "correlation_id": {"internal": index},
            "start_timestamp": start,
            "end_timestamp": end,
            "dispatch_info": {"agent_id": {"handle": 77}, "queue_id": {"handle": queue}, "kernel_id": index},
        }
        for index, (_, start, end, queue) in enumerate(SCENE_NS)
    ]
    return {
        "agents": [
            {"id": {"handle": 76}, "type": 1, "logical_node_id": 0, "caches": [{"level": 1}, {"level": 2}]},
            {"id": {"handle": 77}, "type": 2, "logical_node_id": 2, "product_name": "MI300X"},
        ],
        "strings": {"buffer_records": [{"operations": ["hipMalloc", "hipLaunchKernel"]}], "marker_api": []},
        "kernel_symbols": [{"kernel_id": i, "formatted_kernel_name": row[0]} for i, row in enumerate(SCENE)],
        "buffer_records": {"kernel_dispatch": dispatches, "hsa_api": [], **records},
    }


ROCPROF_JSON = json.dumps({"rocprofiler-sdk-tool": [rocprof_process()]})


def write_nsys(path, rows=SCENE_NS, script=""):
    """An export whose kernels all belong to process 5, each with its index as name id and correlation id."""
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
                (start, end, deviceId, streamId, globalPid, correlationId, demangledName);
        """)
        database.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(row[0] for row in rows))
        database.executemany(
            "INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, 0, ?, 5 << 24, ?, ?)",
            [(*row[1:], index, index) for index, row in enumerate(rows)],
        )
        database.executescript(script)
    return path


def database(script, **rows):
    """The bytes of an SQLite file that has these rows in the tables that the script makes."""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(script)
        for table, values in rows.items():
            connection.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(values[0]))})", values)
        connection.commit()
        return connection.serialize()


def report_of(*contents, **options):
    return analyze([io.BytesIO(c.encode() if isinstance(c, str) else c) for c in contents], **options)


def device_of(content, **options):
    (device,) = report_of(content, **options)["devices"]
    return device


def figures(device, like=SCENE_FIGURES):
    return {key: device[key] for key in like}


def names(device):
    return {row["name"] for row in device["by_kernel"]}


def assert_scene(report, warning=None):
    """The report shows the scene, with no warning or with this one among them."""
    (device,) = report["devices"]
    assert figures(device) == SCENE_FIGURES
    if warning is None:
        assert report["warnings"] == []
    else:
        assert any(warning in each for each in report["warnings"]), report["warnings"]
