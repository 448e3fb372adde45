import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tests.support import assert_equal, exact
from tilewire.language import layout


@triton.jit
def pass_right(src, inbox, flag, peers, N: tl.constexpr):
    right = (tw.rank(peers) + 1) % tw.size(peers)
    i = tl.arange(0, N)
    tw.barrier(peers)  # every rank is done with the last launch's inbox
    tl.store(tw.remote(inbox, right, peers) + i, tl.load(src + i))
    tw.signal(flag, tw.epoch(peers), right, peers)
    tw.wait(flag, tw.epoch(peers), peers)


def pass_right_in_a_loop(world, first_epoch=None):
    inbox, flag = world.zeros(128), world.zeros(1, dtype=torch.int32)
    if first_epoch is not None:
        world._table[layout.EPOCH.value] = first_epoch - 1
        flag.copy_(torch.tensor(first_epoch - 1).to(torch.int32))
        world.barrier()
    received = []
    for turn in range(5):
        src = torch.full((128,), 10.0 * turn + world.rank, device=world.device)
        world.launch(pass_right, (1,), src, inbox, flag, world.peers, N=128)
        received.append(inbox.clone())
    return [set(values.tolist()) for values in received], flag.item()


def passed_right(size):
    return [[{10.0 * turn + (rank - 1) % size} for turn in range(5)] for rank in range(size)]


@pytest.mark.parametrize(
    ("size", "link"), [(1, "device"), (3, "device"), (8, "device"), (2, "host"), (3, "host")]
)
def test_the_designs_example_in_a_loop(ranks, size, link):
    assert [got for got, _ in ranks(size, link=link).run(pass_right_in_a_loop)] == passed_right(size)


def operations_from_call(world, number):
    for counter in (layout.SEQUENCE, layout.FINISHED):
        world._table[counter.value] = number << layout.SEQUENCE_BITS.value
    world.barrier()
    for seed, algorithm in enumerate(["low_latency", "two_shot"] * 3 + ["low_latency"] * 2):
        xs = exact(world, (64 * seed + 64,), torch.float32, number, seed)  # growing, to reach unwritten flags
        assert_equal(tw.all_reduce(xs[world.rank].to(world.device), world, algorithm=algorithm), sum(xs))


def wrap_around(world):
    for number in [2**31 - 4, 2**32 - 4]:
        operations_from_call(world, number)
    return pass_right_in_a_loop(world, 2**31 - 2), pass_right_in_a_loop(world, 2**32 - 2)


def test_flags_survive_wrap_around(mode):
    signed, unsigned = zip(*tw.spawn(wrap_around, 2, mode=mode, heap_size=1 << 20, timeout=60), strict=True)
    assert list(signed) == [(got, -(2**31) + 2) for got in passed_right(2)]
    assert list(unsigned) == [(got, 2) for got in passed_right(2)]


@triton.jit
def record_epoch(out, peers):
    tl.store(out + tl.program_id(0), tw.epoch(peers))


def epochs(world):
    out = torch.zeros(3, 4, dtype=torch.int32, device=world.device)
    for row in out:
        world.launch(record_epoch, (4,), row, world.peers)
        tw.all_reduce(torch.ones(8, device=world.device), world)
    return out.tolist()


def test_the_epoch_counts_launches_from_one(mode):
    assert tw.spawn(epochs, 2, mode=mode, heap_size=1 << 20) == [[[1] * 4, [2] * 4, [3] * 4]] * 2


@triton.jit
def put_and_get(mine, pushed, pulled, count, peers):
    i = tl.arange(0, 16)
    right = (tw.rank(peers) + 1) % tw.size(peers)
    tw.put(pushed + i, mine + i, right, peers, mask=i < count)
    tw.get(pulled + i, mine + i, right, peers, mask=i < count)


def masked_copies(world):
    mine, pushed = world.full((16,), world.rank + 1, dtype=torch.int8), world.zeros(16, dtype=torch.int8)
    pulled = torch.zeros_like(pushed)
    world.launch(put_and_get, (1,), mine, pushed, pulled, 10, world.peers)
    world.barrier()
    return pushed.tolist(), pulled.tolist()


def test_put_and_get(ranks):
    for rank, (pushed, pulled) in enumerate(ranks(3).run(masked_copies)):
        assert pushed == [(rank - 1) % 3 + 1] * 10 + [0] * 6
        assert pulled == [(rank + 1) % 3 + 1] * 10 + [0] * 6


@triton.jit
def every_atomic(words, halves, brains, singles, peers):
    me = tw.rank(peers)
    root = tw.remote(words, 0, peers)
    tl.atomic_add(root, me + 1, scope="sys")
    tl.atomic_or(root + 1, 1 << me, scope="sys")
    tl.atomic_and(root + 2, ~(1 << me), scope="sys")
    tl.atomic_xor(root + 3, 1 << (me + 4 * tl.program_id(0)), scope="sys")
    tl.atomic_max(root + 4, me, scope="sys")
    tl.atomic_min(root + 5, -me, scope="sys")
    tl.atomic_add(root + 7, tl.atomic_xchg(root + 6, 1, scope="sys"), scope="sys")
    tl.atomic_add(root + 9, tl.atomic_cas(root + 8, 0, 1, scope="sys"), scope="sys")
    i = tl.arange(0, 64)
    for _ in range(8):
        tl.atomic_add(tw.remote(halves + i, 0, peers), 1.0, sem="relaxed", scope="sys")
        tl.atomic_add(tw.remote(brains + i, 0, peers), 1.0, sem="relaxed", scope="sys")
        tl.atomic_add(tw.remote(singles + i, 0, peers), 1.0, sem="relaxed", scope="sys")


def atomics(world):
    assert world.has_atomics
    words = world.zeros(10, dtype=torch.int32)
    words[2] = 255
    floats = [world.zeros(64, dtype=dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)]
    world.launch(every_atomic, (2,), words, *floats, world.peers)
    world.barrier()
    return words.tolist(), [set(sums.tolist()) for sums in floats]


def test_every_atomic_works_through_remote(ranks):
    assert ranks(4).run(atomics)[0] == ([20, 15, 240, 255, 3, -3, 1, 7, 1, 7], [{64.0}] * 3)


@triton.jit
def tell_everyone(inbox, flags, count, peers, ADD: tl.constexpr):
    everyone = tl.arange(0, 8)
    present = everyone < tw.size(peers)
    me = tw.rank(peers)
    tl.store(tw.remote(inbox + me, tl.where(present, everyone, me), peers), me + 1, mask=present)
    if ADD:
        tw.signal(count, 1, everyone, peers, op="add", mask=present)
        tw.wait(count, tw.size(peers), peers)
    else:
        tw.signal(flags + me, tw.epoch(peers), everyone, peers, mask=present)
        tw.wait(flags + everyone, tw.epoch(peers), peers, mask=present)
    tl.store(inbox + 8, tl.sum(tl.load(inbox + everyone, mask=present, other=0)))


def blocks_of_flags(world, add):
    inbox, flags, count = (world.zeros(n, dtype=torch.int32) for n in (9, 8, 1))
    world.launch(tell_everyone, (1,), inbox, flags, count, world.peers, ADD=add)
    world.barrier()
    return inbox[8].item(), count.item()


@pytest.mark.parametrize(("add", "link"), [(False, "device"), (False, "host"), (True, "device")])
def test_flags_and_peers_may_be_blocks(ranks, add, link):
    assert ranks(3, link=link).run(blocks_of_flags, add) == [(6, 3 if add else 0)] * 3


def test_an_adding_signal_is_refused_without_atomics(ranks):
    running = ranks(2, link="host")
    assert running.run(has_atomics) == [False, False], "this machine's host link has atomics"
    with pytest.raises(tw.TilewireError, match=r"op='add'.*has_atomics is False.*op='set'"):
        running.run(blocks_of_flags, True)


def has_atomics(world):
    return world.has_atomics


@triton.jit
def hand_back(values, flags, peers):
    """Each program waits for the one after it, which the interpreter has not started yet."""
    program, last = tl.program_id(0), tl.num_programs(0) - 1
    if program < last:
        tw.wait(flags + program + 1, 1, peers)
    tl.store(values + program, tl.load(values + program + 1) + 1)
    tw.signal(flags + program, 1, tw.rank(peers), peers)


def chain(world):
    values, flags = world.zeros(5), world.zeros(4, dtype=torch.int32)
    world.launch(hand_back, (4,), values, flags, world.peers)
    return values.tolist()


def test_programs_that_wait_for_each_other_make_progress(ranks):
    assert ranks(2).run(chain) == [[4, 3, 2, 1, 0]] * 2


@triton.jit
def own_gemm(a, b, out, order, tiles_m, tiles_n, k, A_T: tl.constexpr, B_T: tl.constexpr):
    tile_m, tile_n = tw.tile_coords(tl.program_id(0), tiles_m, tiles_n, 2)
    tl.store(order + tile_m * tiles_n + tile_n, tl.program_id(0))
    rows, columns = tile_m * 16 + tl.arange(0, 16), tile_n * 32 + tl.arange(0, 32)
    total = tw.gemm_tile(a, b, tile_m * 16, tile_n * 32, k, A_T, B_T)
    tl.store(out + rows[:, None] * (tiles_n * 32) + columns[None, :], total)


def tiles(world):
    a, b = exact(world, (48, 37), torch.float16)[0], exact(world, (64, 40), torch.float16)[0].T[:37]
    (left, a_t), (right, b_t) = (
        tw.gemm_operand(a.to(world.device), (16, 16)),
        tw.gemm_operand(b.to(world.device), (16, 32)),
    )
    out, order = (
        torch.empty(48, 64, device=world.device),
        torch.empty(3, 2, dtype=torch.int32, device=world.device),
    )
    own_gemm[(6,)](left, right, out, order, 3, 2, 37, a_t, b_t)
    assert_equal(out, a.float() @ b.float())
    return order.tolist()


def test_the_tile_helpers_serve_a_users_kernel(ranks):
    assert ranks(1).run(tiles) == [[[0, 2], [1, 3], [4, 5]]]
