"""The benchmarks' own kernels, compiled for GPUs that are not there."""

import re

import pytest
import torch

from tests.compiling import TARGETS, absent_world, compile_loaded
from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.options import Options
from tilewire.runtime.measure.timer import Stopwatch

pytestmark = pytest.mark.cpu

TRANSFERS = ["gemm-all-scatter-independent", "gemm-all-reduce-independent"]
ACCESSES = ["load", "store", "atomic-add", "atomic-xchg"]


def compiled(workload, arch, *, traced=False, **options):
    """The one kernel that a workload launches at its default size."""
    world = absent_world(arch, 8, traced=traced)
    vars(world).update(rank=0, size=8, mode="cpu", link="device", has_atomics=True, device="meta")
    vars(world).update(
        _device=world._launcher.device,
        empty=lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"),
    )
    options = Options(workload, num_ranks=8, mode="gpu", only_comm=workload in TRANSFERS, **options)
    (subject,) = WORKLOADS[workload].load()(options, world).subjects().values()
    subject(Stopwatch(world))
    (kernel,) = compile_loaded(world)
    return kernel


@pytest.mark.slow
@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch != "sm_90"])
def test_every_kernel_compiles(arch):
    for workload in [*TRANSFERS, *ACCESSES, "latency"]:
        assert compiled(workload, arch).asm["cubin" if arch.startswith("sm_") else "hsaco"]


@pytest.mark.parametrize("workload", [*TRANSFERS, "load", "store"])
def test_data_moves_128_bits_at_a_time(workload):
    ptx = compiled(workload, "sm_90").asm["ptx"]
    assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)
    assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", ptx)
    assert not re.search(r"(ld|st)\.global\.b16", ptx)


@pytest.mark.parametrize(("workload", "n_comm"), [(TRANSFERS[0], 8 * 17), (TRANSFERS[1], 17)])
def test_unaligned_rows_move_one_element_at_a_time(workload, n_comm):
    kernel = compiled(workload, "sm_90", n_comm=n_comm, BLK_M=16, distribution=1)
    assert "st.global.b16" in kernel.asm["ptx"]
    assert "st.global.v4" not in kernel.asm["ptx"]


@pytest.mark.parametrize(("workload", "instruction"), [("atomic-add", "add"), ("atomic-xchg", "exch")])
def test_atomics_have_system_scope(workload, instruction):
    atomics = re.findall(r"(?:atom|red)\.global\S*", compiled(workload, "sm_90").asm["ptx"])
    assert atomics
    assert all(".sys" in atomic and instruction in atomic for atomic in atomics)


def test_a_round_trip_releases_and_acquires():
    ptx = compiled("latency", "sm_90").asm["ptx"]
    assert "st.release.sys" in ptx
    assert "ld.acquire.sys" in ptx


def test_spans_compile_to_nothing_unless_a_trace_is_on():
    assert "globaltimer" not in compiled("store", "sm_90").asm["ptx"]
    assert "globaltimer" in compiled("store", "sm_90", traced=True).asm["ptx"]
