"""Swap data with a partner through two buffers, and no barrier: `python examples/double_buffering.py`.

Each launch writes one of the partner's two inboxes. That inbox was last read two launches ago, and the
partner's signal of the last launch shows that it has finished that one. So "ready" also means "consumed".
"""

import torch
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def add_partner(x, inboxes, flag, peers, N: tl.constexpr):
    partner, i = tw.size(peers) - 1 - tw.rank(peers), tl.arange(0, N)
    turn = tw.launch_count(peers)  # tw.epoch also counts `advance`, and would always pick the same inbox
    inbox = inboxes + (turn & 1) * N
    tw.put(inbox + i, x + i, partner, peers)
    tw.signal(flag, turn, partner, peers)
    tw.wait(flag, turn, peers)
    tl.store(x + i, tl.load(x + i) + tl.load(inbox + i))


@triton.jit
def advance(x, peers, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(x + i, tl.load(x + i) + tw.rank(peers))


def double_buffering(world, steps=5):
    inboxes, flag = world.empty(2, 128), world.zeros(1, dtype=torch.int32)
    x = torch.zeros(128, device=world.device)
    for _ in range(steps):
        world.launch(advance, (1,), x, world.peers, N=128)
        world.launch(add_partner, (1,), x, inboxes, flag, world.peers, N=128)
    wanted = (2**steps - 1) * (world.size - 1)
    assert x.eq(wanted).all()
    return f"rank {world.rank} holds {wanted} after {steps} steps"


def main():
    print(*tw.spawn(double_buffering, ranks=2), sep="\n")


if __name__ == "__main__":
    main()
