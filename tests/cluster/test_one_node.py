"""`tw.init` under torchrun, on one machine."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import tilewire as tw
from tests.cluster.launching import die, job_folder, torchrun
from tests.torch.models import BATCH, MLP_PLAN, TOKENS, WIDTH, Mlp, assert_close, random
from tests.torch.test_layers import whole_gradients, with_twin
from tilewire.runtime.control.watchdog import _is_running


def sum_of_ranks(world):
    return tw.all_reduce(torch.full((WIDTH,), float(os.environ["RANK"]), device=world.device), world)[
        0
    ].item()


def both_links(init):
    seen = []
    for link in ("device", "host"):
        with init(link=link) as world:
            seen.append((world.link, world.rank, world.size, world.node is world, sum_of_ranks(world)))
    return seen, dist.is_initialized()


def split_mode(init):
    init(mode="split")


def start_torch_distributed(init):
    device = "cpu" if init.keywords["mode"] == "cpu" else "cuda"
    torch.zeros(1, device=device)  # a mesh then keeps the device that tw.init chose
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    return dist.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))


def state_of_torch_distributed():
    groups = dist.distributed_c10d._world.pg_names
    return {name: group._get_sequence_number_for_group() for group, name in groups.items()}


def train_tensor_within_data_parallel(world, replicas):
    model, sharded = with_twin(world, Mlp(), MLP_PLAN, False)
    x = random(world, 2, BATCH, TOKENS, WIDTH)
    model(x).square().sum().backward()
    sharded(x[replicas.rank()]).square().sum().backward()
    for parameter in sharded.parameters():
        dist.all_reduce(parameter.grad.to_local(), group=replicas)
    gradients = whole_gradients(sharded)
    for name, parameter in model.named_parameters():
        assert_close(gradients[name], parameter.grad, name)


def callers_groups(init):
    mesh = start_torch_distributed(init)
    before = state_of_torch_distributed()
    with pytest.raises(ValueError, match="one-dimensional DeviceMesh"):
        init(group=mesh)
    with init() as whole, init(group=mesh["tp"]) as tensor, init(group=mesh.get_group("dp")) as data:
        x = torch.full((WIDTH,), float(whole.rank), device=whole.device)
        works = [tw.all_reduce(x, world, async_op=True) for world in (whole, tensor, data)]
        sums = [work.wait()[0].item() for work in reversed(works)]
        assert state_of_torch_distributed() == before
        train_tensor_within_data_parallel(tensor, mesh.get_group("dp"))
    dist.all_reduce(x)
    sums.append(x[0].item())
    dist.destroy_process_group()
    return sums


def one_raises(init):
    with init() as world:
        if world.rank == 1:
            raise KeyError("no such sample")
        world.barrier()


def fault_is_caught(init):
    fault_is_caught.log = (job_folder() / f"log.{os.environ['RANK']}").open("w")
    fault_is_caught.log.write("whole")
    with pytest.raises(tw.MismatchError), init() as world:
        world.zeros(1 + world.rank)
    return "carried on"


def one_is_killed(init):
    world = init()
    sum_of_ranks(world)
    world.barrier()
    if world.rank == 1:
        die(job_folder())
    sum_of_ranks(world)
    world.barrier()


@pytest.fixture(scope="module")
def job(mode, tmp_path_factory):
    scenarios = [both_links, split_mode, callers_groups, fault_is_caught]
    return torchrun(scenarios, mode, tmp_path_factory.mktemp("job"), nodes=1, ranks_per_node=4)


@pytest.fixture(scope="module")
def doomed_job(mode, tmp_path_factory):
    return torchrun(
        [one_raises, one_is_killed], mode, tmp_path_factory.mktemp("job"), nodes=1, ranks_per_node=2
    )


def test_both_links_work_without_a_process_group(job):
    assert job.values(both_links) == [
        ([("device", rank, 4, True, 6), ("host", rank, 4, True, 6)], False) for rank in range(4)
    ]


def test_split_mode_is_refused(job):
    assert all("ValueError: tw.init cannot use mode='split'" in error for error in job.errors(split_mode))


def test_worlds_of_the_callers_groups_run_together_and_leave_them_as_they_were(job):
    assert job.values(callers_groups) == [[2, 1, 6, 6], [4, 1, 6, 6], [2, 5, 6, 6], [4, 5, 6, 6]]


def test_a_job_that_caught_a_fault_does_not_report_success(job):
    assert job.values(fault_is_caught) == ["carried on"] * 4
    assert job.exit_codes == [1] and "tilewire: MismatchError: ranks allocate differently" in job.output
    assert [path.read_text() for path in job.folder.glob("log.*")] == ["whole"] * 4


def run_on_alone(init):
    """Both ranks exit with their world open, and rank 0 first."""
    world = init()
    shared = world.full((1,), world.rank + 5.0)
    if world.rank == 0:
        (job_folder() / "pid").write_text(str(os.getpid()))
    world.barrier()
    while world.rank == 1 and _is_running(int((job_folder() / "pid").read_text())):
        time.sleep(0.05)
    time.sleep(world.rank)  # for the watchdog to take it for dead
    return world._launcher.on_peer(shared, 0).item()


def all_ask_too_much(init):
    with pytest.raises(tw.HeapExhausted), init() as world:
        try:
            world.empty(1 << 30)
        finally:
            time.sleep(0.2 * world.rank)


@pytest.mark.slow
def test_ranks_recover_from_errors_of_their_own_and_exit_without_waiting(mode, tmp_path):
    """An exit's status may be a failure, which the launcher must see."""
    job = torchrun([all_ask_too_much, run_on_alone], mode, tmp_path, nodes=1, ranks_per_node=2)
    assert job.values(all_ask_too_much, range(2)) == [None] * 2
    assert job.values(run_on_alone, range(2)) == [5, 5] and job.exit_codes == [0]


@pytest.mark.slow
def test_a_rank_that_raises_ends_the_others(doomed_job):
    assert doomed_job.errors(one_raises, range(2)) == [
        "RankFailure: rank 1 raised KeyError: 'no such sample'",
        "KeyError: 'no such sample'",
    ]


@pytest.mark.slow
def test_a_rank_that_is_killed_ends_the_others(doomed_job):
    (survivor,) = doomed_job.outcomes(one_is_killed, [0])
    assert isinstance(survivor.error, tw.RankFailure) and "rank 1 (process" in str(survivor.error)
    assert survivor.ended - float((doomed_job.folder / "death").read_text()) < 5
    assert doomed_job.exit_codes == [1]
