"""Deadlocks, limits on resident programs, and shuffled order."""

import time
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw

pytestmark = pytest.mark.cpu


@triton.jit
def wait_then_signal(flag, peers, FIRST: tl.constexpr):
    if tw.rank(peers) != FIRST:
        tw.wait(flag + 1, 5, peers)
    tw.signal(flag + 1, 5, 1 - tw.rank(peers), peers)


def exchange(world, first, delay=0):
    flag = world.zeros(2, dtype=torch.int32)
    if world.rank == first:
        time.sleep(delay)
    world.launch(wait_then_signal, (1,), flag, world.peers, first)
    world.barrier()
    return flag[1].item()


def test_a_deadlock_says_who_waits_for_what(ranks):
    with pytest.raises(tw.RaceError, match="deadlock") as report:
        ranks(2, check=True).run(exchange, -1)
    for rank in range(2):
        waits = f"rank {rank}, program 0 of wait_then_signal, waits for byte 4 of rank {rank}'s allocation"
        assert waits in str(report.value)
    assert str(report.value).count("which holds 0, to reach 5") == 2
    assert "tw.wait(flag + 1, 5, peers)" in str(report.value)


@triton.jit
def wait_for_nothing(flag, peers):
    tw.wait(flag, 1, peers)


def crowd(world):
    flag = world.zeros(1, dtype=torch.int32)
    time.sleep(0.2 * world.rank)
    with mock.patch("tilewire.interpreter.core.scheduler._MAX_WAKE_AFTER_S", 0):  # so one is always due
        wait_for_nothing[(64,)](flag, world.peers)


def test_a_crowd_that_keeps_looking_at_the_clock_is_still_deadlocked(ranks):
    with pytest.raises(tw.RaceError, match="rank 3 has 60 more programs waiting"):
        ranks(4, check=True).run(crowd)


def test_a_slow_rank_is_no_deadlock(ranks):
    assert ranks(2, check=True).run(exchange, 0, 0.3) == [5, 5]


@triton.jit
def spin_in_vain(flags, limit, peers, FORM: tl.constexpr):
    done = 0
    while done == 0:
        if FORM == "an inner loop":
            i = 1
            while i < 3:
                done |= tl.atomic_add(flags + i, 0)
                i += 1
        elif FORM == "a lock":
            while tl.atomic_cas(flags, 0, 1) == 1:
                pass
            done = tl.load(flags + 1)
            tl.atomic_xchg(flags, 0)
        else:
            done = (tl.atomic_add(flags + 1, 0) > tl.load(limit) + tw.rank(peers)).to(tl.int32)


def spin(world, form):
    flags, limit = (torch.zeros(3, dtype=torch.int32) for _ in range(2))
    spin_in_vain[(2,)](flags, limit, world.peers, form)


@pytest.mark.parametrize("form", ["an inner loop", "a lock", "a limit"])
def test_a_hand_written_spin_is_reported_with_its_flag_and_its_condition(ranks, form):
    with pytest.raises(tw.RaceError, match="deadlock") as report:
        ranks(2, check=True).run(spin, form)
    assert "for byte 4 of argument `flags` of spin_in_vain, which holds 0, to change" in str(report.value)
    assert ": while done == 0:" in str(report.value) and "`peers`" not in str(report.value)


@triton.jit
def meet_whole_grid(count):
    tl.atomic_add(count, 1)
    while tl.atomic_add(count, 0) < tl.num_programs(0):
        pass


def run_grid(world, programs):
    count = torch.zeros(1, dtype=torch.int32)
    if world.rank == 0:
        meet_whole_grid[(programs,)](count)
    world.barrier()
    return count.item()


def test_a_grid_that_must_fit_is_exposed(ranks):
    small = ranks(2, check=tw.Check(resident_programs=4))
    assert small.run(run_grid, 4) == [4, 0]
    with pytest.raises(tw.RaceError) as report:
        small.run(run_grid, 6)
    assert "argument `count` of meet_whole_grid, which holds 4" in str(report.value)
    assert "rank 0 has no room for 2 more programs" in str(report.value)
    assert "rank 1 waits on the host" in str(report.value)


@triton.jit
def sign_in(order, count):
    tl.store(order + tl.atomic_add(count, 1, sem="relaxed"), tl.program_id(0))


def order_of_programs(world):
    order = torch.zeros(16, dtype=torch.int32)
    sign_in[(16,)](order, torch.zeros(1, dtype=torch.int32))
    return order.tolist()


@triton.jit
def collide(x):
    tl.store(x, tl.program_id(0))


def run_collision(world):
    collide[(2,)](torch.zeros(1))


def test_a_seed_shuffles_programs_repeatably_and_is_reported(ranks):
    orders = [tw.spawn(order_of_programs, 1, check=tw.Check(seed=seed))[0] for seed in (None, 3, 3, 4)]
    assert orders[0] == list(range(16)) == sorted(orders[1])
    assert orders[0] != orders[1] == orders[2] != orders[3]
    with pytest.raises(tw.RaceError, match="seed=3"):
        ranks(1, check=tw.Check(seed=3)).run(run_collision)


def test_the_environment_turns_the_checker_on(monkeypatch):
    assert tw.spawn(run_collision, 1, mode="cpu", check=False) == [None]
    monkeypatch.setenv("TILEWIRE_CHECK", "1")
    with pytest.raises(tw.RaceError, match="argument `x` of collide"):
        tw.spawn(run_collision, 1, mode="cpu")


@pytest.mark.parametrize(
    "options, error",
    [({"seed": "3"}, TypeError), ({"resident_programs": 0}, ValueError), ({"remote_atomics": 0}, TypeError)],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        tw.Check(**options)
