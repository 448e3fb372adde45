"""Jobs with several process groups: who waited for whom, and each group's figures."""

import random
import struct

import pytest

from tests.timeline.samples import NCCL, Job, chrome, database, device_of, figures, kernel, report_of
from tests.timeline.test_databases import NSYS


def two_by_two(work, *, layers=6, steps=3, **options):
    """Tensor parallel within (0, 1) and (2, 3), data parallel within (0, 2) and (1, 3)."""
    job = Job(4, **options)
    for _ in range(steps):
        for _ in range(layers):
            job.compute(work)
            job.collective((0, 1), 20)
            job.collective((2, 3), 20)
        job.collective((0, 2), 50)
        job.collective((1, 3), 50)
    return job


def blame(report):
    return tuple(report["slowest_rank"][key] for key in ("rank", "basis", "time_ns", "caused_ns"))


def evidence(device):
    return {row["evidence"] for row in device["exposed_stretches"] if row["cause"] == "slower_rank"}


@pytest.mark.parametrize("clocks", [(0, 0, 0, 0), (7_000_000, 0, 300, 9_000_000_000)])
def test_a_wait_caused_by_waiting_is_followed_to_its_origin(clocks):
    report = report_of(*two_by_two((100, 100, 100, 200)).traces(clocks), why=True, top=0)
    # In each step, rank 3 keeps 2 and 1 waiting for 600 us, and 0 as long by way of 2.
    assert blame(report) == (3, "kept_others_waiting", 3 * 1_200_000, 3 * 1_800_000)
    assert [evidence(device) for device in report["devices"]] == [
        {"it waited 600.000 us for a slower rank: rank 3, device 0, which had held up rank 2, device 0"},
        {"it waited 600.000 us for a slower rank: rank 3, device 0"},
        {"it waited 100.000 us for a slower rank: rank 3, device 0"},
        set(),
    ]
    assert report["warnings"] == []


def test_the_origin_outranks_a_rank_that_passes_its_delay_on_to_many():
    job = Job(6)
    for _ in range(3):
        job.compute((100, 100, 100, 100, 100, 400))
        for group in ((4, 5), (3, 4), (0, 1, 2, 3)):
            job.collective(group, 10)
    assert blame(report_of(*job.traces()))[0] == 5


def test_a_wait_that_compute_hides_delays_nobody():
    job = Job(3)
    job.compute((100, 100, 300))
    job.events[1].append(kernel("long gemm", 1100, 250))
    job.collective((1, 2), 10)
    job.collective((0, 1), 10)
    assert evidence(report_of(*job.traces(), why=True)["devices"][0]) == {
        "it waited 212.000 us for a slower rank: rank 1, device 0"
    }


def test_a_wait_beside_compute_still_delays_a_collective_that_outlasts_it():
    job = Job(3)
    job.compute((400, 100, 300))
    job.events[1].append(kernel("long gemm", 1100, 200))
    job.collective((1, 2), 300)
    job.collective((0, 1), 10)
    assert evidence(report_of(*job.traces(), why=True)["devices"][0]) == {
        "it waited 202.000 us for a slower rank: rank 2, device 0, which had held up rank 1, device 0"
    }


@pytest.mark.parametrize("seed", range(12))
def test_the_slow_rank_of_a_noisy_job_with_three_kinds_of_group_is_found(seed):
    rng = random.Random(seed)
    slow, job = rng.randrange(8), Job(8)
    for _ in range(12):
        for bit in (1, 1, 1, 2, 1, 1, 4):
            job.compute([rng.randrange(95, 105) + 40 * (rank == slow) for rank in range(8)])
            for rank in range(8):
                if not rank & bit:
                    job.collective((rank, rank | bit), rng.randrange(15, 25))
    for events in job.events:  # the profilers start and stop at different moments
        events[:] = events[rng.randrange(12) : len(events) - rng.randrange(12)]
    report = report_of(*job.traces([rng.randrange(10**7) for _ in range(8)]))
    assert blame(report)[:2] == (slow, "kept_others_waiting")


@pytest.mark.parametrize("numbered", [False, True])
def test_collectives_are_paired_though_one_profiler_started_later(numbered):
    rng, job = random.Random(0), Job(2, numbered=numbered)
    for _ in range(4 if numbered else 20):
        work = rng.randrange(100, 900)
        job.compute((work, work + 30))
        job.collective((0, 1), 20)
    del job.events[0][:4], job.events[1][-2:]
    assert blame(report_of(*job.traces()))[:3] == (1, "kept_others_waiting", (1 if numbered else 17) * 30_000)


def test_clocks_that_drift_apart():
    job = Job(2)
    for _ in range(40):
        job.compute((100_000, 100_030))
        job.collective((0, 1), 20)
    for event in job.events[0]:
        event["ts"] = round(event["ts"] * 1.00005, 3)  # 200 us by the end
    rank, _, time_ns, _ = blame(report_of(*job.traces()))
    assert (rank, time_ns) == (1, pytest.approx(40 * 30_000, rel=0.01))


def test_a_pipeline_is_followed_through_its_sends_and_receives():
    job = Job(3)
    job.compute((500, 100, 100))
    job.send(0, 1, 10)
    job.send(1, 2, 10)
    assert blame(report_of(*job.traces())) == (0, "kept_others_waiting", 400_000, 800_000)


@pytest.mark.parametrize("layers", [1, 6])
def test_groups_that_the_trace_does_not_state_blame_nobody(layers):
    report = report_of(*two_by_two((100, 100, 100, 200), layers=layers, stated=False).traces(), why=True)
    assert blame(report) == (None, "unknown", 0, 0)
    assert not any(map(evidence, report["devices"]))
    reason = "the collectives with no stated group do not line up across the ranks"
    assert report["warnings"] == [f"cannot tell who waited for whom: {reason}"]


def test_a_delay_that_may_have_begun_in_unmatched_collectives_blames_nobody():
    job = two_by_two((100, 100, 100, 200))
    for events in job.events:
        for event in events:
            if event["args"].get("Process Group Ranks") in ("[0, 1]", "[2, 3]"):
                event["args"] = {}
    assert blame(report_of(*job.traces()))[:2] == (None, "unknown")


@pytest.mark.parametrize(("stated", "needed"), [(True, "rank 2 too"), (False, "all 3 ranks, not 2")])
def test_a_missing_rank_may_be_the_slow_one(stated, needed):
    job = Job(3, stated=stated)
    job.compute((100, 110, 900))
    job.collective((0, 1, 2), 20)
    slowest = report_of(*job.traces()[:2])["slowest_rank"]
    assert slowest["rank"] is None
    assert slowest["reason"].endswith(f"need the traces of {needed}")


def test_the_files_of_one_group_are_enough_for_that_group():
    report = report_of(*two_by_two((100, 100, 100, 200)).traces()[::2])
    assert blame(report)[0] == 2
    assert report["warnings"][0].endswith("groups 0-1, 2-3 need the traces of ranks 1, 3 too")


def test_each_group_has_its_exposed_time_bytes_and_bus_bandwidth():
    device = report_of(*two_by_two((100, 100, 100, 200)).traces())["devices"][0]
    keys = ("group", "operation", "count", "exposed_ns", "wait_ns", "bytes", "bus_gbps")
    assert [tuple(row[key] for key in keys) for row in device["collectives"]] == [
        ("0-2", "all_reduce", 3, 1_950_000, 1_800_000, 3 * 2_000_000, 40),
        ("0-1", "all_reduce", 18, 360_000, 0, 18 * 2_000_000, 100),
    ]


@pytest.mark.parametrize(
    ("name", "elements", "expected"),
    [
        ("allreduce", (8000, 8000), {"operation": "all_reduce", "bus_gbps": 56}),
        ("_allgather_base", (1000, 8000), {"operation": "all_gather", "bus_gbps": 28}),
        ("_reduce_scatter_base", (8000, 1000), {"operation": "reduce_scatter", "bus_gbps": 28}),
        ("broadcast", (8000, 8000), {"operation": "broadcast", "bus_gbps": 32}),
    ],
)
def test_bus_bandwidth_is_that_of_nccl_tests(name, elements, expected):
    sizes = dict(zip(("In msg nelems", "Out msg nelems"), elements, strict=True))
    args = {"Collective name": name, "Process Group Name": "0", "Group size": 8, "dtype": "Float", **sizes}
    (row,) = device_of(chrome(kernel(NCCL, 1, 1, **args)))["collectives"]
    assert (figures(row, like=expected), row["bytes"], row["wait_ns"]) == (expected, 32_000, None)


def test_nccls_ranges_in_an_nsys_export_give_the_group_and_the_size():
    script = """
        INSERT INTO StringIds VALUES (3, 'cuLaunchKernelEx');
        ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD correlationId;
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, nameId, correlationId);
        CREATE TABLE NVTX_PAYLOAD_SCHEMA_ENTRIES (domainId, schemaId, name, offset);
        CREATE TABLE NVTX_EVENTS (start, end, globalTid, text, binaryData);
    """
    fields = [(7, "NCCL communicator ID", 0), (7, "No. of ranks", 8)]
    fields += [(8, "NCCL communicator ID", 0), (8, "Message size [bytes]", 8)]
    export = database(
        NSYS + script,
        NVTX_PAYLOAD_SCHEMA_ENTRIES=[(1, *field) for field in fields],
        NVTX_EVENTS=[
            (1, 2, 11 << 24, "ncclCommInitRank", struct.pack("<QQ16xQI", 1, 7, 0xABC, 4)),
            (5, 9, 11 << 24, "ncclAllGather", struct.pack("<QQ16xQQ", 1, 8, 0xABC, 1000)),
        ],
        CUPTI_ACTIVITY_KIND_RUNTIME=[(6, 7, 11 << 24, 3, 42)],
        CUPTI_ACTIVITY_KIND_KERNEL=[(10, 110, 0, 7, 11 << 24, 2, 42)],
    )
    expected = {"group": "0xabc", "group_size": 4, "operation": "all_gather", "bytes": 4000, "bus_gbps": 30}
    assert figures(device_of(export)["collectives"][0], like=expected) == expected
