"""`init_process_group("tilewire")`."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tilewire.distributed  # noqa: F401
from tests.torch.models import WIDTH, Mlp, assert_close, has_nccl, process_group, random, seeded
from tilewire.ops.core import routing

pytestmark = pytest.mark.processes

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@contextmanager
def served(world, folder):
    """The names of our operations that run in the block, which has a default group of our backend."""
    names, run = [], routing.run

    def note(op, *arguments):
        names.append(op.name)
        return run(op, *arguments)

    with process_group(world, folder, "tilewire"), mock.patch.object(routing, "run", note):
        yield names


def call_collectives(world, folder):
    a, b = (random(world, 4, 6, seed=rank) for rank in range(2))
    own, rank = (a, b)[world.rank], world.rank
    with served(world, folder) as names:
        assert dist.get_backend() == "tilewire"
        dist.all_reduce(x := own.double())
        assert_close(x, a.double() + b)
        dist.reduce(x := own.clone(), 0, dist.ReduceOp.PRODUCT)
        x = x if has_nccl(world) else x.cpu()  # gloo sends only the host's memory
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        assert_close(x.to(world.device), a * b)
        sizes = [[1, 3], [2, 2]]
        received = own.new_empty(sizes[0][rank] + sizes[1][rank], 6)
        dist.all_to_all_single(received, own, [size[rank] for size in sizes], sizes[rank])
        assert_close(received, torch.cat([a.split(sizes[0])[rank], b.split(sizes[1])[rank]]))
        reduce_scatter(x := own.new_empty(2, 6).double(), own.double())
        assert_close(x, (a.double() + b).chunk(2)[rank])
        assert not names and "_world" not in vars(dist.group.WORLD)  # it has taken no memory yet

        work = dist.all_reduce(x := own.clone().T, dist.ReduceOp.MAX, async_op=True)
        work.wait()
        assert_close(x, a.maximum(b).T)
        all_gather(x := own.new_empty(2, 4, 6), own)
        assert_close(x, torch.stack([a, b]))
        reduce_scatter(x := own.new_empty(2, 6), own, dist.ReduceOp.AVG)
        assert_close(x, ((a + b) / 2).chunk(2)[rank])
        dist.broadcast(x := own.clone(), 1)
        assert_close(x, b)
        dist.all_to_all_single(x, own)
        assert_close(x, torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]]))
        with dist._coalescing_manager():
            all_gather(x := own.new_empty(2, 4, 6), own)
        assert_close(x, torch.stack([a, b]))
        return names


def test_ours_serve_what_they_can_and_another_backend_the_rest(run, tmp_path):
    wanted = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "all_gather"]
    assert run(call_collectives, tmp_path) == [wanted] * 2


def train(world, folder, how):
    model, x = seeded(world, Mlp()), random(world, 2, 4, WIDTH)
    with served(world, folder) as names:
        wrapped = how(copy.deepcopy(model))
        for _ in range(2):
            (model(x).square().mean() + wrapped(x[world.rank]).square().mean()).backward()
        for got, wanted in zip(wrapped.parameters(), model.parameters(), strict=True):
            assert_close(got.grad.full_tensor() if how is fully_shard else got.grad, wanted.grad)
        return set(names)


@pytest.mark.parametrize(
    ("how", "used"),
    [(DistributedDataParallel, {"all_reduce", "broadcast"}), (fully_shard, {"all_gather", "reduce_scatter"})],
)
def test_data_parallelism_runs_on_it(run, tmp_path, how, used):
    assert all(used <= names for names in run(train, tmp_path, how))


def use_dtensors(world, folder):
    x = random(world, 4, 6)
    with served(world, folder) as names:
        mesh = init_device_mesh(world.device.type, (1, 2), mesh_dim_names=("dp", "tp"))["tp"]
        columns = distribute_tensor(x, mesh, [Shard(1)])
        product = columns @ columns.T
        assert product.placements == (Partial(),)
        for placement in Replicate(), Shard(0):
            assert_close(product.redistribute(placements=[placement]).full_tensor(), x @ x.T)
        dcp.async_save({"x": columns}, checkpoint_id=folder / "checkpoint").result()
        dcp.load(state := {"x": torch.zeros_like(x)}, checkpoint_id=folder / "checkpoint")
        assert torch.equal(state["x"], x)
        return set(names)


def test_dtensors_and_checkpoints_run_on_it(run, tmp_path):
    assert all(
        {"all_reduce", "all_gather", "reduce_scatter"} <= names for names in run(use_dtensors, tmp_path)
    )
