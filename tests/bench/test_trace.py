"""`world.trace`, from a user's kernel to the analyser."""

import json
import warnings

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tilewire.bench.driver import measure
from tilewire.bench.options import Options


@triton.jit
def marked(out, peers):
    span = tw.span_begin(peers)
    tl.store(out + tl.program_id(0), 1.0)
    tw.span_end(span, peers, "compute", "my step", tl.program_id(0) + 10)
    span = tw.span_begin(peers)
    tw.barrier(peers)
    tw.span_end(span, peers, "wait")


def launch_marked(world):
    world.launch(marked, (3,), torch.zeros(3, device=world.device), world.peers)


def spans_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def trace_one_of_three_launches(world, path):
    launch_marked(world)
    with world.trace(path):
        launch_marked(world)
    launch_marked(world)


def test_a_users_spans_are_recorded_on_every_rank_and_only_inside_the_block(ranks, tmp_path):
    ranks(2).run(trace_one_of_three_launches, path := tmp_path / "trace.json")
    found = sorted((s["pid"], s["cat"], s["name"], s["args"].get("tile")) for s in spans_in(path))
    each_rank = [*(("compute", "my step", tile) for tile in (10, 11, 12)), *[("wait", "wait", None)] * 3]
    assert found == [(rank, *span) for rank in (0, 1) for span in each_rank]
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans_in(path))


def overflow(world, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with world.trace(path, capacity=4):
            launch_marked(world)
    return [str(warning.message) for warning in caught]


def test_a_full_buffer_is_reported(ranks, tmp_path):
    (messages,) = ranks(1).run(overflow, path := tmp_path / "trace.json")
    assert any("2 spans are missing; raise capacity=4" in message for message in messages)
    assert json.loads(path.read_text())["tilewire"]["dropped_spans"] == 2
    assert len(spans_in(path)) == 4


def misuse(world, folder):
    with pytest.raises(ValueError, match="a folder that exists"), world.trace(folder / "absent" / "t.json"):
        pass
    with (
        world.trace(folder / "t.json"),
        pytest.raises(ValueError, match="do not nest"),
        world.trace(folder / "u"),
    ):
        pass


def test_a_bad_path_and_nesting_are_refused(ranks, tmp_path):
    ranks(2).run(misuse, tmp_path)


def trace_a_fused_gemm(ranks, path):
    shape = {"m": 128, "n": 128, "k": 64, "BLK_M": 64, "BLK_N": 64, "gemm_sms": 2}
    options = Options("gemm-all-reduce", **shape, algorithm="two_shot", benchmark=False, trace_file=str(path))
    assert ranks(2).run(measure, options)[0]["trace_tiles"]


def test_the_benchmark_records_each_tile_once(ranks, tmp_path):
    trace_a_fused_gemm(ranks, path := tmp_path / "tiles.json")
    for rank in (0, 1):
        spans = [span for span in spans_in(path) if span["pid"] == rank]
        assert sorted(span["args"]["tile"] for span in spans if span["name"] == "multiply") == [0, 1, 2, 3]
        assert {span["cat"] for span in spans} == {"compute", "comm", "wait"}


@pytest.mark.cpu
def test_the_analyser_counts_waiting_as_neither_compute_nor_communication(ranks, tmp_path):
    trace_a_fused_gemm(ranks, path := tmp_path / "tiles.json")
    devices = tw.timeline.analyze(path)["devices"]
    assert len(devices) == 2
    for rank, device in enumerate(devices):
        assert min(device["compute_ns"], device["comm_ns"], device["wait_ns"]) > 0
        assert device["kernels"] == sum(s["pid"] == rank and s["cat"] != "wait" for s in spans_in(path))
