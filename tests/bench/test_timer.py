"""What `tw.do_bench` counts. Each delay is far longer than the work, so a busy machine changes no verdict."""

import time
from unittest import mock

import pytest
import torch

import tilewire as tw
from tilewire.runtime.measure.timer import Stopwatch, compare_times

DELAY_MS = 300


def delay(world, rank=1):
    if world.rank == rank:
        time.sleep(DELAY_MS / 1e3)


def with_a_delay_in(world, place):
    """The work is a meeting, so a rank that started late would hold up the other."""
    meet = world._sync_and_gather

    def slow_meeting(*args, **kwargs):
        delay(world)
        return meet(*args, **kwargs)

    def work():
        if place == "work":
            delay(world)
        if place == "warm-up" and not calls:
            delay(world)
        calls.append(world._control.exchange("the work", None))

    calls = []
    if place == "arrival":
        delay(world)
    if place == "barrier":
        world._sync_and_gather = slow_meeting
    try:
        setup = (lambda: delay(world)) if place == "setup" else None
        return tw.do_bench(work, world, setup=setup, warmup=int(place == "warm-up"), repeat=1)
    finally:
        vars(world).pop("_sync_and_gather", None)


@pytest.mark.parametrize("place", ["setup", "barrier", "arrival", "warm-up"])
def test_a_delay_outside_the_work_is_not_counted(ranks, place):
    for timing in ranks(2).run(with_a_delay_in, place):
        assert timing.ms < DELAY_MS / 2


@pytest.mark.gpu
def test_a_launch_delay_is_not_counted(ranks):
    for timing in ranks(2).run(with_a_delay_in, "work"):
        assert timing.ms < DELAY_MS / 2


def one_rank_works(world):
    return tw.do_bench(lambda: delay(world), world, warmup=0, repeat=1)


@pytest.mark.cpu
def test_every_rank_reports_the_slowest_ranks_work(ranks):
    first, second = ranks(2).run(one_rank_works)
    assert first == second
    assert first.ms >= DELAY_MS


def phase_between_delays(world):
    def work(watch):
        delay(world)
        with watch.phase("middle"):
            time.sleep(0.01)
        delay(world)

    return compare_times({"work": work}, world, warmup=0, repeat=1)["work"]


@pytest.mark.cpu
def test_the_total_has_its_own_timestamps_and_phases_are_the_slowest_ranks(ranks):
    timing = ranks(2).run(phase_between_delays)[0]
    ((start, end),) = timing._phases[0].values()
    assert start >= DELAY_MS
    assert end - start >= 10
    assert timing.ms - end >= DELAY_MS


def stamps_around_an_async_call(world):
    """What `out` holds at each timestamp."""
    x, out, seen, stamp = torch.ones(64), torch.zeros(64), [], Stopwatch.stamp
    with mock.patch.object(Stopwatch, "stamp", lambda watch: (stamp(watch), seen.append(out[0].item()))[0]):
        tw.do_bench(lambda: tw.all_reduce(x, world, out=out, async_op=True), world, warmup=0, repeat=1)
    return seen


@pytest.mark.cpu
def test_an_operation_that_nothing_waits_for_is_counted(ranks):
    assert ranks(2).run(stamps_around_an_async_call) == [[0, 2]] * 2


def order_of_calls(world):
    order = []
    contenders = {name: lambda _, name=name: order.append(name) for name in "ab"}
    timings = compare_times(contenders, world, setup=lambda: order.append("-"), warmup=1, repeat=2)
    return "".join(order), [len(timing.samples) for timing in timings.values()]


def test_contenders_alternate_and_warm_ups_give_no_samples(ranks):
    assert ranks(2).run(order_of_calls)[0] == ("-a-b" * 3, [2, 2])


def work_that_waits_for_the_device(world):
    ones = torch.ones(4, device=world.device)
    return tw.do_bench(lambda: ones.sum().item(), world, warmup=1, repeat=2)


def test_work_that_waits_for_the_device_is_timed_without_the_hold(ranks):
    assert ranks(2).run(work_that_waits_for_the_device)[0].max_ms < DELAY_MS


def test_the_median_is_a_repetition_that_happened():
    timing = tw.Timing((4.0, 1.0, 2.0, 9.0))
    assert (timing.ms, timing.min_ms, timing.max_ms) == (2.0, 1.0, 9.0)


def refuses_no_repetitions(world):
    with pytest.raises(ValueError, match="repeat must be at least 1; got 0"):
        tw.do_bench(lambda: None, world, repeat=0)


def test_no_repetitions_are_refused(ranks):
    ranks(2).run(refuses_no_repetitions)
