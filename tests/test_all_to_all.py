"""All-to-all between any two dimensions, and with uneven slices."""

import random

import pytest
import torch

import tilewire as tw
from tests.support import assert_same_bits, on_heap, poisoned
from tests.test_faults import is_poisoned, provoke

TYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64]


def exchange(world, shape, dims, scatter, gather, dtype=torch.float32):
    """This rank's input and result. Rank s cuts its input by `scatter[s]`, and its length is `gather[s]`."""
    (scatter_dim, gather_dim), generator, inputs = dims, torch.Generator().manual_seed(0), []
    for sizes, length in zip(scatter, gather, strict=True):
        own = [*shape]
        own[gather_dim], own[scatter_dim] = length, sum(sizes)
        inputs.append(torch.randint(100, own, generator=generator).to(dtype))
    slices = [x.split(sizes, scatter_dim)[world.rank] for x, sizes in zip(inputs, scatter, strict=True)]
    options = {"scatter_dim": scatter_dim, "gather_dim": gather_dim, "scatter_sizes": scatter[world.rank]}
    options["gather_sizes"] = [part.shape[gather_dim] for part in slices]
    return inputs[world.rank].to(world.device), torch.cat(slices, gather_dim), options


def random_exchanges(world, seed, uneven, turns=10):
    shared, ranks = random.Random(seed), range(world.size)

    def lengths():
        return (
            [shared.choice([0, 1, 2, 5, 8]) for _ in ranks] if uneven else [shared.randint(1, 4)] * world.size
        )

    for turn in range(turns):
        shape = [shared.randint(1, 3), shared.choice([3, 8]), shared.choice([3, 8, 64])]
        dims = shared.randrange(3), shared.randrange(3)
        scatter = [lengths() for _ in ranks] if uneven and dims[0] == dims[1] else [lengths()] * world.size
        x, wanted, options = exchange(world, shape, dims, scatter, lengths(), shared.choice(TYPES))
        if not uneven:
            options = {"scatter_dim": dims[0] - 3, "gather_dim": dims[1]}
            x = on_heap(world, x) if turn % 2 else x
        out = poisoned(world, wanted)
        assert_same_bits(tw.all_to_all(x, world, out=out, **options), wanted, (turn, x.shape, options))


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("size", [3, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 4))])
def test_any_two_dimensions(ranks, size, uneven):
    ranks(size).run(random_exchanges, size, uneven)


def many_rounds(world):
    """The long slice is one that rank 2 knows nothing of, and rank 2 has nothing to send."""
    x, wanted, options = exchange(world, (0, 9), (0, 0), [[1, 1500, 0], [3, 0, 2], [0, 0, 0]], [0] * 3)
    assert_same_bits(tw.all_to_all(x, world, **options), wanted)
    x, wanted, options = exchange(world, (2, 0, 0, 8), (1, 2), [[2] * 3] * 3, [150] * 3)
    for sizes in ({}, {"scatter_sizes": [2] * 3}):
        own = x.clone()
        tw.all_to_all(own, world, scatter_dim=1, gather_dim=2, out=own.view(wanted.shape), **sizes)
        assert_same_bits(own.view(wanted.shape), wanted)


def test_slices_longer_than_the_workspace_and_in_place(ranks, mode):
    ranks(3, check=mode == "cpu" and tw.Check(seed=1), workspace_size=1 << 16).run(many_rounds)


def gradients(world):
    for dims, scatter, gather, left_out in [
        ((0, 0), [[1, 3], [0, 2]], [0, 0], None),
        ((0, 0), [[1, 3]] * 2, [0, 0], "gather_sizes"),
        ((1, 0), [[2, 2]] * 2, [1, 4], "scatter_sizes"),
    ]:
        x, _, options = exchange(world, (2, 3), dims, scatter, gather)
        options.pop(left_out, None)
        y = tw.all_to_all(x.requires_grad_(), world, **options)
        assert_same_bits(*torch.autograd.grad(y, x, y.detach()), x)


def test_a_gradient_returns_to_where_its_value_came_from(ranks):
    ranks(2).run(gradients)


def bad_sizes(world):
    x = torch.ones(4, 3, device=world.device)
    for error, message, options in [
        (TypeError, "scatter_sizes must be a list of integers", {"scatter_sizes": x[0, :2]}),
        (ValueError, "scatter_sizes must be 2 lengths", {"scatter_sizes": [4]}),
        (ValueError, "none negative", {"scatter_sizes": [5, -1]}),
        (ValueError, r"must add up to dimension 0 of \(4, 3\)", {"scatter_sizes": [1, 2]}),
        (ValueError, "is 1, but this rank's own slice", {"gather_sizes": [1, 1]}),
        (ValueError, "has no dimension 2", {"gather_dim": 2}),
        (ValueError, "use one of 'auto', 'pairwise'", {"scatter_sizes": [1, 3], "algorithm": "one_shot"}),
    ]:
        with pytest.raises(error, match=message):
            tw.all_to_all(x, world, **options)
    gather_sizes = [[2, 3], [2, 2]][world.rank]
    result, message = provoke(world, lambda: tw.all_to_all(x, world, gather_sizes=gather_sizes))
    return is_poisoned(result), message


def test_wrong_sizes_are_named_and_give_no_plausible_data(ranks):
    for spoiled, message in ranks(2).run(bad_sizes):
        assert spoiled and "rank r's gather_sizes[s] must be rank s's scatter_sizes[r]" in message
