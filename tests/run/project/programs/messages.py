"""Rank 0 stores to rank 1, which then reads. The argument names what comes between them."""

import sys

import torch
import torch.distributed as dist
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def greet(inbox, peers):
    tl.store(tw.remote(inbox, 1, peers), 7.0)


dist.init_process_group("nccl")
world, token = tw.init(mode="gpu", heap_size=1 << 20), torch.zeros(1, device="cuda")
between = {
    "all_reduce": lambda: dist.all_reduce(token),
    "broadcast": lambda: dist.broadcast(token, 0),
    "reduce": lambda: dist.reduce(token, 1),
    "send": lambda: dist.recv(token, 0) if world.rank else dist.send(token, 1),
    "broadcast_backwards": lambda: dist.broadcast(token, 1),
}
for name in sys.argv[1:]:
    inbox = world.zeros(1, device="cuda")
    if world.rank == 0:
        greet[(1,)](inbox, world.peers)
    between[name]()
    if world.rank == 1:
        inbox.item()
    world.barrier()
    if world.rank == 1:
        print(name, inbox.item(), flush=True)
world.close()
