"""What ends a world of two nodes, and what each rank is told."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.cluster.launching import die, job_folder, torchrun
from tests.cluster.test_two_nodes import swap_with

pytestmark = pytest.mark.slow


def reduce(world, length=64):
    tw.all_reduce(torch.ones(length, device=world.device), world)


def warm_calls_differ(init):
    with init() as world:
        reduce(world, 64)
        reduce(world, 128)
        reduce(world, 64 if world.rank < 2 else 128)
        world.barrier()


def only_the_kernels_compare(init):
    """As in a graph's replay on a GPU, where the hosts neither compare calls nor wait for a verdict."""
    world = init()
    x = torch.ones(4, 16, dtype=torch.int32, device=world.device)
    for op in ("sum", "max"):
        tw.reduce_scatter(x, world, op=op)
    world.barrier()
    with (
        mock.patch.object(world._internode, "record"),
        mock.patch.object(world._control, "raise_if_failed"),
    ):
        result = tw.reduce_scatter(x, world, op="max" if world.rank >= 2 else "sum").tolist()
    with pytest.raises(tw.MismatchError) as raised, world:
        tw.reduce_scatter(x, world)
    return result, str(raised.value)


def one_node_finishes_early(init):
    with init() as world:
        if world.rank < 2:
            reduce(world)


def one_node_is_late(init):
    with init(timeout=1) as world:
        while world.rank >= 2:
            world.raise_if_failed()
            time.sleep(0.05)
        reduce(world)


def one_rank_raises(init):
    with init() as world:
        if world.rank == 3:
            raise KeyError("no such sample")
        reduce(world)


def kernel_reaches_too_far(init):
    with init() as world:
        inbox, flag = world.zeros(1, dtype=torch.int32), world.zeros(1, dtype=torch.int32)
        world.launch(swap_with, (1,), inbox, flag, world.peers, DISTANCE=2)
        world.barrier()


def routing_badly(init, expert, tokens):
    with init() as world:
        ids = torch.full(
            (tokens if world.rank == 3 else 1, 1), expert * (world.rank == 3), device=world.device
        )
        tw.dispatch(ids.float(), ids, world, experts=4, max_tokens=2)
        world.barrier()


def no_such_expert(init):
    routing_badly(init, 4, 1)


def too_many_tokens(init):
    routing_badly(init, 0, 3)


def one_node_dies(init):
    world = init()
    reduce(world)
    world.barrier()
    if world.rank == 2:
        os.kill(os.getppid(), signal.SIGKILL)  # the node's agent
    if world.rank >= 2:
        time.sleep(0.5)  # until the others wait for this node
        die(job_folder())
    reduce(world)
    world.barrier()


@pytest.fixture(scope="module")
def job(mode, tmp_path_factory):
    # What only the hosts take part in needs no GPU's time.
    on_hosts = [one_node_finishes_early, one_node_is_late, one_rank_raises] * (mode == "cpu")
    scenarios = [
        *on_hosts,
        kernel_reaches_too_far,
        warm_calls_differ,
        only_the_kernels_compare,
        no_such_expert,
        too_many_tokens,
        one_node_dies,
    ]
    return torchrun(scenarios, mode, tmp_path_factory.mktemp("job"), nodes=2, ranks_per_node=2)


def assert_all_say(errors, kind, *phrases):
    for error in errors:
        assert error.startswith(f"{kind}: ") and all(phrase in error for phrase in phrases), errors


def test_different_calls_are_a_mismatch(job):
    assert_all_say(job.errors(warm_calls_differ), "MismatchError", "all_reduce((64,)", "all_reduce((128,)")


def test_a_mismatch_poisons_the_output_without_the_hosts(job):
    for result, error in job.values(only_the_kernels_compare):
        assert result == [[-1] * 16]
        assert "nodes make different calls" in error and "op='sum'" in error and "op='max'" in error


def test_remote_to_another_node_is_an_error(job):
    assert_all_say(job.errors(kernel_reaches_too_far), "TilewireError", "not on its node", "world.node.peers")


@pytest.mark.cpu
def test_a_node_that_finishes_early_is_named(job):
    assert_all_say(
        job.errors(one_node_finishes_early), "RankFailure", "finished early", "in all_reduce((64,)"
    )


@pytest.mark.cpu
def test_a_late_node_is_a_timeout(job):
    assert_all_say(job.errors(one_node_is_late), "WaitTimeout", "waited 1 s in all_reduce((64,)")


@pytest.mark.cpu
def test_a_rank_that_raises_ends_the_other_node(job):
    errors = job.errors(one_rank_raises)
    assert_all_say(errors[:2], "RankFailure", "on node 1", "rank 1 raised KeyError: 'no such sample'")
    assert_all_say(errors[2:3], "RankFailure", "rank 1 raised KeyError")


def test_a_node_that_dies_ends_the_other_within_seconds(job):
    assert_all_say(job.errors(one_node_dies, range(2)), "RankFailure", "on node 1, with ranks 2, 3: it died")
    died = float((job.folder / "death").read_text())
    assert all(outcome.ended - died < 5 for outcome in job.outcomes(one_node_dies, range(2)))
    assert job.exit_codes == [1, -signal.SIGKILL]


def test_a_bad_routing_is_an_error_on_every_node(job):
    assert all("to expert 4; ids must be from 0 to 3" in error for error in job.errors(no_such_expert))
    assert all("rank 3 has 3 tokens to dispatch" in error for error in job.errors(too_many_tokens))


GRAPHS = []  # which live until Python shuts down, as a script's do


def raise_while_a_graph_lives(init):
    with init() as world:
        reduce(world)
        if world.mode == "cpu":
            world._internode.on_fault = threading.Event().wait  # as NCCL's abort does then
        else:
            GRAPHS.append(world.capture(lambda: reduce(world)))
        world.barrier()
        raise KeyError("no such sample")


def test_a_rank_whose_transfers_cannot_be_aborted_exits_with_the_cause(mode, tmp_path):
    job = torchrun([raise_while_a_graph_lives], mode, tmp_path, nodes=2, ranks_per_node=1)
    assert "SIGABRT" not in job.output and job.exit_codes == [1, 1], job.output
    assert "tilewire: RankFailure: rank 0 raised KeyError: 'no such sample'" in job.output
