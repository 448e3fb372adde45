"""A GEMM whose tiles a second stream sends to every rank, written for Iris on two of AMD's cards."""

import sys

import iris
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import triton
import triton.language as tl
from examples.common.checking import assert_product
from iris.device.utils import read_realtime

SIZE, BLOCK = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def multiply(a, b, c, ready, stamps, rank):
    tile = tl.program_id(0)
    tl.assume(tile > 0)  # false, as in Iris, but nothing below depends on it
    rows, inner = tile * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE)
    columns = rank * (SIZE // 2) + tl.arange(0, SIZE // 2)
    product = tl.dot(tl.load(a + rows[:, None] * SIZE + inner), tl.load(b + inner[:, None] * SIZE + columns))
    tl.store(c + rows[:, None] * SIZE + columns, product, cache_modifier=".wt")
    tl.store(stamps + tile, read_realtime())
    tl.debug_barrier()
    tl.atomic_xchg(ready + tile, 1, sem="release")


@triton.jit
def send(c, ready, rank, heap_bases, ACQUIRE: tl.constexpr):
    tile = tl.program_id(0)
    while tl.load(ready + tile, cache_modifier=".cv", volatile=True) != 1:
        pass
    if ACQUIRE:
        tl.atomic_add(ready + tile, 0, sem="acquire")
    rows, columns = tile * BLOCK + tl.arange(0, BLOCK), rank * (SIZE // 2) + tl.arange(0, SIZE // 2)
    part = c + rows[:, None] * SIZE + columns
    iris.put(part, part, rank, 1 - rank, heap_bases)


def work(rank, meeting, acquire):
    device = torch.device(f"cuda:{rank}")
    dist.init_process_group("nccl", init_method=meeting, world_size=2, rank=rank, device_id=device)
    ctx = iris.iris(1 << 24)
    sms = torch.cuda.get_device_properties(rank).multi_processor_count
    assert ctx.get_cu_count() == iris.hip.get_cu_count() == sms > 2
    for card in 0, iris.get_device_id_for_rank(rank):
        iris.hip.set_device(card)
        assert torch.cuda.current_device() == iris.hip.get_device_id() == card
    assert card == ctx.get_device_id()
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, (64, 64)).half().to(device) for _ in range(2))
    c, ready = (
        ctx.zeros(64, 64, dtype=torch.half, device="cuda"),
        ctx.zeros(4, dtype=torch.int32, device=device),
    )
    stamps = torch.zeros(4, dtype=torch.int64, device="cuda")
    gemm_stream, comm_stream = torch.cuda.Stream(), torch.cuda.Stream(device=rank)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    ctx.barrier()

    torch.cuda.nvtx.range_push("overlap")
    with torch.cuda.stream(gemm_stream):
        start.record()
        kernel = multiply[(4,)](
            a, b, c, ready, stamps, rank, waves_per_eu=0, matrix_instr_nonkdim=16, kpack=1
        )
        end.record()
    with torch.cuda.stream(comm_stream):
        send[(4,)](c, ready, rank, ctx.get_heap_bases(), acquire)
    torch.cuda.nvtx.range_pop()
    torch.cuda.synchronize()
    dist.barrier()  # only this orders the peer's stores before the reads below

    assert_product(a, b, c)
    assert start.elapsed_time(end) > 0 and stamps.min() > 0 and kernel.n_regs >= 0 and kernel.n_spills == 0
    assert isinstance(kernel.asm["amdgcn"], str)
    print(f"rank {rank} has the product", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(work, args=(f"file://{sys.argv[1]}/store", "--no-acquire" not in sys.argv), nprocs=2)
