"""Each kind of race is reported, and its correct twin runs clean."""

import time

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewire as tw
from examples.find_a_race import find_a_race, pass_right
from tilewire import interpreter

pytestmark = pytest.mark.cpu


@pytest.fixture
def checked(ranks):
    return lambda *call, size=2: ranks(size, check=True).run(*call)


def test_the_example_finds_its_race():
    report = find_a_race()
    assert "allocation 1, zeros((128,), dtype=torch.float32) at find_a_race.py:27" in report
    assert "find_a_race.py:20: tl.store(tw.remote(inbox" in report
    assert "find_a_race.py:23: tl.store(out + i, tl.load(inbox + i))" in report
    assert "rank 0, program 0 of launch" in report and "rank 1, program 0 of launch" in report


@triton.jit
def send(data, flag, peer, peers, SEM: tl.constexpr, SCOPE: tl.constexpr):
    tl.store(tw.remote(data, peer, peers) + tl.arange(0, 4), 7)
    tl.atomic_xchg(tw.remote(flag, peer, peers), 1, sem=SEM, scope=SCOPE)


@triton.jit
def receive(out, data, flag, SEM: tl.constexpr, SCOPE: tl.constexpr):
    if SEM == "volatile":
        while tl.load(flag, volatile=True) == 0:
            pass
    elif SEM != "none":
        while tl.atomic_cas(flag, 1, 1, sem=SEM, scope=SCOPE) != 1:
            pass
    tl.store(out, tl.load(data + 3))


def pass_message(world, signal, wait):
    data, flag, out = world.zeros(4), world.zeros(1, dtype=torch.int32), torch.zeros(1)
    if world.rank == 0:
        send[(1,)](data, flag, 1, world.peers, *signal)
    else:
        while not flag.numpy()[0]:  # out of the checker's sight, so the data always comes out right
            time.sleep(0.001)
        receive[(1,)](out, data, flag, *wait)
    return out.item()


RELEASE, ACQUIRE = ("release", "sys"), ("acquire", "sys")


@pytest.mark.parametrize(
    "signal, wait, words",
    [
        (RELEASE, ("none", "sys"), "byte 12 of rank 1's allocation.*float32.*No signal and wait"),
        (("relaxed", "sys"), ACQUIRE, 'does not order them.*sem="relaxed".*tl.atomic_xchg'),
        (RELEASE, ("relaxed", "sys"), 'does not order them.*sem="relaxed".*tl.atomic_cas'),
        (RELEASE, ("volatile", "sys"), "does not order them.*volatile=True"),
        (("release", "gpu"), ACQUIRE, 'rank 1.s allocation.*int32.*only if both have scope="sys"'),
        (RELEASE, ("acquire", "gpu"), 'only if both have scope="sys"'),
    ],
)
def test_a_weak_signal_or_wait_is_a_race(checked, signal, wait, words):
    with pytest.raises(tw.RaceError, match=f"(?s){words}"):
        checked(pass_message, signal, wait)


def test_a_release_and_an_acquire_order_the_data(checked):
    assert checked(pass_message, RELEASE, ACQUIRE) == [0, 7]


@triton.jit
def two_rounds(data, flag, out, peers):
    for value in tl.static_range(1, 3):
        if tw.rank(peers) == 0:
            tl.store(tw.remote(data, 1, peers), value)
            tw.signal(flag, value, 1, peers)
        else:
            tw.wait(flag, value, peers)
            tl.store(out + value - 1, tl.load(data))


def overtake(world):
    data, flag = world.zeros(1), world.zeros(1, dtype=torch.int32)
    while world.rank == 1 and flag.numpy()[0] < 2:
        time.sleep(0.001)
    two_rounds[(1,)](data, flag, torch.zeros(2), world.peers)


def test_a_later_signal_does_not_hide_an_overwritten_buffer(checked):
    with pytest.raises(tw.RaceError, match=r"(?s)rank 0.*writes.*rank 1.*reads"):
        checked(overtake)


@triton.jit
def one_round(data, flags, wanted, peers, OP: tl.constexpr, FLAGS: tl.constexpr):
    each = flags + tl.arange(0, FLAGS)
    if tw.rank(peers) == 0:
        tl.store(tw.remote(data, 1, peers), tw.epoch(peers))
        tw.signal(each, 1 if OP == "add" else tl.load(flags + FLAGS), 1, peers, op=OP)
    else:
        tw.wait(each, wanted, peers)
        tl.store(data + 1, tl.load(data))


def late_consumer(world, op, count, wanted, barriers):
    """Rank 1 starts only when every signal that it could see has come."""
    data, flags = world.zeros(2), world.zeros(count + 1, dtype=torch.int32)
    for turn, value in enumerate(wanted, 1):
        flags[count] = turn
        while world.rank == 1 and flags.numpy()[count - 1] < (turn if barriers else len(wanted)):
            time.sleep(0.001)
        world.launch(one_round, (1,), data, flags, value, world.peers, op, count)
        if barriers:
            world.barrier()


@pytest.mark.parametrize(("op", "count"), [("set", 1), ("add", 1), ("set", 128), ("add", 128)])
def test_a_slow_consumer_hides_no_race(checked, op, count):
    checked(late_consumer, op, count, [1, 2], True)
    first_value, last_rounds_value, never_consumed = ([0], True), ([1, 1], True), ([1, 2], False)
    for wanted, barriers in first_value, last_rounds_value, never_consumed:
        with pytest.raises(tw.RaceError, match=r"(?s)rank 0.*writes.*rank 1.*reads.*tl.load\(data\)"):
            checked(late_consumer, op, count, wanted, barriers)


def slow_to_leave_meetings(world):
    def arrive(tokens, promptly=world._device.arrive):
        time.sleep(0.1 * world.rank)
        promptly(tokens)

    world._device.arrive = arrive
    late_consumer(world, "set", 1, [1, 1], True)


def test_a_rank_that_is_slow_to_leave_a_barrier_hides_no_race(checked):
    with pytest.raises(tw.RaceError, match=r"(?s)rank 0.*writes.*rank 1.*reads"):
        checked(slow_to_leave_meetings)


@triton.jit
def count_in(data, flag, wanted, peers):
    if tw.rank(peers) == 0:
        tl.store(tw.remote(data, 1, peers) + tl.program_id(0), 1)
        tw.signal(flag, 1, 1, peers, op="add")
    elif tl.program_id(0) == 0:
        tw.wait(flag, wanted, peers)
        tl.store(data + 32, tl.sum(tl.load(data + tl.arange(0, 32))))


def count_programs(world, wanted):
    data, flag = world.zeros(33), world.zeros(1, dtype=torch.int32)
    while world.rank == 1 and flag.numpy()[0] < 32:
        time.sleep(0.001)
    count_in[(32,)](data, flag, wanted, world.peers)
    return data[32].item()


def test_a_counter_orders_just_the_programs_that_it_has_counted(checked):
    assert checked(count_programs, 32) == [0, 32]
    with pytest.raises(tw.RaceError, match="program 31 of launch"):
        checked(count_programs, 31)


def many_rounds(world):
    inbox, flag, out = world.zeros(128), world.zeros(1, dtype=torch.int32), torch.empty(128)
    for _ in range(40):
        world.launch(pass_right, (1,), out, inbox, flag, world.peers, N=128, CAREFUL=True)
    return out[0].item() % 100


def test_rounds_with_a_barrier_are_clean(checked):
    assert checked(many_rounds, size=3) == [2, 0, 1]


@triton.jit
def write_bytes(data, shift, peers):
    tl.store(tw.remote(data, 0, peers) + 2 * tl.arange(0, 8) + tw.rank(peers) * shift, tw.rank(peers) + 1)


def interleave(world, shift):
    data = world.zeros(32, dtype=torch.int8)
    write_bytes[(1,)](data, shift, world.peers)
    world.barrier()
    return data[:4].tolist()


def test_neighbouring_bytes_are_no_race_but_one_shared_byte_is(checked):
    assert checked(interleave, 1)[0] == [1, 2, 1, 2]
    with pytest.raises(tw.RaceError, match="byte 14 of rank 0's"):
        checked(interleave, 14)


@triton.jit
def scatter_to_rank_0(data, places, peers):
    tl.store(tw.remote(data, 0, peers) + tl.load(places + 64 * tl.program_id(0) + tl.arange(0, 64)), 1)


def scatter(world, collide):
    data, places = world.zeros(4096), torch.randperm(4096, generator=torch.Generator().manual_seed(0))
    if collide:
        places[2048 + 100] = places[7]
    scatter_to_rank_0[(4,)](data, places[2048 * world.rank :], world.peers)
    world.barrier()
    return data.sum().item(), places[7].item()


def test_scatters_race_only_where_they_collide(checked):
    total, place = checked(scatter, False)[0]
    assert total == 512
    with pytest.raises(tw.RaceError, match=f"byte {4 * place} of rank 0's"):
        checked(scatter, True)


@triton.jit
def increment_on_rank_0(data, places, flag, peers, HOW: tl.constexpr):
    """Rank 0 increments some places, and rank 1 reads or writes them."""
    at = tw.remote(data, 0, peers) + tl.load(places + tl.arange(0, 64))
    if tw.rank(peers) == 0:
        old = tl.load(at)
        if HOW == "write in between":
            tw.signal(flag, 1, 1, peers)
            while tl.load(flag, volatile=True) == 0:  # which orders nothing
                pass
        tl.store(at, old + 1)
        tw.signal(flag, 1, 1, peers)
    elif HOW == "read before":
        tl.store(data, tl.sum(tl.load(at)))
    else:
        tw.wait(flag, 1, peers)
        tl.store(at, 5)
        tw.signal(flag, 1, 0, peers)


def increment(world, how):
    data, flag = world.zeros(4096), world.zeros(1, dtype=torch.int32)
    places = torch.randperm(4096, generator=torch.Generator().manual_seed(0))
    time.sleep(0.2 * (world.rank == 0))
    increment_on_rank_0[(1,)](data, places, flag, world.peers, how)
    world.barrier()
    return data.sum().item()


def test_a_store_to_places_just_gathered_is_still_checked(checked):
    assert checked(increment, "write after") == [320, 0]
    for how in "read before", "write in between":
        with pytest.raises(tw.RaceError, match=r"tl.store\(at, old \+ 1\)"):
            checked(increment, how)


@triton.jit
def publish_by_scatter(data, flags, places, HOW: tl.constexpr):
    """Programs run in turn: the first writes and releases, the last acquires and reads."""
    program, last = tl.program_id(0), tl.num_programs(0) - 1
    at = flags + tl.load(places + 128 * program + tl.arange(0, 128))
    if program == 0:
        tl.store(data, 1)
    if HOW == "overwrite" and program == 1:
        tl.atomic_store(flags + tl.arange(0, 4096), 0, sem="relaxed")
    else:
        tl.atomic_add(at, 1, sem="acq_rel")
    if program == last:
        tl.store(data + 1, tl.load(data))


def publish(world, programs, shared, how="update"):
    data, flags = world.zeros(2), world.zeros(4096, dtype=torch.int32)
    places = torch.randperm(4096, generator=torch.Generator().manual_seed(0))
    if shared:
        places[128 * programs - 1] = places[5]
    publish_by_scatter[(programs,)](data, flags, places, how)
    return data[1].item()


UNPUBLISHED = r"(?s)tl.store\(data, 1\).*tl.load\(data\)"


@pytest.mark.parametrize("programs", [3, 32])
def test_atomic_scatters_order_programs_only_through_a_shared_place(checked, programs):
    assert checked(publish, programs, True, size=1) == [1]
    with pytest.raises(tw.RaceError, match=UNPUBLISHED):
        checked(publish, programs, False, size=1)


@pytest.mark.skipif(not hasattr(tl, "atomic_store"), reason="this Triton has no atomic stores")
def test_an_atomic_store_ends_what_a_scatter_released(checked):
    with pytest.raises(tw.RaceError, match=UNPUBLISHED):
        checked(publish, 3, True, "overwrite", size=1)


@triton.jit
def add_to_rank_0(total, peers, SCOPE: tl.constexpr):
    tl.atomic_add(tw.remote(total, 0, peers) + tl.arange(0, 128), 1, sem="relaxed", scope=SCOPE)


def accumulate(world, scope):
    total = world.zeros(128, dtype=torch.bfloat16)
    add_to_rank_0[(3,)](total, world.peers, scope)
    world.barrier()
    return total[0].item()


def test_atomics_race_only_if_their_scope_is_too_small(checked):
    assert checked(accumulate, "sys") == [6, 0]
    with pytest.raises(tw.RaceError, match='both have scope="sys"'):
        checked(accumulate, "gpu")
    assert checked(accumulate, "gpu", size=1) == [3]
    with pytest.raises(tw.RaceError, match='both have scope="gpu"'):
        checked(accumulate, "cta", size=1)


def test_remote_read_modify_writes_are_reported_on_request(ranks):
    strict = ranks(3, check=tw.Check(remote_atomics=False))
    assert strict.run(many_rounds) == [2, 0, 1]
    with pytest.raises(tw.RaceError, match=r"(?s)read-modify-write on byte 0 of rank 0's.*tl.atomic_add"):
        strict.run(accumulate, "sys")


@triton.jit
def last_one_signals(data, count, flag, peers, SEM: tl.constexpr):
    """A gpu-scope counter gathers the programs' writes, and one sys-scope signal passes them all on."""
    if tw.rank(peers) == 0:
        tl.store(tw.remote(data, 1, peers) + tl.program_id(0), 1)
        if tl.atomic_add(count, 1, sem=SEM, scope="gpu") == tl.num_programs(0) - 1:
            tw.signal(flag, 1, 1, peers)
    elif tl.program_id(0) == 0:
        tw.wait(flag, 1, peers)
        tl.store(count, tl.sum(tl.load(data + tl.arange(0, 4))))


def gather_then_signal(world, sem):
    data, flag, count = world.zeros(4), world.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    last_one_signals[(4,)](data, count, flag, world.peers, sem)
    return count.item()


def test_order_carries_across_scopes(checked):
    assert checked(gather_then_signal, "acq_rel") == [4, 4]
    with pytest.raises(tw.RaceError, match=r"program 0 of launch . of last_one_signals, writes"):
        checked(gather_then_signal, "release")


@triton.jit
def fill_tile(tiles, column):
    tiles.store([0, column + 8 * tl.program_id(0)], tl.full((8, 8), 1, tl.float32))


@triton.jit
def sum_tile(out, tiles):
    tl.store(out, tl.sum(tiles.load([4, 8])))


def two_streams(world, order):
    out, side = torch.zeros(1), world.stream()
    tiles = TensorDescriptor.from_tensor(torch.zeros(8, 32), [8, 8])
    fill_tile[(2,)](tiles, 16 if order == "other columns" else 0)
    if order == "stream":
        side.wait_stream(interpreter.current_stream())
    elif order == "host":
        interpreter.current_stream().synchronize()
    with side:
        sum_tile[(1,)](out, tiles)
    side.synchronize()
    return out.item()


def test_streams_and_ordinary_tensors_are_checked(checked):
    for order, total in ("stream", 32), ("host", 32), ("other columns", 0):
        assert checked(two_streams, order, size=1) == [total]
    with pytest.raises(tw.RaceError, match=r"(?s)byte 544 of argument `tiles`.*program 1 of.*fill_tile"):
        checked(two_streams, "none", size=1)


def reuse_addresses(world):
    addresses = []
    for _ in range(50):
        x, side = torch.zeros(8, 32), world.stream()
        addresses.append(x.data_ptr())
        with side:
            fill_tile[(1,)](TensorDescriptor.from_tensor(x, [8, 8]), 0)
        interpreter.current_stream().wait_stream(side)
        del x
    return len(set(addresses))


def test_a_new_tensor_at_an_old_address_is_no_race(checked):
    assert checked(reuse_addresses, size=1)[0] < 50


def copy_then_read(world, barrier):
    data = world.full((4, 4), float(world.rank))
    if world.rank == 0:
        interpreter.copy(world._launcher.on_peer(data, 1)[:, 1], data[0])
    if barrier:
        world.barrier()
    return data[:, 2:].sum().item(), data.sum().item()


def test_copies_and_torch_operations_are_checked(checked):
    assert checked(copy_then_read, True) == [(0, 0), (8, 12)]
    with pytest.raises(tw.RaceError) as report:
        checked(copy_then_read, False)
    assert "rank 0, a copy, writes" in str(report.value) and "interpreter.copy(world" in str(report.value)
    assert "rank 1, torch's sum, reads" in str(report.value) and "byte 4 of" in str(report.value)


def call_differently(world):
    tw.all_reduce(torch.ones(4096 + 8 * world.rank), world, algorithm="two_shot")


def test_a_fault_is_not_hidden_by_the_races_that_follow_it(checked):
    with pytest.raises(tw.MismatchError):
        checked(call_differently)
