import pytest
import torch


def seed_by_rank(world):
    torch.manual_seed(world.rank + 1)


@pytest.fixture
def run(ranks):
    """`run(fn, *args)` on two ranks. The tests here share a world and their sizes, and so their kernels."""
    ranks(2).run(seed_by_rank)  # as in a new world, whatever an earlier test has drawn
    return lambda fn, *args: ranks(2).run(fn, *args)
