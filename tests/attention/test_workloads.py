"""The baselines and the checks of the attention workloads."""

from unittest import mock

import pytest

from tests.bench.test_workloads import run, small
from tilewire.bench.driver import compare
from tilewire.ops.attention import ring


def test_the_merge_is_timed_beside_an_all_reduce_and_a_checked_baseline(ranks):
    r = run(ranks, "merge-attention", m=3, heads=3)
    assert r["success"] and r["all_reduce_ms"] > 0 and r["speedup"] == r["unfused_ms"] / r["total_ms"]


@pytest.mark.slow
def test_each_algorithm_is_set_beside_its_own_transfers(ranks):
    options = small("attention", kv_heads=1, causal=True, layout="zigzag", backward=True, algorithm="all")
    results = ranks(2).run(compare, options)[0]
    transfers = {"ulysses": "all_to_all", "all_gather": "all_gather", "ring": "all_gather"}
    assert {r["algorithm"]: r["comm_alone_algorithm"] for r in results} == transfers
    for r in results:
        assert r["success"] and r["floor_ms"] == max(r["attention_alone_ms"], r["comm_alone_ms"])
        assert r["comm_hidden"] == (r["unfused_ms"] - r["total_ms"]) / r["comm_alone_ms"]


def with_a_block_lost(world, options):
    def own_only(call, source, tokens, block=ring._block):
        return block(call, source, tokens) if source == world.rank else None

    with mock.patch.object(ring, "_block", own_only):
        return compare(world, options)[0]["success"]


@pytest.mark.cpu
def test_the_tolerance_does_not_allow_a_lost_block_of_a_long_sequence(ranks):
    options = small("attention", m=2048, heads=1, algorithm="ring", benchmark=False)
    assert ranks(2).run(with_a_block_lost, options) == [False] * 2
