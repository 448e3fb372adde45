"""Causes of exposed communication and idleness, and the slowest rank."""

import pytest

from tests.timeline.samples import NCCL, call, chrome, device_of, kernel, launch, report_of, span


def exposed_from_100_to_200(*events, comm_stream=8):
    gemms = kernel("gemm", 0, 100), kernel("gemm", 200, 100, correlation=1)
    return chrome(*gemms, kernel(NCCL, 100, 100, comm_stream), *events)


@pytest.mark.parametrize(
    ("trace", "cause", "evidence"),
    [
        (exposed_from_100_to_200(comm_stream=7), "shared_stream", "stream 7"),
        (
            exposed_from_100_to_200(call("cudaStreamSynchronize", 90, 100), launch(195, 1)),
            "host_sync",
            "cudaStream",
        ),
        (exposed_from_100_to_200(call("cudaMemcpyAsync", 90, 100), launch(195, 1)), "host_sync", "90.000 us"),
        (exposed_from_100_to_200(launch(180, 1)), "late_launch", "80.000 us"),
        (
            exposed_from_100_to_200(call("cudaStreamSynchronize", 90, 20), launch(180, 1)),
            "late_launch",
            "late",
        ),
        # The next kernel was queued before the host began to wait.
        (
            exposed_from_100_to_200(launch(50, 1), call("cudaDeviceSynchronize", 90, 300)),
            "unknown",
            "no evidence",
        ),
        (exposed_from_100_to_200(launch(110, 1)), "unknown", "no evidence"),
        (exposed_from_100_to_200(), "unknown", "no evidence"),
    ],
    ids=range(8),
)
def test_cause_of_exposed_communication(trace, cause, evidence):
    (stretch,) = device_of(trace, why=True)["exposed_stretches"]
    assert (stretch["start_ns"], stretch["length_ns"], stretch["kernel"]) == (100_000, 100_000, NCCL)
    assert stretch["cause"] == cause
    assert evidence in stretch["evidence"]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([kernel("Memcpy HtoD", 110, 80, cat="gpu_memcpy")], "copy"),
        ([call("hipDeviceSynchronize", 50, 140), launch(195, 1)], "host_sync"),
        ([launch(195, 1)], "late_launch"),
        ([launch(5, 1)], "unknown"),
    ],
)
def test_cause_of_idleness(events, cause):
    trace = chrome(kernel("a", 0, 100), kernel("b", 200, 100, correlation=1), *events)
    (stretch,) = device_of(trace, why=True)["idle_stretches"]
    assert (stretch["kernel"], stretch["cause"]) == ("b", cause)


def test_a_filter_hides_no_evidence():
    device = device_of(exposed_from_100_to_200(comm_stream=7), why=True, name="nccl")
    assert device["exposed_stretches"][0]["cause"] == "shared_stream"


def rank_trace(rank, arrival, *, clock=0, steps=3, compute=50):
    """Each step computes, then joins an all-reduce that ends at the same moment on all ranks."""
    events = []
    for began in range(clock + 1000, clock + 1000 * (steps + 1), 1000):
        events += [kernel("gemm", began, compute), kernel(NCCL, began + arrival, 900 - arrival, stream=8)]
    return chrome(*events, rank=rank)


@pytest.mark.parametrize("clock", [0, 5_000_000])
def test_waiting_for_a_slower_rank_whatever_its_clock(clock):
    report = report_of(
        rank_trace(0, 100, compute=90), rank_trace(1, 800, clock=clock), rank_trace(2, 700), why=True
    )
    early, late, _ = (device["exposed_stretches"][0] for device in report["devices"])
    assert (early["cause"], late["cause"]) == ("slower_rank", "unknown")
    assert early["evidence"] == "it waited 700.000 us for a slower rank: rank 1, device 0"
    slowest = report["slowest_rank"]
    assert (slowest["rank"], slowest["basis"], slowest["time_ns"]) == (1, "kept_others_waiting", 3 * 800_000)


@pytest.mark.parametrize(
    "other", [rank_trace(1, 800, steps=2), rank_trace(0, 800)], ids=["counts", "same rank"]
)
def test_collectives_that_cannot_be_matched_blame_nobody(other):
    report = report_of(rank_trace(0, 100, compute=90), other, why=True)
    assert report["devices"][0]["exposed_stretches"][0]["cause"] == "unknown"
    assert (report["slowest_rank"]["basis"], report["slowest_rank"]["rank"]) == ("unknown", None)
    assert report["warnings"][0].startswith("cannot tell who waited for whom")


def test_where_no_rank_waits_the_slowest_is_the_one_that_computes_longest():
    slowest = report_of(rank_trace(0, 100), rank_trace(1, 100, compute=90))["slowest_rank"]
    assert (slowest["rank"], slowest["basis"], slowest["time_ns"]) == (1, "most_compute", 270_000)


def test_where_no_rank_waits_or_computes_none_is_the_slowest():
    puts = [span("put", 0, 100, "comm") | {"pid": rank} for rank in range(2)]
    slowest = report_of(chrome(*puts, tilewire={"format": "tile-trace", "version": 1}))["slowest_rank"]
    assert (slowest["rank"], slowest["basis"]) == (None, "unknown")


def test_one_programs_wait_does_not_explain_anothers_transfer():
    spans = span("send", 0, 100, "comm", tid=1), span("wait", 0, 100, "wait", tid=2)
    device = device_of(chrome(*spans, tilewire={"format": "tile-trace", "version": 1}), why=True)
    assert device["exposed_stretches"][0]["cause"] == "unknown"


def test_one_device_has_no_slowest_rank():
    assert report_of(rank_trace(0, 100))["slowest_rank"] is None
