"""Profilers' SQLite files: Nsight Systems, rocprofv3 and rocmProfileData."""

import sys

import pytest

from tests.timeline.samples import SCENE_NS, assert_scene, database, device_of, figures, report_of, write_nsys
from tilewire.timeline import TraceError, analyze

NSYS = """
    CREATE TABLE StringIds (id, value);
    INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'ncclDevKernel_AllReduce');
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, globalPid, demangledName);
    CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, deviceId, streamId, globalPid, graphId);
    CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
    CREATE TABLE TARGET_INFO_GPU (id, name);
    INSERT INTO TARGET_INFO_GPU VALUES (2, 'H100'), (5, 'A100');
"""
# One process computes while the other communicates, and each calls its GPU device 0.
TWO_PROCESSES = [(10, 90, 0, 7, 11 << 24, 1), (10, 90, 0, 7, 12 << 24, 2)]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([(2, 0, 11), (5, 0, 12)], [(2, None, "H100", 0), (5, None, "A100", 0)]),
        ([(2, 0, 11), (2, 0, 12)], [(2, None, "H100", 80)]),
        ([(2, 0, 99)], [(0, 11, None, 0), (0, 12, None, 0)]),
    ],
    ids=["a GPU each", "one GPU shared", "not stated"],
)
def test_nsys_tells_gpus_apart_when_each_process_calls_its_own_device_0(gpus, expected):
    export = database(NSYS, CUPTI_ACTIVITY_KIND_KERNEL=TWO_PROCESSES, TARGET_INFO_CUDA_DEVICE=gpus)
    keys = ("device", "process", "device_name", "overlap_ns")
    assert [tuple(device[key] for key in keys) for device in report_of(export)["devices"]] == expected


def test_nsys_graph_replays_are_busy_time():
    replays = [(start, start + 95, 0, 7, 11 << 24, 3) for start in (100, 200)]
    report = report_of(database(NSYS, CUPTI_ACTIVITY_KIND_GRAPH_TRACE=replays))
    expected = {"busy_ns": 190, "idle_ns": 5, "graph_ns": 190}
    assert figures(report["devices"][0], like=expected) == expected
    (warning,) = report["warnings"]
    assert "overlap inside them is unknown" in warning
    assert "--cuda-graph-trace=node" in warning


@pytest.fixture
def nsys_report(tmp_path, monkeypatch):
    """A report, and a PATH on which there is nothing yet."""
    for folder in ("bin", "run"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    path = tmp_path / "run" / "my run.nsys-rep"
    path.write_bytes(b"NVIDIA Tegra Profiler Report 2025\0")
    return path


def install_nsys(tmp_path, body):
    program = tmp_path / "bin" / "nsys"
    program.write_text(
        f"#!{sys.executable} -S\nimport shutil, sys\nif '--help' not in sys.argv:\n    {body}\n"
    )
    program.chmod(0o755)


def test_an_nsys_report_is_exported_away_from_the_users_folder(nsys_report, tmp_path):
    export = write_nsys(tmp_path / "export")
    install_nsys(tmp_path, f"shutil.copy({str(export)!r}, sys.argv[sys.argv.index('--output') + 1])")
    assert_scene(analyze(nsys_report))
    assert_scene(report_of(nsys_report.read_bytes()))
    assert list(nsys_report.parent.iterdir()) == [nsys_report]


def test_an_nsys_report_that_cannot_be_exported(nsys_report, tmp_path):
    with pytest.raises(TraceError, match=r"`nsys export --type sqlite '.*my run.nsys-rep'"):
        analyze(nsys_report)
    install_nsys(tmp_path, "sys.exit('made by a newer version')")
    with pytest.raises(TraceError, match="`nsys export` failed: made by a newer version"):
        analyze(nsys_report)


ROCPD = database(
    """
    CREATE TABLE rocpd_info_agent (nid, logical_index, product_name);
    CREATE TABLE rocpd_kernel_dispatch (name, start, end, queue_id);
    CREATE VIEW kernels AS SELECT *, 1 AS nid, 40 AS pid, 41 AS tid, 2 AS agent_log_index, rowid AS stack_id
        FROM rocpd_kernel_dispatch;
    CREATE TABLE memory_copies
        (nid, pid, start, end, src_agent_type, src_agent_log_index, dst_agent_log_index);
    CREATE TABLE regions (nid, pid, tid, start, end, stack_id, name, extdata);
    """,
    rocpd_info_agent=[(1, 0, "EPYC"), (1, 2, "MI300X")],
    rocpd_kernel_dispatch=SCENE_NS,
    memory_copies=[(1, 40, 10, 30, "CPU", 0, 2)],
    regions=[
        (1, 40, 41, 295_000, 296_000, 3, "hipLaunchKernel", "{}"),
        (1, 40, 41, 290_000, 299_000, 9, "roctxThreadRangeA", '{"message": "ProfilerStep#4"}'),
    ],
)
RPD = database(
    """
    CREATE TABLE rocpd_string (id, string);
    CREATE TABLE rocpd_op (id, gpuId, queueId, start, end, description_id, opType_id);
    CREATE TABLE rocpd_api (id, pid, tid, start, end, apiName_id, args_id);
    CREATE TABLE rocpd_api_ops (api_id, op_id);
    """,
    rocpd_string=[
        *enumerate(row[0] for row in SCENE_NS),
        *enumerate(["KernelExecution", "CopyHostToDevice", "FillBuffer", ""], start=10),
        *enumerate(["hipLaunchKernel", "UserMarker", "ProfilerStep#4"], start=20),
    ],
    rocpd_op=[
        *((n, 2, queue, start, end, n, 10) for n, (_, start, end, queue) in enumerate(SCENE_NS)),
        (3, 2, 7, 10, 30, 13, 11),
        (4, 2, 7, 40, 50, 13, 12),
    ],
    rocpd_api=[(1, 40, 41, 295_000, 296_000, 20, 13), (2, 40, 41, 290_000, 299_000, 21, 22)],
    rocpd_api_ops=[(1, 2)],
)


@pytest.mark.parametrize(("form", "content"), [("rocpd", ROCPD), ("rpd", RPD)], ids=["rocpd", "rpd"])
def test_rocm_databases(form, content):
    report = report_of(content, why=True)
    assert_scene(report)
    (device,) = report["devices"]
    assert (device["format"], device["device"], device["copy_ns"]) == (form, 2, 20)
    assert device["idle_stretches"][0]["cause"] == "late_launch"
    assert [row["name"] for row in device_of(content, step=4)["by_kernel"]] == ["relu"]
