"""Each profiler's format, as it is written when nothing goes wrong."""

import gzip
import json

import pytest

from tests.timeline.samples import (
    CSV,
    EVENTS,
    KINETO,
    LOG,
    ROCPROF_JSON,
    SCENE,
    SCENE_NS,
    TILE_TRACE_V1,
    assert_scene,
    call,
    chrome,
    device_of,
    figures,
    kernel,
    named,
    names,
    report_of,
    rocprof_process,
    span,
    write_nsys,
)
from tilewire.timeline import TraceError, analyze

XLA = [
    named(1, "/device:GPU:3"),
    named(1, "Stream #7(Compute)", tid=7),
    named(1, "Stream #8(Kernel,MemcpyH2D)", tid=8),
    named(1, "XLA Ops", tid=9),
    named(701, "/host:CPU"),
    *(span(name, ts, dur, pid=1, tid=s, correlation_id=str(i)) for i, (name, ts, dur, s) in enumerate(SCENE)),
    span("MemcpyH2D", 0, 50, pid=1, tid=8),
    span("fusion.1", 100, 100, pid=1, tid=9),
    span("train", 0, 295, pid=701, step_num="12"),
    span("relu", 290, 4, pid=701, correlation_id="2"),
    {},
]
UNITRACE = [
    named(4294967295, "RANK 2 DEVICE<node>[Intel(R) Data Center GPU Max 1550] 0:3a:0:0 #1.0"),
    named(4294967295, "Thread 55 L0 Compute Engine<0,0>", tid=7),
    *(span(name, ts, dur, "gpu_op", 4294967295, s, id="1") for name, ts, dur, s in SCENE),
    span("zeCommandListAppendMemoryCopy(M2D)[4096]", 0, 50, "gpu_op", 4294967295, 8),
    span("zeCommandListAppendBarrier", 50, 1, "gpu_op", 4294967295, 8),
    span("zeEventHostSynchronize", 0, 900, "cpu_op", 55),
]
BEGIN_END = [
    event
    for name, ts, dur, s in SCENE
    for event in (
        {"ph": "B", "name": name, "cat": "gpu", "tid": s, "ts": ts},
        {"ph": "E", "tid": s, "ts": ts + dur},
    )
]


def table(header, row):
    return header + "\n" + "".join(row.format(name, a, b, s, b - a) + "\n" for name, a, b, s in SCENE_NS)


FORMATS = {
    "kineto": chrome(
        *EVENTS,
        span("aten::mm", 0, 900, "cpu_op", 900),
        kernel("Memset (Device)", 0, 5, cat="gpu_memset"),
        kernel("nccl:all_reduce", 0, 900, cat="gpu_user_annotation"),
        kernel("Stream Sync", 0, 900, cat="cuda_sync"),
        call("cudaMalloc", 0, 900),
    ),
    "kineto 2021": chrome(*(span(name, ts, dur, "Kernel", 0, f"stream {s}") for name, ts, dur, s in SCENE)),
    "bare array": json.dumps(EVENTS),
    "begin and end": json.dumps(BEGIN_END),
    "processes named for the GPU": chrome(
        named(0, "CPU HIP API"),
        named(6, "GPU0"),
        span("hipLaunchKernel", 0, 900),
        *(span(name, ts, dur, pid=6, tid=s) for name, ts, dur, s in SCENE),
    ),
    "xla": chrome(*XLA),
    "xla, names last": chrome(*reversed(XLA)),
    "unitrace": chrome(*UNITRACE),
    "rocprofv3 json": ROCPROF_JSON,
    "rocprofv3 json, tables last": json.dumps(
        {"rocprofiler-sdk-tool": [dict(reversed(rocprof_process().items()))]}
    ),
    "rocprofv3 csv": table(
        "Kind,Agent_Id,Queue_Id,Kernel_Name,Start_Timestamp,End_Timestamp",
        'KERNEL_DISPATCH,"Agent 2",{3},"{0}",{1},{2}',
    ),
    "rocprof v1": table(
        "KernelName,gpu-id,queue-id,DispatchNs,BeginNs,EndNs,DurationNs", "{0},2,{3},1,{1},{2},{4}"
    ),
    "nsys csv": table("Start (ns),Duration (ns),Device,Strm,Name", "{1},{4},NVIDIA H100 (1),{3},{0}")
    + "5,5,NVIDIA H100 (1),7,[CUDA memcpy Host-to-Device]\n9,5,NVIDIA H100 (1),7,[CUDA memset]\n",
    "csv": CSV,
    "log": LOG,
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_shows_the_same_scene(form, pack):
    assert_scene(report_of(pack(FORMATS[form].encode())))


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("kineto", {"format": "kineto", "rank": None, "device": 0, "copy_ns": 0}),
        ("xla", {"format": "xla", "device": 3, "copy_ns": 50_000}),
        ("unitrace", {"rank": 2, "device": "1.0", "device_name": "Intel(R) Data Center GPU Max 1550"}),
        ("rocprofv3 json", {"device": 2, "device_name": "MI300X"}),
        ("rocprofv3 csv", {"device": 2}),
        ("nsys csv", {"device": 1, "device_name": "NVIDIA H100", "copy_ns": 5}),
    ],
)
def test_who_ran_it(form, expected):
    assert figures(device_of(FORMATS[form]), like=expected) == expected


def test_kineto_header_after_the_events():
    header = {"distributedInfo": {"rank": 3}, "deviceProperties": [{"id": 0, "name": "A100"}]}
    device = device_of(json.dumps({"traceEvents": EVENTS, **header}))
    assert (device["rank"], device["device_name"]) == (3, "A100")


def test_unix_timestamps_keep_their_nanoseconds():
    trace = chrome(kernel("a", "A", 0.002), kernel("b", "B", 0.002))
    trace = trace.replace('"A"', "1712195495505583.001").replace('"B"', "1.712195495505583002e15")
    (pair,) = device_of(trace, pairs=True)["pairs"]
    assert (pair["a"]["start_ns"], pair["overlap_ns"]) == (1712195495505583001, 1)


def test_a_trace_that_marks_no_gpu_says_what_was_assumed():
    assert_scene(report_of(chrome(*(span(n, ts, dur, tid=s) for n, ts, dur, s in SCENE))), "count as kernels")


def test_a_thread_named_otherwise_than_the_streams_beside_it_is_left_out():
    threads = named(0, "stream 7", tid=7), named(0, "main", tid=1)
    spans = (span(name, ts, dur, tid=s) for name, ts, dur, s in SCENE)
    assert_scene(report_of(chrome(*threads, *spans, span("loop", 0, 900, tid=1))), "thread 'main'")


def test_spans_of_an_unknown_category_beside_kernels_are_reported():
    assert_scene(report_of(chrome(*EVENTS, kernel("x", 0, 900, cat="dma"))), "category 'dma', left out: 1")


def test_begin_and_end_events_that_cross_are_matched_by_name():
    marks = [("B", "a", 0), ("B", "b", 10), ("E", "a", 20), ("E", "b", 50), ("E", "c", 60), ("B", "d", 70)]
    report = report_of(
        json.dumps([{"ph": ph, "name": name, "ts": ts, "cat": "gpu"} for ph, name, ts in marks])
    )
    assert {row["name"]: row["total_ns"] for row in report["devices"][0]["by_kernel"]} == {
        "a": 20_000,
        "b": 40_000,
    }
    assert [warning.split(": ")[1] for warning in report["warnings"]] == [
        "end events with no beginning, left out",
        "begin events with no end, left out",
    ]


def test_xla_host_events_give_steps_and_launches():
    assert device_of(FORMATS["xla"], step=12, why=True)["idle_stretches"][0]["cause"] == "late_launch"


def test_rocprofv3_copies_and_launches():
    copy = {
        "start_timestamp": 0,
        "end_timestamp": 9,
        "src_agent_id": {"handle": 76},
        "dst_agent_id": {"handle": 77},
    }
    late = {
        "start_timestamp": 295_000,
        "end_timestamp": 296_000,
        "operation": 1,
        "correlation_id": {"internal": 2},
    }
    device = device_of(
        json.dumps({"rocprofiler-sdk-tool": [rocprof_process(memory_copy=[copy], hip_api=[late])]}), why=True
    )
    assert (device["copy_ns"], device["idle_stretches"][0]["cause"]) == (9, "late_launch")


def test_nsys_export_is_only_read(tmp_path):
    path = write_nsys(tmp_path / "what?#%41.sqlite", script="PRAGMA journal_mode = WAL")
    before = path.read_bytes()
    assert_scene(analyze(path))
    assert_scene(report_of(gzip.compress(before)))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_nsys_host_calls_stay_with_their_process(tmp_path):
    script = """
        INSERT INTO StringIds VALUES (50, 'cudaLaunchKernel_v7000');
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, nameId, correlationId);
        INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES
            (295000, 296000, (5 << 24) + 9, 50, 2), (1, 2, 6 << 24, 50, 2);
        CREATE TABLE NVTX_EVENTS (start, end, globalTid, text);
        INSERT INTO NVTX_EVENTS VALUES (290000, 299000, 5 << 24, 'ProfilerStep#4, op_id = 7');
        CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY (start, end, deviceId);
        INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES (10, 30, 0);
    """
    path = write_nsys(tmp_path / "report.sqlite", script=script)
    (device,) = analyze(path, why=True)["devices"]
    assert (device["copy_ns"], device["idle_stretches"][0]["cause"]) == (20, "late_launch")
    assert names(analyze(path, step=4)["devices"][0]) == {"relu"}


def test_version_1_tile_traces_still_open():
    """Users keep these files. The fixture must never change."""
    report = analyze(TILE_TRACE_V1, why=True)
    keys = ("rank", "kernels", "compute_ns", "comm_ns", "overlap_ns", "wait_ns", "device_name")
    assert [tuple(device[key] for key in keys) for device in report["devices"]] == [
        (0, 3, 20_001, 11_000, 8_001, 12_000, "NVIDIA H100"),
        (1, 2, 4_000, 2_000, 0, 18_000, "NVIDIA H100"),
        (2, 0, 0, 0, 0, 30_000, "NVIDIA H100"),
    ]
    assert report["devices"][1]["idle_stretches"][0]["cause"] == "slower_rank"
    assert report["warnings"] == []


def test_tile_traces_that_dropped_spans_or_are_too_new():
    trace = json.loads(TILE_TRACE_V1.read_text())
    trace["tilewire"]["dropped_spans"] = 12
    assert "12 spans were dropped" in report_of(json.dumps(dict(reversed(trace.items()))))["warnings"][0]
    trace["tilewire"]["version"] = 2
    with pytest.raises(TraceError, match=r"version 2 tile trace.*upgrade tilewire"):
        report_of(json.dumps(trace))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", [KINETO, CSV, LOG], ids=["json", "csv", "log"])
def test_encodings_line_ends_and_chatter(text, encoding):
    chatter = '[W1225 kineto.cpp:7] warming up\n{"steps": 3}\n\x1b[32mProcessing [a.sqlite]\x1b[0m\n\n'
    for line_end in ("\n", "\r\n", "\r"):
        assert_scene(report_of((chatter + text).replace("\n", line_end).encode(encoding)))


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_character_that_straddles_the_sampled_bytes_does_not_change_the_encoding(encoding, shift):
    log = " " * shift + LOG.replace(" us", " µs") + ("行列" * 20 + "\n") * 4000
    assert_scene(report_of(log.encode(encoding)))
