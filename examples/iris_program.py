"""An Iris program, with one import changed: `python examples/iris_program.py`.

Each rank puts a vector on the next one and raises a flag there, then spins on its own flag.
"""

import tempfile

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from tilewire import iris  # was: import iris


@triton.jit
def send_and_receive(source, inbox, out, flags, rank, peer, heap_bases, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    i = block * BLOCK + tl.arange(0, BLOCK)
    iris.put(source + i, inbox + i, rank, peer, heap_bases)
    iris.atomic_xchg(flags + block, 1, rank, peer, heap_bases, sem="release")
    while iris.atomic_cas(flags + block, 1, 0, rank, rank, heap_bases, sem="acquire") != 1:
        pass
    tl.store(out + i, tl.load(inbox + i))


def iris_program(rank, ranks, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=ranks)
    ctx = iris.iris(1 << 20)
    source = ctx.full((4, 1024), rank + 1.0, device="cuda")
    inbox, out, flags = ctx.zeros_like(source), ctx.zeros_like(source), ctx.zeros(4, dtype=torch.int32)
    send_and_receive[(4,)](source, inbox, out, flags, rank, (rank + 1) % ranks, ctx.get_heap_bases(), 1024)
    ctx.barrier()

    sender = (rank - 1) % ranks
    assert torch.equal(out.cpu(), torch.full((4, 1024), sender + 1.0))
    ctx.info(f"received the vector of rank {sender}")
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(iris_program, args=(2, f"file://{folder}/store"), nprocs=2)


if __name__ == "__main__":
    main()
