"""`tilewire selftest`: that it passes on a sound machine, and fails on one that is not."""

import getpass
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.cluster.launching import free_port
from tests.compiling import EVERY_ALGORITHM, absent_world, call, compiling_for
from tests.test_launchers import srun
from tilewire import cli, interpreter
from tilewire.bench import nccl
from tilewire.selftest import PLANTS, STEPS, Options, order, run_step, setting, speed
from tilewire.selftest.anonymity import anonymous
from tilewire.selftest.loading import load_ahead
from tilewire.selftest.step import require_working

pytestmark = pytest.mark.cpu

OPTIONS = Options(2, "cpu", "device", order_seconds=0.1, time_limit=60)


def selftest(folder, *words):
    status = cli.main(["selftest", "--mode", "cpu", "--output_file", str(folder / "report.json"), *words])
    return status, json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_a_cpu_passes_all_that_it_can_run(tmp_path, capsys):
    status, report = selftest(tmp_path, "--order_seconds", "0.1", "--time_limit", "120")
    steps, shown = report["steps"], capsys.readouterr()
    wanted = {name: "not run" if step.needs_gpu else "passed" for name, step in STEPS.items()}
    assert {name: step["status"] for name, step in steps.items()} == wanted, shown.out
    assert (status, report["format"], report["version"]) == (0, "selftest", 1)
    assert "9 passed, 8 not run" in shown.out
    assert (
        "[7/17] algorithms\n    passed ({seconds:.1f} s): {summary}\n".format(**steps["algorithms"])
        in shown.err
    )
    rounds = steps["order"]["details"]["rounds"]
    assert rounds.keys() == {*order.PATTERNS, "copy engine", "packets"} and all(rounds.values())
    assert set(steps["algorithms"]["details"]["algorithms"]) == {": ".join(pair) for pair in EVERY_ALGORITHM}


@pytest.mark.parametrize(
    ("plant", "limit", "finding"),
    [
        ("early-signal", "60", "pushed: rank 0 read 2048 stale words"),
        ("wrong-sum", "60", ": 1 of "),
        ("hang", "2", "did not end within 2 s"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, capsys, plant, limit, finding):
    step = PLANTS[plant]
    status, report = selftest(tmp_path, "-r", "2", "--only", step, "--plant", plant, "--time_limit", limit)
    assert (status, report["steps"][step]["status"]) == (1, "failed")
    assert finding in report["steps"][step]["summary"] and "Remedy:" in capsys.readouterr().out


def test_a_crash_names_its_rank():
    others = set(multiprocessing.active_children())

    def kill_a_rank():
        while len(started := set(multiprocessing.active_children()) - others) < 2:
            time.sleep(0.05)
        max(started, key=lambda process: process._identity).kill()

    killer = threading.Thread(target=kill_a_rank)
    killer.start()
    outcome = run_step("late-rank", Options(**vars(OPTIONS) | {"plant": "hang"}))
    killer.join()
    assert (outcome.status, outcome.summary) == ("failed", "rank 1 was killed: Killed")


def test_a_test_that_runs_nothing_does_not_pass(tmp_path):
    assert selftest(tmp_path, "--only", "rates")[0] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-r", "1"], "at least 2"),
        (["--plant", "hang", "--only", "order"], "late-rank"),
        (["--output_file", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_input_is_refused_at_once(capsys, words, message):
    assert cli.main(["selftest", *words]) == 1
    assert message in capsys.readouterr().err


def test_messages_lose_the_names_of_hosts_and_users(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "u123")
    message = "u123 on gpu7 (gpu7.lab.example, 192.0.2.1) lost [gpu8]:80 in /home/u123/a.py, at (5, 24)"
    assert (
        anonymous(message)
        == "<hidden> on <hidden> (<hidden>, <hidden>) lost [<hidden>]:80 in .../a.py, at (5, 24)"
    )


@pytest.mark.slow
def test_under_a_launcher_rank_0_reports_and_every_rank_fails(tmp_path):
    command = [sys.executable, "-m", "tilewire", "selftest", "--mode", "cpu", "--time_limit", "120"]
    command += [
        "--only",
        "setting",
        "algorithms",
        "--plant",
        "wrong-sum",
        "--output_file",
        tmp_path / "r.json",
    ]
    common = os.environ | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    tasks = [
        subprocess.Popen(command, env=common | srun(r), stdout=subprocess.PIPE, text=True) for r in range(2)
    ]
    first, second = (task.communicate()[0] for task in tasks)
    assert "1 passed, 1 failed" in first and not second and [task.returncode for task in tasks] == [1, 1]
    assert (
        "values are wrong" in json.loads((tmp_path / "r.json").read_text())["steps"]["algorithms"]["summary"]
    )


def steps_for_gpus(world):
    steps = [setting.pinned_memory, speed.rates, speed.gemm, speed.auto, speed.over_nccl]
    nccl.join(world, "gloo")
    with mock.patch.object(speed, "nccl_group", lambda world: dist.group.WORLD):
        details = [step(world, OPTIONS).details for step in steps]
    nccl.leave()
    return details


@pytest.mark.slow
def test_the_steps_for_gpus_run_under_the_interpreter(ranks):
    _, rates, gemm, auto, over_nccl = ranks(2).run(steps_for_gpus)[0]
    assert all(rates[name]["bandwidth_gb_s"] > 0 for name in ("load", "store", "all-load", "all-store"))
    assert gemm["ms"].keys() == {"vendor", "ours"}
    assert auto["ms"]["matmul_reduce_scatter"].keys() > {"auto", "unfused", "sequential"}
    assert all(times.keys() == {"auto", "NCCL"} for times in over_nccl["ms"].values())


def load_for_auto(world):
    device = world._launcher.device
    with (
        mock.patch.object(device, "compiles", True),
        mock.patch.object(device, "load", wraps=device.load) as load,
        mock.patch.object(triton.knobs.compilation, "listener"),
        interpreter.record_launches() as launched,
    ):
        load_ahead(world, speed._candidates)
    require_working(world, "after loading")
    return load.call_count, launched


def test_loading_ahead_launches_nothing(ranks):
    assert all(loads and not launched for loads, launched in ranks(2).run(load_for_auto))


def test_processes_each_compile_a_share_first(monkeypatch):
    monkeypatch.setattr(triton.knobs.compilation, "listener", None)

    def make_calls(world):
        for algorithm in ("one_shot", "two_shot", "ring", "low_latency"):
            call(world, "all_reduce", algorithm)

    def loaded_by(rank):
        world, stages = absent_world("sm_90", 2), []
        vars(world).update(rank=rank, mode="gpu", barrier=lambda: stages.append({*world.loaded}))
        load_ahead(world, make_calls)
        make_calls(world)
        assert stages[1] == {*world.loaded}
        return stages

    (first, everything), (second, _) = map(loaded_by, range(2))
    assert len(first) == len(second) == 2 and first | second == everything


def test_a_loss_of_over_a_tenth_is_slow():
    assert not speed._verdict({"x": {"auto": 1.09, "a": 1, "b": 2}}).is_slow
    assert speed._verdict({"x": {"auto": 1, "a": 2}, "y": {"auto": 1.2, "a": 1}}).is_slow


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.other_targets)])
def test_its_kernels_compile(arch):
    box, peers = torch.empty(16, 64, dtype=torch.int32), torch.empty(1, dtype=torch.int16)
    with compiling_for(arch):
        kernels = [setting.tilewire_answer_host.warmup(peers, grid=(1,))]
        for pattern in order.PATTERNS.values():
            descriptor = TensorDescriptor.from_tensor(box, [16, 64]) if pattern.by_descriptor else None
            args = (box, descriptor, box, box, 0, 1, 1, peers, *pattern, False)
            kernels.append(order.tilewire_pass_messages.warmup(*args, grid=(1,)))
    assert all(kernel.kernel for kernel in kernels)
