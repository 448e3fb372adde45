import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewire as tw
from tilewire.runtime.memory.allocator import Allocator
from tilewire.runtime.regions import ALIGNMENT, aligned


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5000)), max_size=60))
def test_the_allocator_against_a_map_of_its_blocks(moves):
    start, stop = 1024, 1024 + 64 * ALIGNMENT
    allocator, live = Allocator(start, stop), {}
    for release, number in moves:
        if release and live:
            offset = sorted(live)[number % len(live)]
            allocator.release(offset)
            del live[offset]
            continue
        edges = [start, *(edge for at in sorted(live) for edge in (at, at + live[at])), stop]
        holes = [b - a for a, b in zip(edges[::2], edges[1::2], strict=True)]
        assert min(holes) >= 0, "blocks overlap"
        assert (allocator.free, allocator.largest_hole) == (sum(holes), max(holes))
        offset, needed = allocator.allocate(number), aligned(max(number, 1))
        assert (offset is None) == (needed > max(holes))
        if offset is not None:
            assert offset % ALIGNMENT == 0
            live[offset] = needed
    for offset in live:
        allocator.release(offset)
    assert allocator.largest_hole == stop - start


def factories(world):
    like = torch.ones(2, 3, 4, 5, dtype=torch.float16).to(memory_format=torch.channels_last)
    for name, args, options in [
        ("zeros", (2, 3), {}),
        ("zeros", ((2, 3),), {"dtype": torch.int8}),
        ("zeros", (0, 3), {}),
        ("ones", ((),), {"dtype": torch.bfloat16}),
        ("ones", (3,), {"requires_grad": True}),
        ("full", ((2, 2), world.rank), {}),
        ("full", ((3,), True), {}),
        ("arange", (5,), {}),
        ("arange", (1, 2, 0.25), {}),
        ("arange", (3, 3), {}),
        ("linspace", (0, 1, 5), {}),
        ("zeros_like", (like,), {}),
        ("zeros_like", (like,), {"dtype": torch.int64}),
    ]:
        got, wanted = getattr(world, name)(*args, **options), getattr(torch, name)(*args, **options)
        torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, check_stride=True)
        assert (got.device, got.requires_grad, got.is_leaf) == (world.device, wanted.requires_grad, True)
        assert got.numel() == 0 or world._launcher.heap_offset(got) is not None

    assert (world.empty(2, 3).shape, world.empty_like(like).stride()) == ((2, 3), like.stride())
    for name, args in [
        ("rand", (100,)),
        ("randn", (10, 10)),
        ("randint", (3, 9, (100,))),
        ("randint", (9, (5,))),
    ]:
        first, second = (torch.Generator(world.device).manual_seed(world.rank) for _ in range(2))
        wanted = getattr(torch, name)(*args, generator=second, device=world.device)
        torch.testing.assert_close(getattr(world, name)(*args, generator=first), wanted, rtol=0, atol=0)

    with pytest.raises(ValueError, match=r"allocates on.*'meta'"):
        world.zeros(3, device="meta")
    with pytest.raises(RuntimeError, match=r"(?i)negative"):
        world.zeros(-3)


@pytest.mark.parametrize("link", ["device", "host"])
def test_factories_match_torch(ranks, link):
    ranks(2, link=link).run(factories)


def churn(world):
    """Each rank keeps a view of a block for a different, random number of rounds."""
    delays, kept, offsets = random.Random(world.rank), [], []
    for turn in range(10_000):
        block = world.empty(100_000 + turn % 7 * 50_000, dtype=torch.uint8)
        offsets.append(world._launcher.heap_offset(block))
        kept = [(until, view) for until, view in kept if until > turn] + [
            (turn + delays.randrange(9), block[1:])
        ]
    return offsets


@pytest.mark.slow
def test_ten_thousand_rounds_fit_and_stay_symmetric(ranks):
    first, second = ranks(2).run(churn)
    assert first == second


def kept_by_one_rank(world):
    block = world.zeros(10 << 20, dtype=torch.uint8)
    view = block[5:] if world.rank == 1 else None
    del block
    with pytest.raises(tw.HeapExhausted, match=r"asks for 10,485,760 bytes.*6,291,456 free.*raise heap_size"):
        world.empty(10 << 20, dtype=torch.uint8)
    cycle = [view]
    cycle.append(cycle)
    del view, cycle
    return world.ones(16 << 20, dtype=torch.uint8)[-1].item()


def test_memory_returns_only_when_every_rank_has_dropped_every_view(ranks):
    assert ranks(2).run(kept_by_one_rank) == [1, 1]


def filled_everywhere(world):
    tensor = world.full((1 << 20,), world.rank + 1, dtype=torch.uint8)
    seen = [world._launcher.on_peer(tensor, peer)[-1].item() for peer in range(world.size)]
    world.barrier()
    return seen


def test_a_tensor_is_filled_on_every_rank_on_return(ranks):
    assert ranks(3).run(filled_everywhere) == [[1, 2, 3]] * 3
