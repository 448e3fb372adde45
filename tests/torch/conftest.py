import gc

import pytest
import torch

from tests.conftest import TEST_WORLD
from tilewire.runtime.bootstrap.spawn import Ranks
from tilewire.runtime.settings import make_settings


@pytest.fixture(scope="session")
def pair(ranks, mode):
    """Two ranks. On a CPU other files' worlds never displace them, as their imports take seconds."""
    kept = []

    def get():
        if mode != "cpu":
            return ranks(2)
        if not (kept and kept[0].alive):
            kept[:] = [Ranks(2, make_settings(mode=mode, **TEST_WORLD))]
        return kept[0]

    yield get
    for running in kept:
        running.close()


def prepare(world):
    torch.manual_seed(world.rank + 1)  # as in a new world, whatever an earlier test has drawn
    gc.collect()
    gc.freeze()  # or each full collection would go through all of transformers and the compiler


@pytest.fixture
def run_on(request, pair, ranks, mode):
    """`run_on(size)(fn, *args)`."""

    def get(size):
        if mode == "split" and request.node.get_closest_marker("processes"):
            return ranks(size, mode="gpu")
        return pair() if size == 2 else ranks(size)

    get(2).run(prepare)
    return lambda size: lambda fn, *args: get(size).run(fn, *args)


@pytest.fixture
def run(run_on):
    """`run(fn, *args)` on two ranks. The tests here share a world and their sizes, and so their kernels."""
    return run_on(2)


@pytest.fixture
def run_compiled(pair, ranks, mode):
    """Ranks are processes here, because torch patches its own globals while it compiles."""
    return (ranks(2, mode="gpu") if mode == "split" else pair()).run
