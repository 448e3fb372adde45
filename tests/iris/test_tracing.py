"""Iris's trace events, its clock, and the paths by which its programs import them."""

import importlib
import json
import time

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tests.compiling import compiling_for
from tests.iris.assembly import accesses, assemble
from tilewire import iris
from tilewire.iris import TraceEvent
from tilewire.iris.device.utils import get_cu_id, get_xcc_id, read_realtime


@triton.jit
def send(x, context, RANK: tl.constexpr, TRACING: tl.constexpr):
    ctx = iris.DeviceContext.initialize(context, RANK, 2, tracing=TRACING)
    program, i = tl.program_id(0), tl.arange(0, 64)
    target = x + program * 64 + i
    event = ctx.tracing.record_event_start(
        event_id=TraceEvent().put, target_rank=1 - RANK, address=target, pid_m=program, pid_n=7, mask=i < 50
    )
    ctx.store(target, 1.0, 1 - RANK, i < 50)
    ctx.tracing.record_event_end(event)
    ctx.tracing.record_event_start(TraceEvent().compute, RANK, x, program, 0)


def trace_sends(world, folder):
    ctx = iris.iris(world=world)
    x, tracing = ctx.zeros(3, 64), ctx.tracing

    def launch(traced=True):
        world.launch(send, (3,), x, ctx.get_device_context(), world.rank, traced)
        ctx.barrier()

    launch()
    assert (tracing.enabled, int(tracing.trace_counter), tracing.export(folder / "none.json")) == (
        False,
        0,
        {},
    )
    tracing.enable(max_events=4)
    launch()
    assert tracing.export(folder / "full.json")["tilewire"]["dropped_spans"] == 2
    tracing.enable(max_events=100)
    launch()
    tracing.reset()
    launch(traced=False)
    assert not [e for e in tracing.export(folder / "empty.json")["traceEvents"] if e["ph"] == "X"]
    launch()
    assert tracing.trace_counter.item() == 6 and x.sum() == 150
    columns = {name: column[:6].tolist() for name, column in tracing.trace_buffers.items()}
    events = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    puts = sorted((event for event in events if event["event_id"] == 3), key=lambda event: event["pid"])
    assert [(e["pid"], e["pid_m"], e["pid_n"], e["address"], e["payload_size"]) for e in puts] == [
        (program, program, 7, x[program].data_ptr(), 200) for program in range(3)
    ]
    assert {(e["cur_rank"], e["target_rank"]) for e in puts} == {(world.rank, 1 - world.rank)}
    assert all(0 < e["timestamp"] <= e["duration_cycles"] for e in puts)
    assert [(e["duration_cycles"], e["payload_size"]) for e in events if e["event_id"] == 2048] == [
        (0, 0)
    ] * 3
    return tracing.export(str(folder / "trace.json"), merge=True)


def test_events_are_recorded_and_exported_as_a_tile_trace(ranks, mode, tmp_path):
    merged, nothing = ranks(2, check=mode == "cpu").run(trace_sends, tmp_path)
    assert nothing == {} and merged == json.loads((tmp_path / "trace.json").read_text())
    spans = [event for event in merged["traceEvents"] if event["ph"] == "X"]
    kinds = sorted((span["pid"], span["name"], span["cat"], span["args"]["target_rank"]) for span in spans)
    assert kinds == sorted(
        kind for r in (0, 1) for kind in [(r, "put", "comm", 1 - r), (r, "compute", "compute", r)] * 3
    )
    assert all(0 <= span["ts"] < 60e6 and span["dur"] >= 0 for span in spans)
    own = json.loads((tmp_path / "trace_rank1.json").read_text())["traceEvents"]
    assert [event["pid"] for event in own if event["ph"] == "X"] == [1] * 6
    for name, wanted in ("trace.json", [0, 1]), ("trace_rank1.json", [1]):
        assert [device["rank"] for device in tw.timeline.analyze(tmp_path / name)["devices"]] == wanted


@pytest.mark.cpu
def test_events_cost_nothing_unless_traced():
    arguments = torch.zeros(8), torch.zeros(21, dtype=torch.int64), 0
    traced, plain = (assemble(send, *arguments, tracing) for tracing in (True, False))
    assert "globaltimer" in traced and "%smid" in traced
    assert "globaltimer" not in plain and not accesses(plain, "atom")


@pytest.mark.cpu
@pytest.mark.other_targets
def test_events_compile_for_amd():
    with compiling_for("gfx942"):
        code = send.warmup(torch.zeros(8), torch.zeros(21, dtype=torch.int64), 0, True, grid=(1,)).asm[
            "amdgcn"
        ]
    assert "s_memrealtime" in code and "HW_REG_XCC_ID" in code


@triton.jit
def stamp(out):
    tl.store(out, read_realtime())
    tl.store(out + 1, get_cu_id())
    tl.store(out + 2, get_xcc_id())


def time_a_sleep(world):
    stamps = torch.full((3, 3), -1, device=world.device)
    hosts = []
    for row in stamps:
        time.sleep(0.05)
        hosts.append(time.monotonic())
        world.launch(stamp, (1,), row)
        world.barrier()
    longest_ms = (time.monotonic() - hosts[1]) * 1e3
    (_, (first, unit, chiplet), (second, _, _)) = stamps.tolist()
    assert 49 <= (second - first) / iris.hip.get_wall_clock_rate() <= longest_ms + 1
    assert 0 <= unit < iris.hip.get_cu_count() and 0 <= chiplet < iris.hip.get_num_xcc()


def test_the_clock_ticks_at_its_rate(ranks):
    ranks(2).run(time_a_sleep)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("path", "name", "wanted"),
    [
        ("ops.config", "FusedConfig", iris.ops.FusedConfig),
        ("ops.matmul_reduce_scatter", "matmul_reduce_scatter", iris.ops.matmul_reduce_scatter),
        (
            "ops.all_gather_matmul_hbm_buffer",
            "all_gather_matmul_hbm_buffer_preamble",
            iris.ops.all_gather_matmul_hbm_buffer_preamble,
        ),
        ("ccl.config", "Config", iris.ccl.Config),
        ("ccl.utils", "ReduceOp", iris.ccl.ReduceOp),
        ("mem.utils", "read_realtime", read_realtime),
        ("mem.triton.types", "Tile", iris.Tile),
        ("device.triton.context", "DeviceContext", iris.Context),
        ("host.tracing.events", "TraceEvent", TraceEvent),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_are_found_by_iris_paths(path, name, wanted):
    assert getattr(importlib.import_module(f"tilewire.iris.{path}"), name) is wanted
    assert callable(iris.ops.matmul_reduce_scatter) and callable(iris.ccl.all_reduce)
