"""The examples check their own results. Here they run, under the race checker where there is one."""

import importlib
import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tilewire as tw
from examples import halo_exchange, iris_program, profile_overlap
from tests.iris.assembly import accesses, assemble, ptxas_log

KERNEL_EXAMPLES = [
    "load_and_store",
    "message_passing",
    "atomics",
    "fused_gemm",
    "halo_exchange",
    "double_buffering",
    "flash_decode",
]


def example(name):
    return getattr(importlib.import_module(f"examples.{name}"), name)


@pytest.mark.parametrize("name", [*KERNEL_EXAMPLES, pytest.param("train_experts", marks=pytest.mark.slow)])
def test_kernel_example_is_right_and_free_of_races(ranks, mode, name):
    lines = ranks(3 if mode == "cpu" else 2, check=mode == "cpu").run(example(name))
    assert [line.split()[1] for line in lines] == [str(rank) for rank in range(len(lines))]


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("name", [*KERNEL_EXAMPLES, "train_experts", "profile_overlap"])
def test_main_prints_a_line_for_each_rank(name, capsys):
    importlib.import_module(f"examples.{name}").main()
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert (first.split()[1][0], second.split()[1][0]) == ("0", "1")


def run_file(world, path, name):
    return runpy.run_path(path)[name](world)


@pytest.mark.cpu
@pytest.mark.parametrize("edge", ["ready", "consumed"])
def test_halo_exchange_races_without_either_edge(ranks, tmp_path, edge):
    lines = Path(halo_exchange.__file__).read_text().splitlines(keepends=True)
    mutant = tmp_path / "mutant.py"
    mutant.write_text("".join(line for line in lines if f"tw.wait({edge}" not in line))
    with pytest.raises(tw.RaceError):
        ranks(3, check=True).run(run_file, str(mutant), "halo_exchange")


def test_profile_has_both_sides_of_the_overlap(ranks, mode, tmp_path):
    ranks(2, check=mode == "cpu").run(profile_overlap.profile_overlap, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    wanted = {"tilewire_gemm", "tilewire_all_reduce"} if mode == "gpu" else {"multiply", "reduce"}
    assert wanted <= {event.get("name") for event in events}


def run_iris_program(world, init_method):
    simulated = str(int(world.mode == "cpu"))
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", IRIS_SIMULATION=simulated, TILEWIRE_CHECK="1"):
        iris_program.iris_program(world.rank, world.size, init_method)


def test_iris_program(mode, tmp_path, capfd):
    # Ranks of its own, as the context's world stays open; and processes, as a process group needs them.
    mode = "cpu" if mode == "cpu" else "gpu"
    tw.spawn(run_iris_program, 2, args=(f"file://{tmp_path}/store",), mode=mode, heap_size=1 << 20)
    assert "[Iris] [0/2] received the vector of rank 1" in capfd.readouterr().err


class Launched(Exception):
    """Carries an example's first kernel, compiled for sm_90."""


def first_kernel(name):
    def launch(kernel, grid, *args, **kwargs):
        raise Launched(assemble(kernel, *args, **kwargs))

    world = SimpleNamespace(rank=1, size=4, device="cpu", has_atomics=True, launch=launch)
    world.peers = torch.zeros(1, dtype=torch.int64)
    world.zeros, world.empty, world.arange = torch.zeros, torch.empty, torch.arange
    with pytest.raises(Launched) as launched:
        example(name)(world)
    return launched.value.args[0]


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["load_and_store", "message_passing", "halo_exchange", "fused_gemm"])
def test_data_is_stored_128_bits_at_a_time(name):
    ptx = first_kernel(name)
    # Single 64-bit words are the barrier's count and a fault's report.
    assert {store for store in accesses(ptx, "st.global") if store != "st.global.b64"} == {"st.global.v4.b32"}
    if name == "fused_gemm":
        assert "wgmma.mma_async" in ptx
        assert "serialized" not in ptxas_log(ptx)


@pytest.mark.cpu
def test_atomics_reach_the_whole_system():
    atomics = accesses(first_kernel("atomics"), "atom.", "red.")
    assert atomics and all(".sys." in atomic for atomic in atomics)


@pytest.mark.cpu
def test_iris_program_compiles():
    data, flags, bases = torch.zeros(4), torch.zeros(4, dtype=torch.int32), torch.zeros(2, dtype=torch.int64)
    ptx = assemble(iris_program.send_and_receive, data, data, data, flags, 1, 0, bases, 1024)
    assert accesses(ptx, "st.global") == {"st.global.v4.b32"}
    assert [".sys." in atomic for atomic in accesses(ptx, "atom")] == [True, True]
