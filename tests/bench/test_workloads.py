"""Every workload through the driver: its checks, and that its figures follow their definitions."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.support import ALGORITHMS, assert_equal, exact
from tilewire import interpreter
from tilewire.bench import cublas, driver, nccl
from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.driver import compare, measure
from tilewire.bench.options import Options
from tilewire.bench.workloads.independent import Independent, account
from tilewire.ops.matmul import beside_copies
from tilewire.runtime import LaunchPlan, Stopwatch, Timing
from tilewire.runtime.memory.peer_table import progress

# Nothing is a multiple of a tile, and K does not divide among 2 or 3 ranks.
SMALL = {"m": 72, "n": 48, "k": 47, "size": 3000}
FUSED = [name for name, entry in WORKLOADS.items() if entry.family == "fused"]
INDEPENDENT = [name for name, entry in WORKLOADS.items() if entry.family == "independent"]


def small(workload, **options):
    entry = WORKLOADS[workload]
    shape = {name: value for name, value in SMALL.items() if entry.takes(name)}
    if entry.takes("max_tokens"):  # each token is a row for each of its experts
        shape |= {"m": 20, "max_tokens": 20}
    return Options(workload, **{"warmup": 0, "repeat": 1, **shape, **options})


def run(ranks, workload, size=2, **options):
    first, *others = ranks(size).run(measure, small(workload, **options))
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_workload_passes_and_gives_a_flat_result(ranks, mode, workload):
    result = run(ranks, workload, 3, baselines=False)
    assert result["success"] is True
    assert 0 < result["total_min_ms"] <= result["total_ms"] <= result["total_max_ms"]
    assert (result["schema"], result["world_size"], result["mode"]) == (2, 3, mode)
    assert all(isinstance(value, str | int | float | None) for value in result.values())


def test_the_baselines_of_moe_take_widths_that_are_not_aligned(ranks):
    result = run(ranks, "moe", m=8, n=44, k=23, max_tokens=8)
    assert result["success"] is True and result["unfused_ms"] > 0


@contextmanager
def patched(world, owner, name, value):
    """Threads share their classes, so one of them patches for all."""
    with mock.patch.object(owner, name, value) if world.mode != "split" or world.rank == 0 else nullcontext():
        world.barrier()
        yield
        world.barrier()


def hide_the_backward_pass(world):
    """Attention is narrow here and the MLP is not, and any GEMM counts as large."""
    shape = {"m": 32, "n": 256, "k": 256, "heads": 4, "kv_heads": 2, "head_dim": 16}
    with patched(world, beside_copies, "_FEWEST_WAVES", 0):
        result = measure(world, Options("transformer-layer", **shape, warmup=0, repeat=1, baselines=False))
    chosen = {(c.problem.op.name, c.problem.shapes[0], c.algorithm) for c in world._launcher.choices.values()}
    assert ("matmul_reduce_scatter", (1, 32, 64), "pipelined") in chosen
    assert ("matmul_beside_copies", (128, 32), "sequential") in chosen
    return result["success"]


@pytest.mark.slow
def test_a_layer_is_right_with_our_gemms_beside_its_backward_transfers(ranks, mode):
    assert ranks(2, link="host", check=mode == "cpu").run(hide_the_backward_pass) == [True, True]


def with_no_kernels_on_the_last_call(world, options):
    """Earlier calls leave right answers lying about, and none of them may pass for a later one."""
    real_time, real_queue, timed = driver._Trial._time, LaunchPlan.queue, set()

    def time_then_fail(trial, *args):
        timings = real_time(trial, *args)
        timed.add(trial._world._launcher)
        return timings

    def queue(plan, tensors):
        if plan.launcher not in timed:
            real_queue(plan, tensors)

    with patched(world, driver._Trial, "_time", time_then_fail), patched(world, LaunchPlan, "queue", queue):
        return measure(world, options)


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
def test_validation_fails_if_nothing_is_transferred_after_the_timing(ranks, workload):
    for result in ranks(2).run(with_no_kernels_on_the_last_call, small(workload, baselines=False)):
        assert result["success"] is False
        assert "wrong values" in result["warnings"]


def with_one_wrong_value_on_rank_1(world, options):
    real_run = Independent._run

    def run_then_spoil(workload, name, watch):
        real_run(workload, name, watch)
        workload.world._device.settle()
        if workload.world.rank == 1 and name == "communication":
            workload.message[-1, -1] += 1

    with patched(world, Independent, "_run", run_then_spoil):
        return measure(world, options)


def test_one_wrong_value_on_one_rank_fails_that_side_on_all(ranks):
    options = small("gemm-all-reduce-independent", benchmark=False)
    for result in ranks(2).run(with_one_wrong_value_on_rank_1, options):
        assert (result["success"], result["success_gemm"], result["success_comm"]) == (False, True, False)
        assert "on rank 1, the comm has 1 wrong values" in result["warnings"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_tolerance_allows_rounding_but_not_a_lost_step_of_a_long_k(dtype):
    generator = torch.Generator().manual_seed(0)
    wanted, step = torch.randn(2, 128, 256, generator=generator)
    allowed = tolerance(wanted.to(dtype), terms=8)
    assert Check("", wanted.to(dtype), wanted, allowed).count_wrong() == 0
    assert Check("", (wanted - step * (64 / 36864) ** 0.5).to(dtype), wanted, allowed).count_wrong() > 0


@pytest.mark.parametrize("workload", FUSED)
def test_baselines_follow_their_definitions(ranks, workload):
    r = run(ranks, workload, input_memory="symmetric", datatype="fp16")
    assert r["success"]
    assert r["gemm_alone_ms"] == min(r["vendor_gemm_ms"], r["our_gemm_ms"])
    assert r["floor_ms"] == max(r["gemm_alone_ms"], r["comm_alone_ms"])
    assert r["speedup"] == r["unfused_ms"] / r["total_ms"]
    assert r["tflops"] == pytest.approx(2 * 72 * 48 * 47 / r["total_ms"] / 1e9)
    room = r["unfused_ms"] - r["floor_ms"]
    assert r["overlap_efficiency"] == ((r["unfused_ms"] - r["total_ms"]) / room if room > 0 else None)
    assert r["comm_hidden"] == (r["unfused_ms"] - r["total_ms"]) / r["comm_alone_ms"]
    assert r["unfused_ms"] <= r["vendor_unfused_ms"]
    assert r["vendor_speedup"] == r["vendor_unfused_ms"] / r["total_ms"]


def on_a_clock_that_adds_up_prices(world, options, prices):
    """Nothing overlaps: a contender takes the sum of the prices of the kernels that it launches."""

    def price(name):
        kind = "own transfer" if name.endswith("_tiles") else "our GEMM" if "gemm" in name else "collective"
        return prices[kind]

    def compare_times(contenders, world, **_):
        timings = {}
        for name, contender in contenders.items():
            with interpreter.record_launches() as kernels, mock.patch("torch.mm", wraps=torch.mm) as mm:
                contender(Stopwatch(world))
            ms = sum(map(price, kernels)) + mm.call_count * prices["vendor's GEMM"]
            timings[name] = Timing((ms,), ({"gemm": (0, ms)},))
        return timings

    with mock.patch.object(driver, "compare_times", compare_times):
        return measure(world, options)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("workload", "how"),
    [(name, {"algorithm": "sequential"}) for name in FUSED]
    + [(INDEPENDENT[0], {"schedule": "serial"}), (INDEPENDENT[1], {"schedule": "concurrent"})],
)
def test_faster_kernels_in_a_row_are_no_overlap(ranks, workload, how):
    prices = {"our GEMM": 8, "vendor's GEMM": 12, "own transfer": 2, "collective": 4}
    r = ranks(2).run(on_a_clock_that_adds_up_prices, small(workload, **how), prices)[0]
    comm = 4 if workload in FUSED else 2
    assert (r["total_ms"], r["unfused_ms"], r["vendor_unfused_ms"]) == (8 + comm, 8 + comm, 12 + comm)
    assert (r["success"], r["speedup"], r["overlap_efficiency"], r["comm_hidden"]) == (True, 1, 0, 0)


@pytest.mark.cpu
def test_the_baseline_takes_the_vendors_gemm_and_our_collective_where_those_are_faster(ranks):
    prices = {"our GEMM": 8, "vendor's GEMM": 6, "own transfer": 2, "collective": 1}
    r = ranks(2).run(on_a_clock_that_adds_up_prices, small(INDEPENDENT[0], schedule="serial"), prices)[0]
    assert (r["total_ms"], r["unfused_ms"], r["vendor_unfused_ms"], r["comm_hidden"]) == (10, 7, 7, -3)


def test_one_rank_has_no_communication_to_measure(ranks):
    result = run(ranks, "gemm-all-reduce", 1, algorithm="two_shot", datatype="fp32")
    assert result["success"]
    assert (result["comm_alone_ms"], result["floor_ms"]) == (None, result["gemm_alone_ms"])


def test_the_norm_is_compared_with_its_three_steps(ranks):
    result = run(ranks, "all-reduce-rms-norm", graph=2)
    assert result["success"]
    assert result["speedup"] == result["unfused_ms"] / result["total_ms"]
    assert result["vendor_unfused_ms"] == result["unfused_ms"]


def test_all_algorithms_share_one_set_of_baselines(ranks):
    results = ranks(2).run(compare, small("gemm-reduce-scatter", algorithm="auto,all"))[0]
    every = list(ALGORITHMS["matmul_reduce_scatter"])
    assert [result["requested_algorithm"] for result in results] == ["auto", *every]
    assert [result["algorithm"] for result in results[1:]] == every
    assert results[0]["algorithm"] in every
    assert all(result["success"] for result in results)
    assert len({result["unfused_ms"] for result in results}) == 1
    assert len({result["total_ms"] for result in results}) > 1


@pytest.mark.parametrize(
    ("workload", "factor"),
    [
        ("all-reduce", 4 / 3),
        ("all-gather", 2 / 3),
        ("reduce-scatter", 2 / 3),
        ("all-to-all", 2 / 3),
        ("broadcast", 1),
    ],
)
def test_bandwidths_are_those_of_nccl_tests(ranks, workload, factor):
    result = run(ranks, workload, 3, validate=False)
    assert (result["size"], result["success"]) == (3000, None)
    assert result["algbw_gb_s"] == pytest.approx(3000 / (result["total_ms"] / 1e3) / 1e9)
    assert result["busbw_gb_s"] == pytest.approx(result["algbw_gb_s"] * factor)


def count_calls_at_6_ms_a_repetition(world, options):
    def compare_times(contenders, world, **_):
        before = progress(world._table).operations
        contenders["auto"](None)
        counts.append(progress(world._table).operations - before)
        return {"auto": Timing((6.0,))}

    counts = []
    with mock.patch.object(driver, "compare_times", compare_times):
        return measure(world, options), counts


@pytest.mark.cpu
def test_a_graph_of_three_calls_reports_one(ranks):
    result, counts = ranks(2).run(count_calls_at_6_ms_a_repetition, small("broadcast", graph=3))[0]
    assert (counts, result["total_ms"]) == ([3], 2.0)
    assert "3 calls ran back to back" in result["warnings"]


@pytest.mark.parametrize("workload", INDEPENDENT)
@pytest.mark.parametrize(("distribution", "n_comm"), [(0, 144), (1, 51)])
def test_transfers_cover_ragged_tiles_however_they_are_shared(ranks, workload, distribution, n_comm):
    tiles = {"BLK_M": 16, "BLK_N": 32, "gsize_m": 2, "comm_sms": 2, "distribution": distribution}
    result = run(ranks, workload, 3, only_comm=True, m_comm=70, n_comm=n_comm, benchmark=False, **tiles)
    assert result["success_comm"]
    assert {key: result[key] for key in tiles} == tiles


@pytest.mark.cpu
@pytest.mark.parametrize("workload", [*INDEPENDENT, "atomic-add", "all-store", "latency"])
def test_the_race_checker_finds_nothing(ranks, workload):
    assert ranks(2, check=True).run(measure, small(workload, baselines=False))[0]["success"]


@pytest.mark.parametrize("schedule", ["serial", "concurrent"])
def test_the_parts_add_up_to_the_total(ranks, schedule):
    r = run(ranks, INDEPENDENT[0], schedule=schedule, warmup=1, repeat=2)
    assert r["total_ms"] == pytest.approx(
        r["gemm_ms"] + r["communication_ms"] - r["overlap_ms"] + r["idle_ms"]
    )
    assert r["gemm_experiments"] == r["communication_experiments"] == 2
    assert schedule == "concurrent" or r["overlap_ms"] == 0
    assert r["speedup"] == r["unfused_ms"] / r["total_ms"]
    assert {"gemm_registers", "gemm_spills", "comm_registers", "comm_spills"} <= r.keys()


@pytest.mark.gpu
def test_registers_are_counted(ranks):
    result = run(ranks, INDEPENDENT[1], benchmark=False)
    assert min(result["gemm_registers"], result["comm_registers"]) > 0


@pytest.mark.parametrize(
    ("gemm", "communication", "overlap", "idle"),
    [((1, 4), (6, 9), 0, 4), ((1, 7), (3, 9), 4, 2), ((2, 5), (0, 10), 3, 0)],
)
def test_overlap_and_idle_come_from_the_timestamps(gemm, communication, overlap, idle):
    figures = account(10, {"gemm": gemm, "communication": communication})
    assert (figures["overlap_ms"], figures["idle_ms"]) == (overlap, idle)


@pytest.mark.parametrize(("only", "absent"), [("only_gemm", "communication_ms"), ("only_comm", "gemm_ms")])
def test_one_side_alone_has_only_its_own_keys(ranks, only, absent):
    result = run(ranks, INDEPENDENT[1], **{only: True})
    assert absent not in result
    assert [key for key in result if key.startswith("success_")] == [only.replace("only", "success")]


@pytest.mark.parametrize("n", [32, 2])
def test_a_gemm_alone_needs_no_transfer_that_divides_among_the_ranks(ranks, n):
    assert run(ranks, INDEPENDENT[0], 3, n=n, only_gemm=True, benchmark=False)["success"]


def test_a_count_that_could_deadlock_is_clamped_with_a_warning(ranks):
    result = run(ranks, INDEPENDENT[0], comm_sms=1000, gemm_sms=3, BLK_M=16, BLK_N=32, benchmark=False)
    assert (result["success"], result["gemm_sms"], result["comm_sms"]) == (True, 3, result["total_sms"])
    assert "comm_sms=1000 could deadlock" in result["warnings"]


def test_a_matrix_has_every_pair(ranks):
    stores, trips = run(ranks, "store"), run(ranks, "latency")
    cells = [stores[f"bandwidth_gb_s_{rank}_to_{peer}"] for rank in (0, 1) for peer in (0, 1)]
    assert stores["bandwidth_gb_s"] == min(cells)
    assert trips["latency_us"] == max(trips["latency_us_0_to_1"], trips["latency_us_1_to_0"])


def torch_distributed_baselines(world):
    nccl.join(world, "gloo")
    wrong = {}
    for name in FUSED:
        options = small(name, num_ranks=world.size, mode=world.mode, datatype="fp32")
        workload, inputs = WORKLOADS[name].load()(options, world), Inputs(1, world.device)
        workload.fill(inputs)
        (check,) = workload.checks(inputs)
        check.got.copy_(workload.unfused.with_nccl(world.size)())
        wrong[name] = check.count_wrong()
    nccl.leave()
    return wrong


@pytest.mark.cpu
def test_the_torch_distributed_baseline_computes_the_same_results(ranks):
    assert ranks(2).run(torch_distributed_baselines) == [dict.fromkeys(FUSED, 0)] * 2


def test_workloads_with_kernels_of_their_own_refuse_several_machines():
    with pytest.raises(ValueError, match="latency runs within one machine"):
        measure(SimpleNamespace(mode="cpu", node=object()), Options("latency"))


def beside_nccl(world):
    # NCCL lets ranks share a card only if they seem far apart.
    os.environ |= {"NCCL_HOSTID": f"rank-{world.rank}", "NCCL_IB_DISABLE": "1"}
    with mock.patch.object(nccl, "serves", return_value=True):
        results = [measure(world, Options(name, m=256, n=256, k=256, repeat=1)) for name in FUSED]
    nccl.leave()
    return results


@pytest.mark.gpu
def test_nccl_joins_the_baselines():
    for result in tw.spawn(beside_nccl, 2, mode="gpu", heap_size=1 << 24, timeout=60)[0]:
        assert result["success"]
        assert result["nccl_speedup"] == pytest.approx(result["nccl_unfused_ms"] / result["total_ms"])


def multiply_with_each_candidate(world, dtype, k):
    x, weight = (exact(world, (rows, 256), dtype, rows, largest=1)[0] for rows in (136, 72))
    wanted, product = (x[:, :k].float() @ weight[:, :k].float().T).to(dtype), x.new_empty(136, 72).cuda()
    candidates = cublas.Candidates(x.cuda()[:, :k], weight.cuda()[:, :k], product, sms=16)
    for algorithm in candidates.algorithms:
        product.fill_(torch.nan)
        candidates.run(algorithm)
        assert_equal(product, wanted)
    return len(candidates.algorithms)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "k"), [(torch.bfloat16, 256), (torch.float16, 47)], ids=str)
def test_every_kernel_that_may_be_the_vendors_baseline_is_right(ranks, dtype, k):
    assert min(ranks(2).run(multiply_with_each_candidate, dtype, k)) > 1


@pytest.mark.parametrize(
    ("workload", "options"),
    [
        ("all-reduce", {"compress": True}),
        ("reduce-scatter", {"compress": True}),
        ("all-reduce-rms-norm", {"datatype": "fp8", "scaling": "block", "m": 2}),
    ],
)
@pytest.mark.slow
def test_what_is_sent_or_left_in_fp8_is_checked_and_compared_with_the_plain_call(ranks, workload, options):
    result = run(ranks, workload, **options)
    assert result["success"] is True and result["plain_ms"] > 0
