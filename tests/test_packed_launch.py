"""A launch on packed arguments, held against Triton's ordinary launch."""

import inspect

import pytest
import torch

import tilewire as tw
from tests.compiling import EVERY_ALGORITHM
from tests.samples import as_tuple, draw, on_device
from tests.support import assert_same_bits, forget_calls
from tilewire.runtime.device.packed import PackedLaunch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(torch.version.hip), reason="NVIDIA only"),
]


def refuse(*args):
    raise AssertionError("the packed launch fell back on the ordinary one")


def both_ways(world, name, algorithm):
    def call(seed):
        arguments = on_device(world, draw(world, name, 0, seed=seed)[0])
        return as_tuple(getattr(tw, name)(**arguments, world=world, algorithm=algorithm))

    forget_calls(world)
    kept = call(0)  # so that the next call's tensors lie elsewhere
    ((_, plan, *_),) = world._launcher.plans.values()
    launches = [action for action in map(inspect.unwrap, plan.actions) if isinstance(action, PackedLaunch)]
    assert len(launches) == len(plan.kernels) > 0
    ordinary = [launch._ordinary for launch in launches]
    for launch in launches:
        launch._ordinary = refuse
    packed = call(1)
    for launch, fallback in zip(launches, ordinary, strict=True):
        launch._ordinary, launch._usable = fallback, False
    for got, wanted, earlier in zip(packed, call(1), kept, strict=True):
        assert_same_bits(got, wanted)
        assert not torch.equal(got, earlier)
    forget_calls(world)


@pytest.mark.parametrize(("name", "algorithm"), EVERY_ALGORITHM)
def test_a_packed_launch_does_what_the_ordinary_one_does(ranks, name, algorithm):
    ranks(2).run(both_ways, name, algorithm)
