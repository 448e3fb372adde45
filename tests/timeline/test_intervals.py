"""Interval arithmetic, and the figures built on it, against brute force."""

import itertools
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.timeline.samples import device_of, figures
from tilewire.timeline import intervals as _intervals
from tilewire.timeline.intervals import Cover, count_pairs, list_pairs, max_concurrency

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
interval = st.tuples(st.integers(-10, 30), st.integers(0, 12)).map(lambda pair: (pair[0], sum(pair)))
intervals = st.lists(interval, max_size=12)


def arrays(spans):
    return np.array(spans, np.int64).reshape(-1, 2).T


def instants(spans, at_least=1):
    depth = Counter(time for start, end in spans for time in range(start, end))
    return {time for time, count in depth.items() if count >= at_least}


def as_set(cover):
    assert (cover.starts < cover.ends).all()
    assert (cover.ends[:-1] < cover.starts[1:]).all()
    return instants(zip(cover.starts, cover.ends, strict=True))


def shared(a, b):
    return len(instants([a]) & instants([b]))


@seeded
@given(intervals, intervals)
def test_covers_behave_as_sets(left, right):
    a, b = Cover.of(*arrays(left)), Cover.of(*arrays(right))
    assert as_set(a) == instants(left)
    assert a.length == len(instants(left))
    assert as_set(Cover.of(*arrays(left), at_least=2)) == instants(left, at_least=2)
    assert as_set(a & b) == instants(left) & instants(right)
    assert as_set(a - b) == instants(left) - instants(right)
    assert a.within(*arrays(right)).tolist() == [len(instants([span]) & instants(left)) for span in right]


@seeded
@given(intervals)
def test_pairs_and_concurrency(spans):
    expected = [(i, j) for i, j in itertools.combinations(range(len(spans)), 2) if shared(spans[i], spans[j])]
    listed = [
        tuple(sorted(pair)) for block in list_pairs(*arrays(spans)) for pair in zip(*block, strict=True)
    ]
    assert sorted(listed) == expected
    assert count_pairs(*arrays(spans)) == len(expected)
    assert max_concurrency(*arrays(spans)) == sum(bool(instants(spans, n + 1)) for n in range(len(spans)))


def test_pairs_are_listed_across_blocks(monkeypatch):
    monkeypatch.setattr(_intervals, "_PAIRS_PER_BLOCK", 4)
    blocks = list(list_pairs(*arrays([(start, 10) for start in range(6)])))
    assert [len(firsts) for firsts, _ in blocks] == [4, 4, 4, 3]
    assert [pair for block in blocks for pair in zip(*block, strict=True)] == [
        *itertools.combinations(range(6), 2)
    ]


def test_billions_of_pairs_are_counted_without_listing_them():
    starts = np.arange(200_000)
    assert count_pairs(starts, starts + 200_000) == 200_000 * 199_999 // 2


kernel_names = st.sampled_from(["a", "b", "ncclKernel", "tilewire_fused_gemm"])


@seeded
@given(st.lists(st.tuples(kernel_names, interval), min_size=1, max_size=10), st.lists(interval, max_size=3))
def test_a_whole_report(kernels, copies):
    rows = kernels + [("Memcpy DtoD", span) for span in copies]
    device = device_of(
        "name,start_ns,end_ns\n" + "".join(f"{n},{a},{b}\n" for n, (a, b) in rows), pairs=True, top=0
    )

    def running(*wanted, at_least=1):
        return instants([span for name, span in kernels if not wanted or name in wanted], at_least)

    whole = set(range(min(a for _, (a, _) in kernels), max(b for _, (_, b) in kernels)))
    compute, comm = running("a", "b", "tilewire_fused_gemm"), running("ncclKernel")
    sets = {
        "span_ns": whole,
        "busy_ns": running(),
        "idle_ns": whole - running(),
        "compute_ns": compute,
        "comm_ns": comm,
        "overlap_ns": comm & compute,
        "exposed_comm_ns": comm - compute,
        "fused_ns": running("tilewire_fused_gemm"),
        "copy_ns": instants(copies),
        "exposed_copy_ns": instants(copies) - running(),
    }
    assert figures(device, like=sets) == {key: len(times) for key, times in sets.items()}
    for key, times in (("exposed_stretches", comm - compute), ("idle_stretches", whole - running())):
        assert instants([(row["start_ns"], row["end_ns"]) for row in device[key]]) == times
        assert all(a["length_ns"] >= b["length_ns"] for a, b in itertools.pairwise(device[key]))

    pairs = [
        (*sorted([m, n]), shared(a, b))
        for (m, a), (n, b) in itertools.combinations(kernels, 2)
        if shared(a, b)
    ]
    listed = [(*sorted([p["a"]["name"], p["b"]["name"]]), p["overlap_ns"]) for p in device["pairs"]]
    assert sorted(listed) == sorted(pairs)
    assert {(row["a"], row["b"]): (row["pairs"], row["overlap_ns"]) for row in device["name_pairs"]} == {
        (m, n): (count, len(running(m, at_least=2) if m == n else running(m) & running(n)))
        for (m, n), count in Counter(pair[:2] for pair in pairs).items()
    }
    for row in device["by_kernel"]:
        own = [span for name, span in kernels if name == row["name"]]
        assert row["total_ns"] == sum(end - start for start, end in own)
        assert row["overlapped_ns"] == sum(len(instants([span]) & running(at_least=2)) for span in own)
