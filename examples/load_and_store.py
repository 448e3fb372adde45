"""Read and write another rank's memory: `python examples/load_and_store.py`.

Each rank loads its left-hand neighbour's vector, doubles it, and stores it on its right-hand neighbour.
"""

import torch
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def left_to_right(source, target, count, peers, BLOCK: tl.constexpr):
    me, ranks = tw.rank(peers), tw.size(peers)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(tw.remote(source, (me + ranks - 1) % ranks, peers) + i, mask=i < count)
    tl.store(tw.remote(target, (me + 1) % ranks, peers) + i, 2 * values, mask=i < count)


def load_and_store(world, count=4000):
    # When a factory returns, the tensor is filled on every rank.
    source = world.arange(world.rank * count, (world.rank + 1) * count, dtype=torch.float32)
    target = world.zeros(count)
    world.launch(left_to_right, (triton.cdiv(count, 1024),), source, target, count, world.peers, BLOCK=1024)
    world.barrier()  # the neighbour's stores have landed

    origin = (world.rank - 2) % world.size
    assert torch.equal(target.cpu(), 2.0 * torch.arange(origin * count, (origin + 1) * count))
    return f"rank {world.rank} holds twice the vector of rank {origin}"


def main():
    print(*tw.spawn(load_and_store, ranks=3), sep="\n")


if __name__ == "__main__":
    main()
