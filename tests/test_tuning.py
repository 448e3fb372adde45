import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.compiling import TARGETS, absent_world, call, call_moe, call_scaled, compiling_for
from tests.support import ALGORITHMS, GEMM_OPERATIONS, forget_calls
from tilewire import cli
from tilewire.ops.experts.moe import _suits_torch
from tilewire.runtime.device.base import Speeds
from tilewire.runtime.measure import link_probe, tuning_cache
from tilewire.runtime.measure.timer import Timing


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWIRE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning-v1.json"


def chosen(world, tune=False):
    x = torch.ones(8, 64, device=world.device)
    results = tw.tune(tw.all_reduce, x, world) if tune else None
    assert tw.all_reduce(x, world)[0, 0] == world.size
    return world._launcher.last_choice.algorithm, results


def test_a_winner_serves_this_job_and_later_ones_on_the_same_link(mode, cache):
    def spawn(*args, **options):
        return tw.spawn(chosen, 2, args=args, mode=mode, heap_size=1 << 20, **options)

    first, second = spawn(True)
    algorithm, results = first
    assert first == second and algorithm == results[0]["algorithm"]
    assert {result["algorithm"] for result in results} == set(ALGORITHMS["all_reduce"]) - {"ring"}

    content = json.loads(cache.read_text())
    ((winner,),) = (calls.values() for calls in content["machines"].values())
    assert winner == results[0]
    winner["algorithm"] = "pipelined"  # which the cost model would never choose for so small a tensor
    cache.write_text(json.dumps(content))
    assert [algorithm for algorithm, _ in spawn()] == ["pipelined"] * 2
    assert "pipelined" not in [algorithm for algorithm, _ in spawn(link="host")]


def test_the_command_tunes_a_workload(mode, cache, capsys):
    assert cli.main(["tune", "gemm-reduce-scatter", "-m", "32", "-n", "32", "-k", "32", "--mode", mode]) == 0
    assert "(kept)" in capsys.readouterr().out
    assert "matmul_reduce_scatter((32, 16), (16, 32)" in cache.read_text()


def test_a_cache_of_version_1_opens(cache, monkeypatch):
    shutil.copy(Path(__file__).parent / "fixtures" / "tuning-v1.json", cache)
    (machine,) = json.loads(cache.read_text())["machines"]
    monkeypatch.setattr(tuning_cache, "_machine", lambda launcher: machine)
    world = absent_world("sm_90")
    world._launcher.tuned = tuning_cache.load_winners(world._launcher)
    call(world, "matmul_all_reduce", "auto")
    assert (world._launcher.last_choice.algorithm, world._launcher.last_choice.config.group_m) == (
        "one_shot",
        3,
    )


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": "tuning-cache", "vers',
        b"[1]",
        b"\xff\xfe\x00",
        b'{"format": "tuning-cache", "version": 1}',
    ],
)
def test_a_damaged_cache_is_ignored_with_a_warning_and_never_overwritten(cache, content):
    cache.write_bytes(content)
    launcher = absent_world("sm_90")._launcher
    with pytest.warns(UserWarning, match="ignoring the damaged tuning cache"):
        assert tuning_cache.load_winners(launcher) == {}
        tuning_cache.save_winner(launcher, "call", {"algorithm": "one_shot"})
    assert cache.with_suffix(".damaged").read_bytes() == content
    assert tuning_cache.load_winners(launcher) == {"call": {"algorithm": "one_shot"}}


@pytest.mark.parametrize(
    "winner", [{"algorithm": "atomic", "config": {}}, {"algorithm": "two_shot"}, "two_shot"]
)
def test_a_damaged_entry_leaves_the_choice_to_the_cost_model(winner):
    world = absent_world("sm_90")
    call(world, "matmul_all_reduce", "auto")
    choice = world._launcher.last_choice
    forget_calls(world)
    world._launcher.tuned = {str(choice.problem): winner}
    with pytest.warns(UserWarning, match="damaged entry"):
        call(world, "matmul_all_reduce", "auto")
    assert world._launcher.last_choice == choice


@pytest.mark.parametrize(("algorithm", "serves"), [("pipelined", True), ("pull", False)])
def test_a_winner_serves_the_same_call_with_return_gathered(algorithm, serves):
    world = absent_world("sm_90")
    call(world, "all_gather_matmul", "auto")
    winner = {"algorithm": algorithm, "config": {"group_m": 3}}
    world._launcher.tuned = {str(world._launcher.last_choice.problem): winner}
    call(world, "all_gather_matmul", "auto", return_gathered=True)
    choice = world._launcher.last_choice
    assert ((choice.algorithm, choice.config.group_m) == (algorithm, 3)) == serves


NVLINK, PCIE = Speeds(3e12, 3.7e11, 3.7e11, 3e-6), Speeds(3e12, 4e10, 4e10, 4e-6)


@pytest.mark.parametrize(
    ("operation", "tokens", "size", "link", "wanted"),
    [
        ("all_reduce", 1, 8, "device", "low_latency"),
        ("all_reduce", 4096, 8, "device", "two_shot"),
        ("matmul_all_reduce", 16384, 8, "device", "two_shot"),
        ("matmul_reduce_scatter", 8, 8, "device", "unfused"),
        ("matmul_reduce_scatter", 16384, 2, "host", "pipelined"),
        ("all_reduce", 8192, 2, "host", "two_shot"),
        ("all_gather_matmul", 4096, 8, "device", "overlapped"),
        ("broadcast", 4096, 8, "device", "two_shot"),
        ("broadcast", 4096, 2, "device", "one_shot"),
        ("broadcast", 4096, 8, "host", "one_shot"),
        ("matmul_all_reduce", 4096, 1, "device", "unfused"),
    ],
)
def test_the_choice_follows_the_size_and_the_link(operation, tokens, size, link, wanted):
    world = absent_world("sm_90", size, link=link)
    world._launcher.speeds = NVLINK if link == "device" else PCIE
    call(world, operation, "auto", tokens)
    assert world._launcher.last_choice.algorithm == wanted


@pytest.mark.parametrize("operation", ALGORITHMS)
def test_auto_never_chooses_sums_that_depend_on_timing_or_on_the_batch(operation):
    world = absent_world("sm_90", 8)
    for tokens in [8, 64, 1000, 65536]:
        call(world, operation, "auto", tokens)
        assert world._launcher.last_choice.algorithm not in ("atomic", "ring")


@pytest.mark.parametrize(("kernels", "copies", "wanted"), [(1.4, 1.0, "one_shot"), (1.0, 1.4, "pipelined")])
def test_a_gather_over_pcie_goes_by_what_reads_faster_one_way(kernels, copies, wanted):
    world = absent_world("sm_90", 8, link="host")
    world._launcher.speeds = Speeds(3e12, 4e10, 4e10, 4e-6, link_one_way=kernels, copies_one_way=copies)
    call(world, "all_gather_matmul", "sequential")
    assert world._launcher.last_choice.collective == wanted


@pytest.mark.parametrize(("link", "wanted"), [("device", "sequential"), ("host", "overlapped")])
def test_moe_overlaps_only_across_pcie(link, wanted):
    call_moe(world := absent_world("sm_90", 8, link=link), algorithm="auto")
    assert world._launcher.last_choice.algorithm == wanted


@pytest.mark.parametrize(("kind", "wanted"), [("row", "sequential"), ("block", "unfused")])
def test_in_a_partition_a_few_rows_in_fp8_take_our_gemm_unless_scaled_by_block(kind, wanted):
    world = absent_world("sm_90")
    world._launcher.mode = "split"
    with mock.patch.object(world._launcher, "thread_barrier"), mock.patch.object(torch, "_scaled_mm"):
        call_scaled(world, "matmul_all_reduce", "auto", kind, tokens=4)
    assert world._launcher.last_choice.algorithm == wanted


def test_copy_engines_are_not_chosen_for_many_short_rows():
    world = absent_world("sm_90", 8)
    world._launcher.speeds = Speeds(3e12, link=1e11, copies=4e11, latency=3e-6)

    def choice(operation, *shapes, **options):
        operands = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
        getattr(tw, operation)(*operands, world, **options)
        return "pipelined" in (world._launcher.last_choice.algorithm, world._launcher.last_choice.collective)

    assert choice("reduce_scatter", (8192, 8192), dim=0)
    assert not choice("reduce_scatter", (1 << 20, 64), dim=1)
    assert choice("matmul_reduce_scatter", (1, 8192, 64), (64, 8192))
    assert not choice("matmul_reduce_scatter", (1 << 20, 8, 64), (64, 8))


def grids(operation, algorithm, speeds, arch="sm_90", link="device"):
    world = absent_world(arch, 8, link=link)
    world._launcher.speeds = speeds
    call(world, operation, algorithm)
    return world._launcher.last_choice.config


@pytest.mark.parametrize("operation", ["all_reduce", "matmul_all_reduce"])
def test_peers_over_pcie_get_the_grids_of_the_host_link(operation):
    over_pcie = grids(operation, "two_shot", PCIE)
    assert over_pcie == grids(operation, "two_shot", PCIE, link="host")
    assert over_pcie.comm_sms < grids(operation, "two_shot", NVLINK).comm_sms


def test_peers_over_pcie_get_the_chunks_of_the_host_link():
    def chunk(speeds, link="device"):
        world = absent_world("sm_90", 8, link=link)
        world._launcher.speeds = speeds
        call(world, "all_reduce", "two_shot", config=tw.Config(comm_sms=16))
        ((_, args),) = world.loaded.values()
        return args[3].chunk

    assert chunk(PCIE) == chunk(PCIE, "host") < chunk(NVLINK)


@pytest.mark.parametrize(("link", "speeds"), [("device", NVLINK), ("device", PCIE), ("host", PCIE)])
def test_ranks_with_different_sizes_get_the_same_grids(link, speeds):
    def launches(rows):
        world, x = absent_world("sm_90", 2, link=link), torch.empty(rows, 512, device="meta")
        world._launcher.speeds = speeds
        tw.all_to_all(x, world, scatter_sizes=[rows - 2, 2], gather_sizes=[rows - 2, 2])
        ids = torch.empty(rows, 2, dtype=torch.int64, device="meta")
        sent, route = tw.dispatch(x, ids, world, experts=4, max_tokens=4000)
        tw.combine(sent, ids.float(), route, world)
        return [(launch.kernel, launch.programs, launch.constants) for launch, _ in world.loaded.values()]

    assert launches(4) == launches(4000) != []


def test_a_winner_over_nvlink_does_not_serve_the_same_cards_over_pcie(cache):
    launcher = absent_world("sm_90", 2)._launcher
    launcher.mode, launcher.speeds = "gpu", NVLINK
    tuning_cache.save_winner(launcher, "call", {"algorithm": "one_shot"})
    assert tuning_cache.load_winners(launcher)
    launcher.speeds = PCIE
    assert not tuning_cache.load_winners(launcher)


def probe_a_mesh(world):
    """What the probe reads, from buffers that hold 10**rank, and what it makes of given times."""
    words, sums = 1 << 17 if world.mode == "cpu" else 1 << 22, {}
    source, target = torch.zeros(2, words, dtype=torch.int32, device=world.device)
    compare_times, buffers = link_probe.compare_times, link_probe._buffers

    def marked_buffers(world, words):
        every = buffers(world, words)
        every[0].fill_(10**world.rank)
        world.barrier()
        return every

    def given_times(contenders, world, **how):
        timings = compare_times(contenders, world, **how)
        for name, rate in {"each": 2e9, "next": 1e9}.items():
            contenders[name](None)
            sums[name] = int(target[0])
            timings[name] = Timing((1e3 * words / rate,))
        world.barrier()
        return timings

    with mock.patch.multiple(link_probe, compare_times=given_times, _buffers=marked_buffers):
        return link_probe.measure_between_cards(world, source, target), sums


@pytest.mark.parametrize("workspace", [{}, {"workspace_size": 1 << 16}], ids=["ample", "small"])
def test_between_cards_the_link_is_measured_to_all_peers_at_once(mode, ranks, workspace):
    if mode == "split":
        pytest.skip("threads would share the patches")
    speeds, sums = ranks(3, **workspace).run(probe_a_mesh)[0]
    assert sums == {"each": 110, "next": 20}
    assert (speeds.link, speeds.one_peer) == pytest.approx((2e9, 1 / 2))


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(("arch", "load"), [("sm_90", "ld.global.v4"), ("gfx942", "global_load_dwordx4")])
def test_the_probe_reads_each_peer_128_bits_at_a_time(arch, load):
    words = torch.empty(4096, dtype=torch.int32)
    with compiling_for(arch):
        asm = link_probe.tilewire_read_together.warmup((words,) * 7, words, grid=(1,)).asm
    assert (asm.get("ptx") or asm["amdgcn"]).count(load) >= 7


def test_on_a_mesh_shards_are_not_fetched_from_one_peer_at_a_time():
    def choice(speeds):
        world = absent_world("sm_90", 8)
        world._launcher.speeds = speeds
        call(world, "all_gather_matmul", "auto")
        return world._launcher.last_choice.algorithm, world._launcher.last_choice.collective

    assert choice(NVLINK)[0] == "overlapped"
    assert choice(Speeds(3e12, 3.7e11, 3.7e11 / 7, 3e-6, one_peer=1 / 7)) == ("unfused", "one_shot")


@pytest.mark.parametrize(("arch", "free"), [("sm_90", 0), ("sm_100", 1), ("gfx942", 1)])
def test_beyond_hopper_a_gemm_that_waits_for_copies_leaves_them_an_sm(arch, free):
    assert grids("all_gather_matmul", "pipelined", NVLINK, arch).gemm_sms == TARGETS[arch][1].sms - free


@pytest.mark.parametrize("arch", ["sm_100", "gfx942", "gfx950"])
@pytest.mark.parametrize("operation", GEMM_OPERATIONS)
def test_beyond_hopper_auto_takes_our_gemm_only_for_batch_invariance(operation, arch):
    world = absent_world(arch, 8)
    world._launcher.speeds = Speeds(3e12, 1e11, 1e11, 3e-6)  # so slow that overlap would seem to pay
    for tokens in (64, 4096, 16384):
        call(world, operation, "auto", tokens)
        assert world._launcher.last_choice.algorithm == "unfused"
    call(world, operation, "auto", config=tw.Config(batch_invariant=True))
    assert world._launcher.last_choice.algorithm != "unfused"


@pytest.mark.parametrize(("arch", "ours"), [("sm_90", True), ("sm_100", False), ("gfx942", True)])
def test_beyond_hopper_moe_takes_our_gemm_only_to_keep_the_host_from_waiting(arch, ours):
    world = absent_world(arch)
    call_moe(world, algorithm="auto")
    kernels = {launch.kernel.__name__ for launch, _ in world.loaded.values()}
    assert (any("grouped" in kernel for kernel in kernels)) == ours
    assert _suits_torch(world._launcher, torch.float16, is_trained=False, may_wait=True) == (arch != "sm_90")
