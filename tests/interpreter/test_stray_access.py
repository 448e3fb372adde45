"""Remote accesses that go astray are errors, with or without the checker."""

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw

pytestmark = [pytest.mark.cpu, pytest.mark.kernels]


@triton.jit
def poke(x, offset, peer, lanes, peers):
    i = tl.arange(0, 8)
    tl.store(tw.remote(x, peer, peers).to(tl.pointer_type(tl.int32)) + offset + i, 1, mask=i < lanes)


def poke_from_rank_0(world, offset=0, peer=1, symmetric=True, lanes=8):
    x = world.zeros(10) if symmetric else torch.zeros(10)
    if world.rank == 0:
        poke[(1,)](x, offset, peer, lanes, world.peers)
    world.barrier()
    return x.count_nonzero().item()


@pytest.mark.parametrize(
    "args, words",
    [
        ((3,), "rank 1's heap, outside any live allocation: the one before, allocation"),
        ((1 << 40,), "beyond the heap"),
        ((0, 2), "rank 2, which does not exist: the ranks are 0 to 1"),
        ((0, -1), "rank -1, which does not exist"),
        ((0, 1, False), "not symmetric"),
    ],
)
def test_a_stray_access_is_reported_with_its_line(ranks, args, words):
    with pytest.raises(tw.RaceError, match=rf"(?s){words}.*program 0 of poke, writes.*py:\d+: tl.store"):
        ranks(2).run(poke_from_rank_0, *args)


@triton.jit
def peek(out, x, offset, peer, peers, FORM: tl.constexpr):
    i = tl.arange(0, 8)
    theirs = tw.remote(x, peer, peers) + offset + i
    if FORM == "an integer":
        pointers = theirs.to(tl.int64).to(x.dtype)
    elif FORM == "the first of a choice":
        pointers = tl.where(i >= 4, theirs, out + i)
    else:
        pointers = tl.where(i < 4, out + i, theirs)
    tl.store(out + i, tl.load(pointers))


def peek_through(world, form, offset=0, peer=1, symmetric=True):
    out, x = torch.zeros(8), world.ones(8) if symmetric else torch.ones(8)
    peek[(1,)](out, x, offset, peer, world.peers, form)
    return out[4:].tolist()


@pytest.mark.parametrize("form", ["an integer", "the first of a choice", "the second"])
def test_a_pointer_that_has_lost_its_type_is_checked_too(ranks, form):
    assert ranks(2).run(peek_through, form) == [[1] * 4] * 2
    strays = {(1 << 56,): "outside any", (0, 2): "rank 2, which does not", (0, 1, False): "not symmetric"}
    for args, words in strays.items():
        with pytest.raises(tw.RaceError, match=rf"(?s){words}.*program 0 of peek, reads"):
            ranks(2).run(peek_through, form, *args)


def poke_freed(world):
    x = world.zeros(1024)
    kept = world.zeros(1)
    distance = (x.data_ptr() + 2048 - kept.data_ptr()) // 4
    del x
    world.zeros(1)
    poke[(1,)](kept, distance, 1 - world.rank, 8, world.peers)


def test_freed_memory_is_off_limits(ranks):
    with pytest.raises(tw.RaceError, match="outside any live allocation"):
        ranks(2).run(poke_freed)


@triton.jit
def tell_everyone(x, peers):
    everyone = tl.arange(0, 8)
    tl.store(tw.remote(x + tw.rank(peers), everyone, peers), 1, mask=everyone < tw.size(peers))


def masked_ranks(world):
    x = world.zeros(2)
    tell_everyone[(1,)](x, world.peers)
    world.barrier()
    return x.tolist()


def test_masked_lanes_may_point_anywhere(ranks):
    assert ranks(2).run(poke_from_rank_0, 7, 1, True, 3) == [0, 3]
    assert ranks(2).run(poke_from_rank_0, 0, 9, False, 0) == [0, 0]
    assert ranks(2).run(masked_ranks) == [[1, 1], [1, 1]]
