"""`tw.init` under srun and mpirun, whose variables the tests set themselves."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import tilewire as tw
from tests.cluster.launching import free_port
from tilewire._launchers import launched, launched_as_rank
from tilewire.runtime import choose_gpu
from tilewire.runtime.bootstrap.init import _warn_of_containers
from tilewire.runtime.settings import setting_variables

pytestmark = pytest.mark.cpu

ROOTLESS = ["unshare", "--user", "--map-current-user"]


def srun(rank=1, size=2, **more):
    step = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": size, "STEP_NUM_NODES": 1, "JOB_ID": 7}
    return {f"SLURM_{name}": str(value) for name, value in (step | more).items()}


def mpirun(rank=1, size=2, **more):
    job = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": size, "LOCAL_SIZE": size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in (job | more).items()}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (srun(), ("srun", 1, 2, 1, "127.0.0.1")),
        (
            srun(9, 16, LOCALID=1, STEP_NUM_NODES=2, STEP_NODELIST="gpu[03-04,9],b1"),
            ("srun", 9, 16, 1, "gpu03"),
        ),
        (srun(STEP_NUM_NODES=4, STEP_NODELIST="r[1,2]n[7-8]"), ("srun", 1, 2, 1, "r1n7")),
        (srun(STEP_NUM_NODES=2, STEP_NODELIST="a-1,b[2-3]"), ("srun", 1, 2, 1, "a-1")),
        (srun() | {"MASTER_ADDR": "first"}, ("srun", 1, 2, 1, "first")),
        (srun() | mpirun(3, 4), ("mpirun", 3, 4, 3, "127.0.0.1")),
        (
            srun() | {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "a", "MASTER_PORT": "1"},
            ("torchrun", 5, 8, None, "a"),
        ),
    ],
)
def test_the_innermost_launcher_places_a_rank(variables, wanted):
    with setting_variables(variables):
        assert launched()[:5] == wanted


def test_the_ranks_of_a_step_agree_on_a_port_that_the_next_step_leaves_alone():
    def port(**options):
        with setting_variables(srun(**options)):
            return launched().port

    assert port(rank=0, STEP_ID=0) == port(rank=1, STEP_ID=0) != port(rank=0, STEP_ID=1)


@pytest.mark.parametrize("variables", [{"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, srun(0, 1), mpirun(0, 1)])
def test_a_batch_script_or_a_lone_task_starts_its_own_ranks(variables):
    with setting_variables(variables):
        assert launched_as_rank() is None


@pytest.mark.parametrize(
    ("variables", "message"),
    [(mpirun(LOCAL_SIZE=1), "set MASTER_ADDR"), (srun(PROCID="x"), "SLURM_PROCID must be")],
)
def test_what_a_launcher_leaves_out_is_named(variables, message):
    with setting_variables(variables), pytest.raises(ValueError, match=message):
        tw.init(mode="cpu")


def test_variables_are_put_back(monkeypatch):
    monkeypatch.setenv("KEPT", "user's")
    with setting_variables({"KEPT": "1", "ADDED": "1"}):
        assert os.environ["KEPT"] == os.environ["ADDED"] == "1"
    assert os.environ["KEPT"] == "user's" and "ADDED" not in os.environ


@pytest.mark.parametrize(
    ("current", "has_context", "visible", "wanted"),
    [(0, False, 8, 4), (0, True, 8, 0), (6, False, 8, 6), (0, False, 1, 0)],
)
def test_a_rank_keeps_the_gpu_that_the_caller_chose(monkeypatch, current, has_context, visible, wanted):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: has_context, raising=False)
    with setting_variables(srun(13, 16, LOCALID=4)):
        assert choose_gpu(13) == wanted


@pytest.mark.filterwarnings("error")
def test_a_pid_namespace_for_each_rank_gets_a_warning():
    _warn_of_containers([["boot", "a", None], ["boot", "a", None], ["other", "b", None]])
    _warn_of_containers([["boot", "a", "0"], ["boot", "b", "1"]])
    with pytest.warns(UserWarning, match="different PID or network namespaces"):
        _warn_of_containers([["boot", "a", None], ["boot", "b", None]])


SCRIPT = """
import torch, tilewire as tw
with tw.init(mode="cpu", heap_size=1 << 20) as world:
    print(world.rank, tw.all_reduce(torch.tensor([world.rank + 1]), world).item())
"""


def start_two(launcher, *prefix):
    common = os.environ | {"MASTER_PORT": str(free_port())}
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, sys.executable, "-c", SCRIPT]
    tasks = [subprocess.Popen(command, env=common | launcher(rank), **piped) for rank in range(2)]
    return [task.communicate() for task in tasks]


@pytest.mark.slow
def test_the_tasks_of_a_step_make_a_world():
    outputs = start_two(srun)
    assert [out for out, _ in outputs] == ["0 3\n", "1 3\n"], outputs


def require_user_namespaces():
    if not shutil.which("unshare") or subprocess.run([*ROOTLESS, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and a kernel that allows user namespaces")


@pytest.mark.slow
def test_ranks_in_rootless_containers_with_a_tmpdir_each_make_a_world(tmp_path):
    require_user_namespaces()

    def task(rank):
        folder = tmp_path / (str(rank) * 120)  # longer than a socket's path may be
        folder.mkdir()
        return mpirun(rank) | {"TMPDIR": str(folder), "TILEWIRE_CHECK": "1"}

    outputs = start_two(task, *ROOTLESS)
    assert [out for out, _ in outputs] == ["0 3\n", "1 3\n"], outputs


@pytest.mark.slow
def test_ranks_that_cannot_tell_who_they_are_share_nothing_and_all_say_so():
    require_user_namespaces()
    for _, errors in start_two(mpirun, "unshare", "--user"):
        assert "rank 0 did not share its memory" in errors and "user namespaces map" in errors, errors
