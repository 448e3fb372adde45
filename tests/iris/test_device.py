"""The device functions, free and as methods, with their arguments in Iris's order."""

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tests.iris.assembly import accesses, assemble
from tilewire import iris

N = tl.constexpr(1024)
COUNT = 1008


@triton.jit
def move(src, dst, count, me, peer, bases, context, METHODS: tl.constexpr):
    i = tl.arange(0, N)
    mask, src, dst = i < count, src + i, dst + i
    if METHODS:
        ctx = iris.DeviceContext.initialize(context, me, 2)
        tl.store(dst, ctx.load(src, peer, mask, -1))
        ctx.store(dst + N, tl.load(src), peer, mask, ".wt", (1, N))
        ctx.get(src, dst + 2 * N, peer, mask)
        ctx.put(src, dst + 3 * N, peer, mask)
        ctx.copy(src, dst + 4 * N, peer, ctx.rank, mask)
    else:
        tl.store(dst, iris.load(src, me, peer, bases, mask, -1))
        iris.store(dst + N, tl.load(src), me, peer, bases, mask, (1, N), ".wt")
        iris.get(src, dst + 2 * N, me, peer, bases, mask)
        iris.put(src, dst + 3 * N, me, peer, bases, mask, hint=N)
        iris.copy(src, dst + 4 * N, peer, me, me, bases, mask)


@triton.jit
def update(x, old, me, peer, bases, context, METHODS: tl.constexpr):
    if METHODS:
        ctx = iris.Context.initialize(context, me, 2)
        tl.store(old + 0, ctx.atomic_add(x + 0, 6, peer))
        tl.store(old + 1, ctx.atomic_sub(x + 1, 6, peer))
        tl.store(old + 2, ctx.atomic_xchg(x + 2, 6, peer, None, "release"))
        tl.store(old + 3, ctx.atomic_xor(x + 3, 6, peer))
        tl.store(old + 4, ctx.atomic_and(x + 4, 6, peer))
        tl.store(old + 5, ctx.atomic_or(x + 5, 6, peer))
        tl.store(old + 6, ctx.atomic_min(x + 6, 6, peer))
        tl.store(old + 7, ctx.atomic_max(x + 7, 66, peer))
        tl.store(old + 8, ctx.atomic_cas(x + 8, 12, 7, peer, "relaxed"))
    else:
        tl.store(old + 0, iris.atomic_add(x + 0, 6, me, peer, bases))
        tl.store(old + 1, iris.atomic_sub(x + 1, 6, me, peer, bases))
        tl.store(old + 2, iris.atomic_xchg(x + 2, 6, me, peer, bases, None, "release"))
        tl.store(old + 3, iris.atomic_xor(x + 3, 6, me, peer, bases))
        tl.store(old + 4, iris.atomic_and(x + 4, 6, me, peer, bases))
        tl.store(old + 5, iris.atomic_or(x + 5, 6, me, peer, bases))
        tl.store(old + 6, iris.atomic_min(x + 6, 6, me, peer, bases))
        tl.store(old + 7, iris.atomic_max(x + 7, 66, me, peer, bases))
        tl.store(old + 8, iris.atomic_cas(x + 8, 12, 7, me, peer, bases, "relaxed"))


def move_and_update(world, methods):
    ctx, left, right = iris.iris(world=world), (world.rank - 1) % world.size, (world.rank + 1) % world.size
    where = (world.rank, right, ctx.get_heap_bases(), ctx.get_device_context(), methods)
    src, dst = ctx.full((N.value,), world.rank + 1.0), ctx.zeros(5, N.value)
    x, old = ctx.full((9,), 12 - 2 * world.rank, dtype=torch.int32), ctx.zeros(9, dtype=torch.int32)
    world.launch(move, (1,), src, dst, COUNT, *where)
    world.launch(update, (1,), x, old, *where)
    ctx.barrier()
    wanted = torch.tensor([[right, left, right, left, right]]).T.repeat(1, N.value) + 1.0
    wanted[:, COUNT:], wanted[0, COUNT:] = 0, -1
    assert torch.equal(dst.cpu(), wanted)
    own = 12 - 2 * world.rank
    assert old.tolist() == [12 - 2 * right] * 9
    assert x.tolist() == [own + 6, own - 6, 6, own ^ 6, own & 6, own | 6, 6, 66, 7 if own == 12 else own]


@pytest.mark.parametrize("methods", [False, True])
def test_every_function_reaches_the_right_rank(ranks, mode, methods):
    ranks(3 if mode == "cpu" else 2, check=mode == "cpu").run(move_and_update, methods)


@triton.jit
def add_under_lock(lock, total, me, bases, SCOPE: tl.constexpr):
    while iris.atomic_cas(lock, 0, 1, me, 0, bases, "acquire", SCOPE) != 0:
        pass
    iris.store(total, iris.load(total, me, 0, bases) + 1, me, 0, bases)
    iris.atomic_xchg(lock, 0, me, 0, bases, sem="release", scope=SCOPE)


def count_under_lock(world, scope):
    ctx = iris.iris(world=world)
    lock, total = ctx.zeros(2, 1, dtype=torch.int32)
    world.launch(add_under_lock, (4,), lock, total, world.rank, ctx.heap_bases, scope)
    ctx.barrier()
    return total.item()


def test_a_spin_lock_makes_progress(ranks, mode):
    assert ranks(2, check=mode == "cpu").run(count_under_lock, None) == [8, 0]


@pytest.mark.cpu
def test_the_checker_sees_a_lock_of_too_narrow_a_scope(ranks):
    with pytest.raises(tw.RaceError):
        ranks(2, check=True).run(count_under_lock, "gpu")


def store_off_the_heap(world):
    ctx = iris.iris(world=world)
    move[(1,)](torch.ones(N.value), ctx.zeros(5, N.value), COUNT, 0, 0, ctx.heap_bases, None, False)


@pytest.mark.cpu
def test_a_pointer_off_the_heap_is_an_error(ranks):
    with pytest.raises(tw.RaceError, match="not symmetric"):
        ranks(1).run(store_off_the_heap)


@pytest.mark.cpu
@pytest.mark.parametrize("methods", [False, True])
@pytest.mark.parametrize(("me", "peer"), [(0, 1), (1, 0)])  # Triton makes a constant of 1
def test_accesses_are_128_bits_and_atomics_are_system_wide(methods, me, peer):
    bases, data = torch.zeros(4, dtype=torch.int64), torch.zeros(4, dtype=torch.bfloat16)
    ptx = assemble(move, data, data, COUNT, me, peer, bases, bases, methods)
    wide = {access for access in accesses(ptx, "ld.global", "st.global") if not access.endswith("64")}
    assert wide == {"ld.global.v4.b32", "st.global.v4.b32", "st.global.wt.v4.b32"}
    ptx = assemble(update, data.int(), data.int(), me, peer, bases, bases, methods)
    assert [".sys." in atomic for atomic in accesses(ptx, "atom")] == [True] * 8


@triton.jit
def peek(word, bases, MODIFIER: tl.constexpr, VOLATILE: tl.constexpr):
    tl.store(word + 1, iris.load(word, 0, 1, bases, cache_modifier=MODIFIER, volatile=VOLATILE))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("modifier", "volatile", "load"),
    [
        (".cv", True, "ld.volatile.global.b32"),
        (".ca", True, "ld.volatile.global.b32"),
        (".cg", False, "ld.global.cg.b32"),
    ],
)
def test_a_volatile_load_drops_its_cache_modifier(modifier, volatile, load):
    ptx = assemble(peek, torch.zeros(2), torch.zeros(2, dtype=torch.int64), modifier, volatile)
    assert load in accesses(ptx, "ld")


@triton.jit
def publish(data, flag, bases):
    iris.store(data + tl.arange(0, N), 1.0, 0, 1, bases)
    iris.atomic_xchg(flag, 1, 0, 1, bases, sem="release")


@pytest.mark.cpu
def test_a_release_waits_for_every_threads_stores():
    ptx = assemble(
        publish, torch.zeros(4), torch.zeros(4, dtype=torch.int32), torch.zeros(2, dtype=torch.int64)
    )
    assert "bar.sync" in ptx[ptx.rindex("st.global") : ptx.index("atom.global")]


@triton.jit
def store_as(x, offset, caller, peer, bases, active):
    iris.store(x + offset, 1, caller, peer, bases, mask=active)


def store_from_rank_0(world, offset, caller, peer, active=True):
    ctx = iris.iris(world=world)
    x, _neighbour = ctx.zeros(64), ctx.zeros(64)
    if world.rank == 0:
        store_as[(1,)](x, offset, caller, peer, ctx.get_heap_bases(), active)
    ctx.barrier()
    return x.sum().item()


@pytest.mark.cpu
def test_swapped_ranks_and_overruns_are_errors(ranks):
    assert ranks(2).run(store_from_rank_0, 63, 0, 1) == [0, 1]
    assert ranks(2).run(store_from_rank_0, 0, 1, 1) == [1, 0]  # nothing is translated
    assert ranks(2).run(store_from_rank_0, 0, 1, 0, False) == [0, 0]
    with pytest.raises(tw.RaceError, match="a caller that is not rank 0"):
        ranks(2).run(store_from_rank_0, 0, 1, 0)
    with pytest.raises(tw.RaceError, match=r"byte 256 of argument `x` .* on rank 1"):
        ranks(2).run(store_from_rank_0, 64, 0, 1)
