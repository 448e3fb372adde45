import atexit
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tilewire import cli


def identify(world, tensor):
    return world.rank, world.size, world.mode, world.link, world.arange(4)[1:] + tensor.to(world.device)


@pytest.mark.parametrize("size", [1, 5, 6, 7])
def test_results_come_back_in_rank_order(mode, size):
    results = tw.spawn(identify, size, args=(torch.tensor(10),), mode=mode, heap_size=1 << 20)
    assert [result[:4] for result in results] == [(rank, size, mode, "device") for rank in range(size)]
    assert all(torch.equal(result[4], torch.tensor([11, 12, 13])) for result in results)


def exposure(world):
    """What another user could reach: sockets that listen, and shared memory."""
    links = {}
    for fd in Path("/proc/self/fd").iterdir():
        if fd.exists():
            links[str(fd.readlink())] = fd.stat().st_mode & 0o777
    tables = [Path(f"/proc/self/net/{name}") for name in ("tcp", "tcp6")]
    sockets = [
        line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]
    ]
    listening = [fields[1] for fields in sockets if fields[3] == "0A" and f"socket:[{fields[9]}]" in links]
    listening += [
        line
        for line in Path("/proc/self/net/unix").read_text().splitlines()
        if "@tilewire" in line and f"socket:[{line.split()[6]}]" in links
    ]
    in_dev_shm = [link for link in links if link.startswith("/dev/shm")]
    return listening, in_dev_shm, {mode for link, mode in links.items() if "memfd:tilewire" in link}


def test_a_job_listens_nowhere_and_keeps_its_memory_private_and_out_of_dev_shm(ranks):
    assert ranks(2, link="host").run(exposure) == [([], [], {0o600})] * 2


def environment(world):
    return os.environ["TILEWIRE_TEST_VALUE"]


def test_ranks_see_the_environment_as_it_is_now(mode, monkeypatch):
    for value in ["first", "second"]:
        monkeypatch.setenv("TILEWIRE_TEST_VALUE", value)
        assert tw.spawn(environment, 1, mode=mode, heap_size=1 << 20) == [value]


def draw(world):
    own = torch.rand(2, device=world.device)
    return [*world.randn(2).tolist(), *own.tolist(), torch.rand(1).item(), np.random.rand(), random.random()]


def test_every_rank_of_every_spawn_draws_its_own_numbers(mode):
    drawn = [x for _ in range(2) for rank in tw.spawn(draw, 2, mode=mode, heap_size=1 << 20) for x in rank]
    assert len(set(drawn)) == len(drawn)


SEEDED_ON_IMPORT = """
import torch, tilewire as tw
torch.manual_seed(7)
def draw(world):
    return torch.rand(1).item()
if __name__ == "__main__":
    assert tw.spawn(draw, 2, mode="cpu") == [draw(None)] * 2
"""


@pytest.mark.slow
@pytest.mark.cpu
def test_a_seed_at_the_top_of_the_script_holds_on_every_rank(tmp_path):
    (tmp_path / "script.py").write_text(SEEDED_ON_IMPORT)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


_left_open = []


def save_later(world, folder, seconds):
    def save():
        time.sleep(seconds)
        (folder / "thread").write_text("whole")

    threading.Thread(target=save).start()
    atexit.register((folder / "atexit").write_text, "whole")
    _left_open.append((folder / "buffered").open("w"))
    _left_open[-1].write("whole")


@pytest.mark.parametrize("seconds", [0.5, pytest.param(11, marks=pytest.mark.slow)])
def test_a_rank_ends_as_a_program_does_and_loses_nothing(mode, tmp_path, seconds):
    tw.spawn(save_later, 1, args=(tmp_path, seconds), mode=mode, heap_size=1 << 20)
    saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert saved == dict.fromkeys(["thread", "atexit", "buffered"], "whole")


def log_and_differ(world, folder):
    _left_open.append((folder / str(world.rank)).open("w"))
    _left_open[-1].write("whole")
    world.barrier()
    if world.rank:
        threading.Event().wait()  # so that the parent is still waiting when rank 0 ends
    world._control.fail(tw.MismatchError("they differ"))
    world.barrier()


def test_a_fault_is_reported_once_and_loses_no_file(mode, tmp_path, capfd):
    with pytest.raises(tw.MismatchError, match="they differ"):
        tw.spawn(log_and_differ, 2, args=(tmp_path,), mode=mode, heap_size=1 << 20)
    assert "they differ" not in capfd.readouterr().err
    assert mode == "split" or (tmp_path / "0").read_text() == "whole"


def die_while_saving(world):
    threading.Thread(target=lambda: (threading.main_thread().join(), os._exit(3))).start()


def test_a_rank_that_dies_after_returning_is_a_failure(mode):
    with pytest.raises(tw.RankFailure, match="with status 3"):
        tw.spawn(die_while_saving, 1, mode=mode, heap_size=1 << 20)


def use_after_close(world):
    kept = world.ones(4)
    world.close()
    world.close()
    for use in [world.barrier, lambda: world.zeros(1), lambda: tw.all_reduce(kept, world)]:
        with pytest.raises(tw.TilewireError, match=r"closed; make a new one"):
            use()
    return kept.sum().item()


def test_a_closed_world_says_so_and_its_tensors_stay_valid(mode):
    assert tw.spawn(use_after_close, 2, mode=mode, heap_size=1 << 20) == [4, 4]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"ranks": 0}, ValueError, "ranks must be from 1 to 32; got 0"),
        ({"ranks": 2.5}, TypeError, "ranks must be an integer; got 2.5"),
        ({"mode": "tpu"}, ValueError, "mode must be one of 'auto', 'gpu', 'split', 'cpu'; got 'tpu'"),
        ({"link": "nvlink"}, ValueError, "link must be one of 'device', 'host'; got 'nvlink'"),
        ({"heap_size": -1}, ValueError, "heap_size must be at least 1; got -1"),
        ({"timeout": 0}, ValueError, "timeout must be a positive, finite number of seconds; got 0"),
        ({"args": torch.ones(2)}, TypeError, r"args must be a tuple of arguments, such as \(x,\)"),
        ({"heap_size": 1 << 60}, tw.TilewireError, "bytes of shared memory .*; lower heap_size"),
        ({"args": [threading.Lock()]}, TypeError, r"cannot send <function environment .*'_thread.lock'"),
    ],
)
def test_bad_options_are_quoted(options, kind, message):
    with pytest.raises(kind, match=message):
        tw.spawn(**{"fn": environment, "ranks": 1, "mode": "cpu", **options})


@triton.jit
def note_rank(out, peers):
    tl.store(out, tw.rank(peers))


def misuse(world):
    out = world.zeros(1)
    for kind, message, call in [
        (TypeError, r"a tuple, such as \(4,\)", lambda: world.launch(note_rank, 4, out, world.peers)),
        (TypeError, "without its grid", lambda: world.launch(note_rank[(1,)], out, world.peers)),
        (TypeError, "give it world.peers", lambda: world.launch(note_rank, (1,), out, world)),
        (TypeError, "cannot take a list", lambda: world.launch(note_rank, (1,), [0], world.peers)),
        (TypeError, "world must be a tw.World", lambda: tw.do_bench(world, world.barrier)),
        (TypeError, "full_state_dict", lambda: pickle.dumps(world)),
        (ValueError, "only strided", lambda: world.zeros(4, layout=torch.sparse_coo)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    world.launch(note_rank, (1,), out, world.peers)
    return out.item()


@pytest.mark.cpu
def test_a_misused_world_names_the_mistake_and_stays_usable(ranks):
    assert ranks(2).run(misuse) == [0, 1]


@pytest.mark.slow
@pytest.mark.cpu
def test_a_script_without_a_guard_is_told_so(tmp_path):
    program = "import tilewire as tw\ndef main(world): pass\ntw.spawn(main, 1, mode='cpu')"
    (script := tmp_path / "unguarded.py").write_text(program)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1
    assert 'only under `if __name__ == "__main__":`' in done.stderr.splitlines()[-1]


def test_importing_tilewire_loads_neither_torch_nor_triton():
    program = "import sys, tilewire; tilewire.WaitTimeout; print({'torch', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_info_starts_a_world_in_each_mode_and_says_why_one_cannot(capsys):
    assert cli.main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    verdicts = {tuple(line.split()[:2]): line for line in lines if line.startswith("mode=")}
    assert torch.__version__ in lines[1] and len(verdicts) == 6
    assert "usable, with atomics; 2 ranks passed the peer test" in verdicts["mode=cpu", "link=device"]
    assert "usable, without atomics" in verdicts["mode=cpu", "link=host"]
    on_gpu = "passed the peer test" if torch.cuda.is_available() else "not usable: mode='gpu' needs a GPU"
    assert on_gpu in verdicts["mode=gpu", "link=device"]
