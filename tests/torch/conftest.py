import pytest


@pytest.fixture
def run(ranks):
    """`run(fn, *args)` on two ranks. The tests here share a world and their sizes, and so their kernels."""
    return lambda fn, *args: ranks(2).run(fn, *args)
