"""Mapping the heaps of processes on a GPU."""

import gc
import os
import tempfile
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import tilewire as tw
from tests.cluster.launching import job_folder, torchrun
from tilewire.runtime.device.gpu import GpuDevice

on_nvidia = pytest.mark.skipif(bool(torch.version.hip), reason="torch maps the heaps on AMD")


def test_gpus_without_peer_access_are_told_of_the_host_link(monkeypatch):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda own, peer: peer != 3)
    device = SimpleNamespace(_index=0, _control=SimpleNamespace(rank=0))
    GpuDevice._require_peer_access(device, {1: 1, 2: None})
    with pytest.raises(tw.TilewireError, match=r"""no peer access to rank 2's; use link="host\""""):
        GpuDevice._require_peer_access(device, {1: 1, 2: 3})


def sum_of_ranks(world):
    return tw.all_reduce(torch.tensor([world.rank], device=world.device), world).item()


def some_ranks_and_then_all(init):
    rank = int(os.environ["RANK"])
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=job_folder(), prefix="x" * 120)
    dist.init_process_group("gloo")
    pair = dist.new_group([0, 1])
    if rank < 2:
        with init(group=pair) as world:
            assert sum_of_ranks(world) == 1
    with init() as world:
        return sum_of_ranks(world)


def torchs_backend_is_still_open(init):
    """torch refuses to change it after its first allocation."""
    if symm_mem.is_nvshmem_available():
        symm_mem.set_backend("NVSHMEM")
    with init() as world:
        return sum_of_ranks(world)


def is_mapped(address):
    from cuda.bindings import driver

    status, _ = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address
    )
    return status == driver.CUresult.CUDA_SUCCESS


def a_tensor_keeps_only_its_own_heap(init):
    with init() as world:
        kept, heaps = world.ones(4), [heap.data_ptr() for heap in world._device.heaps]
    gc.collect()
    while_kept = [rank for rank, heap in enumerate(heaps) if is_mapped(heap)]
    total = kept.sum().item()
    del kept
    return while_kept, total, any(map(is_mapped, heaps))


def too_large_a_heap(init):
    init(heap_size=1 << 40)


@pytest.fixture(scope="module")
def job(mode, tmp_path_factory):
    scenarios = [
        some_ranks_and_then_all,
        torchs_backend_is_still_open,
        a_tensor_keeps_only_its_own_heap,
        too_large_a_heap,
    ]
    return torchrun(scenarios, mode, tmp_path_factory.mktemp("job"), nodes=1, ranks_per_node=3)


@pytest.mark.gpu
@on_nvidia
@pytest.mark.parametrize("scenario", [some_ranks_and_then_all, torchs_backend_is_still_open])
def test_a_world_starts_whatever_came_before(job, scenario):
    assert job.values(scenario, range(3)) == [3] * 3


@pytest.mark.gpu
@on_nvidia
def test_a_heap_is_unmapped_with_its_last_tensor(job):
    assert job.values(a_tensor_keeps_only_its_own_heap, range(3)) == [([rank], 4, False) for rank in range(3)]


@pytest.mark.gpu
@on_nvidia
def test_a_heap_that_does_not_fit_says_so(job):
    assert all("lower heap_size" in error for error in job.errors(too_large_a_heap, range(3)))
