"""Accesses out of bounds, and atomics that a link cannot do, are errors, with or without the checker."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw

pytestmark = pytest.mark.cpu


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
        ((3,), r"byte 40 of argument `x` \(allocation.* on rank 1, whose storage has 40 bytes"),
        ((1 << 40,), "beyond the heap"),
        ((0, 2), "rank 2, which does not exist: the ranks are 0 to 1"),
        ((0, -1), "rank -1, which does not exist"),
        ((0, 1, False), "not symmetric"),
    ],
)
def test_an_illegal_access_is_reported_with_its_line(ranks, args, words):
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
def test_a_pointer_that_was_cast_or_chosen_is_checked_too(ranks, form):
    assert ranks(2).run(peek_through, form) == [[1] * 4] * 2
    strays = {(0, 2): "rank 2, which does not", (0, 1, False): "not symmetric"}
    strays[(1 << 56,)] = "outside any" if form == "an integer" else "argument `(x|out)`"
    for args, words in strays.items():
        with pytest.raises(tw.RaceError, match=rf"(?s){words}.*program 0 of peek, reads"):
            ranks(2).run(peek_through, form, *args)


def poke_freed(world):
    x = world.zeros(1024)
    kept = world.zeros(1)
    distance = (x.data_ptr() + 2048 - kept.data_ptr()) // 4
    del x
    world.zeros(1)
    peek[(1,)](torch.zeros(8), kept, distance, 1 - world.rank, world.peers, "an integer")


def test_freed_memory_is_off_limits(ranks):
    with pytest.raises(tw.RaceError, match="heap, outside any live allocation: the one before, allocation"):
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


@triton.jit
def overrun(x, peers, HOW: tl.constexpr, WHERE: tl.constexpr, END: tl.constexpr):
    """Goes through the 64 elements before element `END` of `x`."""
    peer, i = (tw.rank(peers) + 1) % tw.size(peers), END - 64 + tl.arange(0, 64)
    if WHERE == "remote":
        x = tw.remote(x, peer, peers)
    if HOW == "load":
        tl.load(x + i)
    elif HOW == "scalar":
        tl.store(x + END - 1, 1)
    elif HOW == "bytes":
        tl.store(x.to(tl.pointer_type(tl.int8)) + 4 * i + 3, 1)
    elif HOW == "reshaped":
        tl.store(tl.where(i[:, None] % 2 == 0, x + i[:, None], x).trans() + i[None, :] % 2 * i[None, :], 1)
    elif HOW == "atomic":
        tl.atomic_add(x + i, 1, scope="sys")
    elif HOW == "compare and swap":
        tl.atomic_cas(x + END - 1, 0, 1, scope="sys")
    elif HOW == "descriptor load":
        tl.make_tensor_descriptor(x, [END], [1], [64]).load([END // 4 * 4 - 60])
    elif HOW == "descriptor store":
        tl.make_tensor_descriptor(x, [END], [1], [64]).store([END // 4 * 4 - 60], i)
    elif HOW == "descriptor add":
        tl.make_tensor_descriptor(x, [END], [1], [64]).atomic_add([END // 4 * 4 - 60], i)
    else:
        tl.store(x + i, 1)


WAYS = ["load", "store", "scalar", "bytes", "reshaped", "atomic", "compare and swap"]
WAYS += ["descriptor load", "descriptor store", "descriptor add"]


def overruns(world, where):
    """Each way's error, one element past the end. The neighbour starts right there, and must not change."""
    if where == "ordinary":
        x, neighbour = map(torch.from_numpy, np.split(torch.zeros(256, dtype=torch.int32).numpy(), 2))
    else:
        x, neighbour = world.zeros(128, dtype=torch.int32), world.zeros(128, dtype=torch.int32)
    assert neighbour.data_ptr() == x.data_ptr() + 512
    errors = []
    # A fault would end the world, and each way would need another.
    with mock.patch.object(world._device.memory, "_on_fault"):
        for how in WAYS if world.rank == 0 else []:
            overrun[(1,)](x, world.peers, how, where, 128)
            with pytest.raises(tw.RaceError) as error:
                overrun[(1,)](x, world.peers, how, where, 129)
            errors.append(str(error.value))
    world.barrier()
    assert not neighbour.any()
    return errors


@pytest.mark.parametrize("check", [False, True])
def test_one_element_past_a_tensor_names_the_line_and_the_tensor(check):
    for where, errors in tw.spawn(every_overrun, 2, mode="cpu", check=check)[0].items():
        tensor = r"int32, shape \(128,\)" if where == "ordinary" else r"allocation \d+, zeros\(\(128,\).*"
        rank = {"ordinary": "", "local": " on rank 0", "remote": " on rank 1"}[where]
        place = rf"byte 51[25] of argument `x` \({tensor}\){rank}, whose storage has 512 bytes"
        assert len(errors) == len(WAYS)
        for error in errors:
            assert re.match(rf"(?s)out-of-bounds access to {place}.*of overrun.*py:\d+: tl\.", error)


def every_overrun(world):
    return {where: overruns(world, where) for where in ("ordinary", "local", "remote")}


@triton.jit
def read(out, pointers, offset):
    tl.store(out, tl.load(pointers[1] + offset))


def test_a_view_reaches_all_of_its_storage_and_no_more(interpreted):
    out, x = torch.zeros(1), torch.arange(10.0)
    for offset in -4, 5:
        read[(1,)](out, (out, x[4:6]), offset)
        assert out.item() == 4 + offset
    for tensor, offset, byte in (x[4:6], -5, -4), (x[4:6], 6, 40), (torch.empty(0), 0, 0):
        with pytest.raises(tw.RaceError, match=rf"byte {byte} of argument `pointers\[1\]`"):
            read[(1,)](out, (out, tensor), offset)


@triton.jit
def read_both(out, a, b, table, last, HOW: tl.constexpr):
    i = tl.arange(0, 2)
    if HOW == "table":
        pointers = tl.load(table + i).to(a.dtype)
    elif HOW == "table or argument":
        pointers = tl.where(i == 0, a, tl.load(table + 1).to(a.dtype))
    elif HOW == "join":
        pointers = tl.join(a, b)
    elif HOW == "cat":
        pointers = tl.cat(a + tl.arange(0, 1), b + tl.arange(0, 1), can_reorder=True)
    elif HOW == "scalar choice":
        pointers = tl.where(i == 0, tl.where(last < 0, b, a), tl.where(last < 0, a, b))
    else:
        pointers = tl.where(i == 0, a, b)
    tl.store(out + i, tl.load(pointers + last))


@pytest.mark.filterwarnings("ignore:tl.cat")
@pytest.mark.parametrize("how", ["table", "table or argument", "join", "cat", "scalar choice", "choice"])
def test_one_block_may_point_into_several_tensors(interpreted, how):
    out, a, b = torch.zeros(2), torch.arange(5.0), 10 + torch.arange(4.0)
    table = torch.tensor([a.data_ptr(), b.data_ptr()])
    read_both[(1,)](out, a, b, table, 3, how)
    assert out.tolist() == [3, 13]
    if "table" not in how:
        with pytest.raises(tw.RaceError, match="byte 16 of argument `b`"):
            read_both[(1,)](out, a, b, table, 4, how)


@triton.jit
def touch(flag, peer, peers, HOW: tl.constexpr):
    theirs = tw.remote(flag, peer, peers)
    if HOW == "add":
        tl.atomic_add(theirs, 1, sem="relaxed", scope="sys")
    elif HOW == "add through an integer":
        tl.atomic_add(theirs.to(tl.int64).to(flag.dtype), 1, scope="sys")
    elif HOW == "compare and swap":
        tl.atomic_cas(theirs, 0, 1, scope="sys")
    elif HOW == "descriptor":
        tl.make_tensor_descriptor(theirs, [4], [1], [4]).atomic_add([0], tl.full((4,), 1, tl.int32))
    elif HOW == "poll":
        tl.atomic_add(theirs, 0, sem="acquire", scope="sys")
    else:
        tw.signal(flag, 5, peer, peers)


def touch_rank_0(world, *ways):
    flag = world.zeros(4, dtype=torch.int32)
    if ways[world.rank]:
        touch[(1,)](flag, 0, world.peers, ways[world.rank])
    world.barrier()
    return flag[0].item()


@pytest.mark.parametrize("check", [False, True])
def test_a_link_without_atomics_refuses_remote_ones(ranks, check):
    assert ranks(2, link="host", check=check).run(touch_rank_0, "add", "poll") == [1, 0]
    for how in "add", "add through an integer", "compare and swap", "descriptor":
        words = r"(?s)read-modify-write on byte 0 of rank 0's.*without atomics.*rank 1.*py:\d+: tl\."
        with pytest.raises(tw.RaceError, match=words):
            ranks(2, link="host", check=check).run(touch_rank_0, None, how)


def test_without_atomics_an_update_at_home_races_with_a_peers_signal(ranks):
    assert ranks(2, check=True).run(touch_rank_0, "add", "signal")[0] in (5, 6)
    with pytest.raises(tw.RaceError, match="can undo another rank's store"):
        ranks(2, link="host", check=True).run(touch_rank_0, "add", "signal")
