"""GPU programs under `tilewire run`, on whichever device the tests use."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "project" / "programs"
GEMM = PROGRAMS.parent / "examples" / "gemm" / "overlapped.py"


def run(*words):
    command = [sys.executable, "-m", "tilewire", "run", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def where(mode):
    return ["--mode", "cpu" if mode == "cpu" else "gpu"]


def test_an_iris_program_for_amd_runs_and_has_no_race(mode, where, tmp_path):
    done = run(*where, *["--check"] * (mode == "cpu"), GEMM, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("has the product") == 2
    assert done.stderr.startswith("tilewire run: standing in for Iris")
    assert done.stderr.count("tilewire run:") == 1
    assert done.stderr.count("tl.assume(tile > 0)") == (mode == "cpu")


@pytest.mark.cpu
@pytest.mark.slow
def test_the_checker_finds_its_missing_acquire(tmp_path):
    done = run("--check", GEMM, tmp_path, "--no-acquire")
    assert done.returncode == 1
    assert "RaceError" in done.stderr and "iris.put(part, part" in done.stderr


@pytest.mark.slow
def test_torch_and_nccl_behave_as_on_two_cards(where):
    done = run(*where, "-r", 2, PROGRAMS / "torch_program.py", "-r", 3, "--check")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [
        f"rank {r} of 2 was given ['-r', '3', '--check']" for r in (0, 1)
    ]


@pytest.mark.cpu
@pytest.mark.slow
def test_a_message_orders_its_sender_before_its_receiver_only():
    ordering = ["all_reduce", "broadcast", "reduce", "send"]
    done = run("-r", 2, "--check", PROGRAMS / "messages.py", *ordering, "broadcast_backwards")
    assert done.stdout.splitlines() == [f"{name} 7.0" for name in ordering]
    assert done.returncode == 1 and "launch 5 of greet" in done.stderr


@pytest.mark.cpu
@pytest.mark.slow
def test_streams_are_checked_without_a_world():
    done = run("--check", PROGRAMS / "two_streams.py")
    assert (done.returncode, done.stdout) == (1, "2.0\n")
    assert "race on byte 0 of argument `x`" in done.stderr


@pytest.mark.slow
def test_the_mode_overrules_a_script_that_spawns(mode, tmp_path):
    (script := tmp_path / "spawns.py").write_text(
        "import torch, tilewire as tw\n"
        "def main(world): return world.mode, tw.all_reduce(torch.ones(1, device='cuda'), world).item()\n"
        "if __name__ == '__main__': print(tw.spawn(main, 2, mode='gpu', heap_size=1 << 20))\n"
    )
    done = run("--mode", mode, script)
    assert done.stdout == f"{[(mode, 2.0)] * 2}\n", done.stderr


@pytest.mark.cpu
@pytest.mark.slow
def test_amds_dialect_compiles_for_nvidia(tmp_path):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, PROGRAMS / "amd_kernel.py"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    evicting, cached, volatile, store = done.stdout.split()
    assert (cached, volatile, store) == ("ld.global.cg.b32", "ld.volatile.global.b32", "st.global.wt.b32")
    assert "evict_last" in evicting and ".ca." not in evicting


@pytest.mark.cpu
@pytest.mark.slow
def test_ranks_beyond_the_cards_share_them():
    done = subprocess.run([sys.executable, PROGRAMS / "few_cards.py"], capture_output=True, text=True)
    assert done.stdout == "cuda:0 cuda:1 cuda:0 cuda:1 cuda cpu\ngloo\n", done.stderr
