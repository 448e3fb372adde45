"""Calls made from the samples that each operation declares, with what they must give."""

import inspect

import torch

from tests.support import exact
from tilewire.ops.op import OPS, Spec


def draw(world, name, index, dtype=torch.bfloat16, seed=0):
    """This rank's keyword arguments, on the CPU, and the results that the operation's reference gives."""
    op = OPS[name]
    sample, parameters = op.samples(world.size)[index], inspect.signature(op.reference).parameters
    own, for_reference = dict(sample), dict(sample)
    for input_name in sample.keys() & op.input_names:
        # Sums stay below 256, which even bf16 holds exactly, in any order.
        spec = sample[input_name] if isinstance(sample[input_name], Spec) else (sample[input_name], dtype)
        everyones = exact(world, *spec, name, input_name, seed, largest=1)
        differs_by_rank = "Sequence" in str(parameters[input_name].annotation)
        own[input_name] = everyones[world.rank if differs_by_rank else 0]
        for_reference[input_name] = everyones if differs_by_rank else everyones[0]
    if "rank" in parameters:
        for_reference["rank"] = world.rank
    return own, as_tuple(op.reference(**for_reference))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def on_device(world, arguments, place=lambda x: x):
    return {name: place(x.to(world.device)) if torch.is_tensor(x) else x for name, x in arguments.items()}


def assert_matches(got, wanted, case):
    """Whole numbers must be exact. Anything else, such as a norm, may differ by one rounding."""
    for ours, theirs in zip(as_tuple(got), wanted, strict=True):
        exactly = {"rtol": 0, "atol": 0} if torch.equal(theirs, theirs.round()) else {}
        torch.testing.assert_close(ours.cpu(), theirs, **exactly, msg=lambda text: f"{case}: {text}")
