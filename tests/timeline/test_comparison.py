"""A run beside its baseline, and the most that overlap could save."""

import io

import pytest

from tests.timeline.samples import NCCL, chrome, device_of, kernel, report_of, span
from tilewire.timeline import TraceError


def run(steps, *, gemm=100, comm_at=100, rank=0):
    """Each step has a GEMM, an all-reduce of 50 us, and a ReLU 10 us after both."""
    events = []
    for index, step in enumerate(steps, start=1):
        began = 1000 * index
        events += [span(f"ProfilerStep#{step}", began, 1000, "user_annotation", 900)]
        events += [kernel("gemm", began, gemm), kernel(NCCL, began + comm_at, 50, stream=8)]
        events += [kernel("relu", began + max(gemm, comm_at + 50) + 10, 5)]
    return chrome(*events, rank=rank)


def compared(before, after, **options):
    return report_of(*after, baseline=[io.BytesIO(trace.encode()) for trace in before], **options)[
        "comparison"
    ]


def times(pair):
    keys = ("span_ns", "exposed_comm_ns", "idle_ns")
    return [pair[side] and [pair[side][key] / 1000 for key in keys] for side in ("before", "after")]


def test_runs_of_different_lengths_are_compared_step_by_step():
    comparison = compared([run([3, 4, 5])], [run([4, 5], gemm=110, comm_at=70)])
    step = [[165, 50, 10], [135, 10, 10]]
    assert [times(pair) for pair in comparison["steps"]] == [[step[0], None], step, step]
    assert times(comparison["mean_step"]) == step
    assert times(comparison) == [[2165, 150, 1700], [1135, 20, 885]]
    assert comparison["kernels"] == [
        {
            "name": "gemm",
            "before": {"count": 1, "total_ns": 100_000},
            "after": {"count": 1, "total_ns": 110_000},
            "change_ns": 10_000,
        }
    ]


def test_steps_with_no_number_in_common_are_paired_in_order():
    steps = compared([run([1, 2])], [run([7, 8])])["steps"]
    assert [(pair["before"]["step"], pair["after"]["step"]) for pair in steps] == [(1, 7), (2, 8)]


def test_jobs_are_compared_by_their_mean_and_rank_by_rank():
    comparison = compared(
        [run([1], rank=r) for r in range(3)], [run([1], gemm=200, rank=1), run([1], rank=0)]
    )
    assert times(comparison) == [[165, 50, 10], [190, 25, 10]]
    assert [(pair["rank"], times(pair)[1]) for pair in comparison["devices"]] == [
        (1, [215, 0, 10]),
        (0, [165, 50, 10]),
    ]
    assert comparison["kernels"][0]["change_ns"] == 50_000


def test_kernels_that_come_and_go_are_listed_by_the_size_of_the_change():
    before, after = (
        chrome(kernel("a", 1, 9), kernel("b", 20, 2)),
        chrome(kernel("c", 1, 5), kernel("b", 20, 3)),
    )
    comparison = compared([before], [after], top=2)
    assert [(row["name"], row["change_ns"]) for row in comparison["kernels"]] == [("a", -9000), ("c", 5000)]
    assert (comparison["steps"], comparison["mean_step"]) == ([], None)


def test_filters_apply_to_both_runs():
    assert times(compared([run([1, 2])], [run([2, 3])], step=2)) == [[165, 50, 10]] * 2
    with pytest.raises(TraceError, match=r"no kernel of the baseline passes .*steps present: 1, 2"):
        compared([run([1, 2])], [run([2, 3])], step=3)


@pytest.mark.parametrize(
    ("gemm", "comm", "saving_us", "percent"),
    [((0, 150), (150, 50), 50, 25), ((0, 30), (20, 180), 20, 10), ((0, 200), (50, 50), 0, 0)],
    ids=["all could hide", "too little compute", "all hidden"],
)
def test_the_most_that_overlap_could_save(gemm, comm, saving_us, percent):
    device = device_of(chrome(kernel("gemm", *gemm), kernel(NCCL, *comm, stream=8)))
    assert (device["max_saving_ns"], device["max_saving_pct"]) == (saving_us * 1000, percent)
