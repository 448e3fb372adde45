"""Send data and then a signal, with no host barrier: `python examples/message_passing.py`.

A message travels from rank 0 to the last rank, and each adds 1 to it. Every block has its own flag, so a
rank forwards the first block while later ones are still on their way.
"""

import torch
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def relay(message, arrived, peers, BLOCK: tl.constexpr):
    me, block = tw.rank(peers), tl.program_id(0)
    i = block * BLOCK + tl.arange(0, BLOCK)
    if me > 0:
        tw.wait(arrived + block, tw.epoch(peers), peers)
    if me + 1 < tw.size(peers):
        tl.store(tw.remote(message, me + 1, peers) + i, tl.load(message + i) + 1)
        tw.signal(arrived + block, tw.epoch(peers), me + 1, peers)  # whoever sees it also sees the store


def message_passing(world, blocks=4):
    message, arrived = world.zeros(blocks * 1024), world.zeros(blocks, dtype=torch.int32)
    original = torch.arange(1.0, len(message) + 1)
    if world.rank == 0:
        message.copy_(original)
    world.launch(relay, (blocks,), message, arrived, world.peers, BLOCK=1024)

    assert torch.equal(message.cpu(), original + world.rank)
    return f"rank {world.rank} has the message after {world.rank} hops"


def main():
    print(*tw.spawn(message_passing, ranks=3), sep="\n")


if __name__ == "__main__":
    main()
