"""One file with several processes, each of which calls its GPU device 0."""

from itertools import chain

import pytest

from tests.timeline.samples import NCCL, chrome, kernel, named, report_of, span


def work(**place):
    """Two ranks that overlap nothing, though the first communicates while the second computes."""
    return [
        [event | {key: values[rank] for key, values in place.items()} for event in events]
        for rank, events in enumerate(
            [kernel("gemm", 10, length, correlation=1), kernel(NCCL, 10 + length, 310 - length)]
            for length in (100, 300)
        )
    ]


def launch(pid):
    return span("cudaLaunchKernel", 5, 1, "cuda_runtime", pid, pid, correlation=1)


FIRST, SECOND = work()
MERGED = {
    "by pid": (chrome(*chain(*work(pid=(100, 200)))), [(None, 100), (None, 200)]),
    "named for ranks": (
        chrome(named(100, "rank 4"), named(200, "rank 5"), *chain(*work(pid=(100, 200))), rank=4),
        [(4, None), (5, None)],
    ),
    "ranks as pids": (chrome(*chain(*work(pid=("[TP00] 0", "[TP01] 0")))), [(0, None), (1, None)]),
    "ranks as arguments": (
        chrome(*chain(*work(args=({"device": 0, "rank": 0}, {"device": 0, "rank": 1})))),
        [(0, None), (1, None)],
    ),
    "joined end to end": (chrome(launch(900), *FIRST, launch(901), *SECOND), [(None, 900), (None, 901)]),
    "a table with pids": (
        f"name,start_us,end_us,gpu,pid\ngemm,0,100,0,8\n{NCCL},100,310,0,8\ngemm,0,300,0,9\n{NCCL},300,310,0,9\n",
        [(None, 8), (None, 9)],
    ),
}


@pytest.mark.parametrize("case", MERGED)
def test_each_process_keeps_its_own_gpu(case):
    content, places = MERGED[case]
    devices = report_of(content)["devices"]
    assert [(device["rank"], device["process"]) for device in devices] == places
    assert [(device["overlap_ns"], device["exposed_comm_ns"]) for device in devices] == [
        (0, 210_000),
        (0, 10_000),
    ]


def test_one_process_with_two_gpus_keeps_its_rank():
    devices = report_of(chrome(launch(900), kernel("a", 1, 1), kernel("b", 1, 1, device=1), rank=3))[
        "devices"
    ]
    assert [(d["rank"], d["device"], d["process"]) for d in devices] == [(3, 0, None), (3, 1, None)]
