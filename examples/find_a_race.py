"""Find a race that gives right answers almost every time: `python examples/find_a_race.py`.

Each rank passes a vector to its right-hand neighbour, round after round. The signal says that the data
is ready, but without the barrier nothing says that the last round's data has been read.
"""

import torch
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def pass_right(out, inbox, flag, peers, N: tl.constexpr, CAREFUL: tl.constexpr):
    right = (tw.rank(peers) + 1) % tw.size(peers)
    i = tl.arange(0, N)
    if CAREFUL:
        tw.barrier(peers)  # every rank is done with the last round's inbox
    tl.store(tw.remote(inbox, right, peers) + i, 100 * tw.epoch(peers) + tw.rank(peers))
    tw.signal(flag, tw.epoch(peers), right, peers)
    tw.wait(flag, tw.epoch(peers), peers)
    tl.store(out + i, tl.load(inbox + i))


def three_rounds(world, careful):
    inbox, flag = world.zeros(128), world.zeros(1, dtype=torch.int32)
    out = torch.empty(128)
    for _ in range(3):
        world.launch(pass_right, (1,), out, inbox, flag, world.peers, N=128, CAREFUL=careful)
    return out[0].item()


def find_a_race():
    """Returns the checker's report on the careless kernel, after showing that the careful one is clean."""
    assert tw.spawn(three_rounds, ranks=2, args=(True,), check=True) == [301, 300]
    try:
        tw.spawn(three_rounds, ranks=2, args=(False,), check=True)
    except tw.RaceError as report:
        return str(report)
    raise AssertionError("the checker missed the race")


def main():
    print(find_a_race())


if __name__ == "__main__":
    main()
