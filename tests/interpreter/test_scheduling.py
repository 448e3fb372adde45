"""Programs that wait for each other, streams, copies, and the count of link bytes."""

import signal
import threading
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewire as tw
from tilewire import interpreter
from tilewire.interpreter.core.scheduler import scheduler

pytestmark = pytest.mark.cpu


@triton.jit
def take_turns_backwards(turn, order, STYLE: tl.constexpr):
    mine = tl.num_programs(0) - 1 - tl.program_id(0)
    if STYLE == "compare and swap":
        while tl.atomic_cas(turn, mine, mine) != mine:
            pass
    elif STYLE == "volatile":
        seen = tl.load(turn, volatile=True)
        while seen != mine:
            seen = tl.load(turn, volatile=True)
    elif STYLE == "atomic_poll":
        tl.atomic_poll(turn, mine)
    else:
        polls = 0
        while tl.atomic_add(turn, 0) != mine:
            polls += 1
    tl.store(order + tl.atomic_add(turn, 1), tl.program_id(0))


# The oldest Triton has no `atomic_poll`.
STYLES = ["compare and swap", "volatile", "counting", *({"atomic_poll"} & vars(tl).keys())]


@pytest.mark.parametrize("style", STYLES)
def test_hand_written_spins_let_later_programs_run(interpreted, style):
    turn, order = torch.zeros(1, dtype=torch.int32), torch.zeros(6, dtype=torch.int32)
    take_turns_backwards[(6,)](turn, order, style)
    assert order.tolist() == [5, 4, 3, 2, 1, 0]


def test_a_launch_that_never_waits_starts_no_thread(interpreted, monkeypatch):
    @triton.jit
    def count(out):
        i = 0
        while i < 5:
            i += tl.load(out + 1)
        tl.atomic_add(out, i)

    monkeypatch.delattr(threading.Thread, "start")
    out = torch.tensor([0, 1], dtype=torch.int32)
    count[(4,)](out)
    assert out[0] == 20


@triton.jit
def advance(turn, mine):
    while tl.atomic_cas(turn, mine, mine + 1) != mine:
        pass


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_ends_programs_that_would_wait_for_ever(interpreted, interruptible):
    turn, before = torch.zeros(1, dtype=torch.int32), threading.enumerate()
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        advance[(3,)](turn, 1)
    for thread in set(threading.enumerate()) - set(before):
        thread.join(5)
        assert not thread.is_alive()
    advance[(1,)](turn, 0)
    assert turn.item() == 1


def test_streams_interleave_and_run_only_when_the_host_waits(interpreted):
    turn, streams = torch.zeros(1, dtype=torch.int32), [interpreter.Stream(), interpreter.Stream()]
    for stream, turns in zip(streams, [(1, 4), (2, 3)], strict=True):
        with stream:
            assert interpreter.current_stream() is stream
            for mine in turns:
                advance[(1,)](turn, mine)
    assert turn.item() == 0
    advance[(1,)](turn, 0)
    interpreter.current_stream().wait_stream(streams[1])
    assert turn.item() >= 4
    interpreter.synchronize()
    assert turn.item() == 5


def test_torch_operations_keep_their_place_on_a_stream(interpreted):
    turn, other = torch.zeros(1, dtype=torch.int32), torch.zeros(1)
    with interpreter.Stream():
        advance[(1,)](turn, 1)
        other += 1  # it has nothing to do with that kernel, which would not end yet
        with interpreter.Stream():
            advance[(1,)](turn.view(-1), 0)
        seen = turn.clone()
        advance[(1,)](turn, 2)
        turn *= 10
    assert (other.item(), seen.item(), turn.item()) == (1, 2, 30)


@triton.jit
def hand_over(inbox, flag, peers):
    tl.store(tw.remote(inbox, 1 - tw.rank(peers), peers), 3)
    tw.signal(flag, 1, 1 - tw.rank(peers), peers)


@triton.jit
def await_flag(flag, peers):
    tw.wait(flag, 1, peers)


def consume_with_torch(world):
    inbox, flag = world.zeros(1), world.zeros(1, dtype=torch.int32)
    with world.stream():
        hand_over[(1,)](inbox, flag, world.peers)
        await_flag[(1,)](flag, world.peers)
        return inbox.sum().item()


@pytest.mark.parametrize("check", [False, True])
def test_a_torch_operation_follows_the_wait_before_it(ranks, check):
    assert ranks(2, check=check).run(consume_with_torch) == [3, 3]


def test_an_event_orders_a_strided_copy(interpreted):
    first, second = interpreter.Stream(), interpreter.Stream()
    turn, gate = torch.zeros(4, 4, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    out = torch.zeros(2, 4, dtype=torch.int32)
    with first:
        advance[(1,)](gate, 1)
        advance[(1,)](turn[2], 0)
        second.wait_event(first.record_event())
    with second:
        interpreter.copy(out[1], turn[:, 0])
    advance[(1,)](gate, 0)
    second.synchronize()
    assert out.tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]
    with pytest.raises(ValueError, match=r"\(4, 4\) to torch.int32 \(2, 4\)"):
        interpreter.copy(out, turn)


@triton.jit
def relay(flags, peers):
    """The last program of rank 0 starts a chain that passes through every program of every rank."""
    program, me = tl.program_id(0), tw.rank(peers)
    if (me != 0) | (program != tl.num_programs(0) - 1):
        tw.wait(flags + program, 1, peers)
    if me + 1 < tw.size(peers):
        tw.signal(flags + program, 1, me + 1, peers)
    elif program > 0:
        tw.signal(flags + program - 1, 1, 0, peers)


def run_relay(world):
    flags = world.zeros(5, dtype=torch.int32)
    world.launch(relay, (5,), flags, world.peers)
    return flags.sum().item()


def test_waits_span_programs_and_processes(ranks):
    assert ranks(3).run(run_relay) == [4, 5, 5]


@triton.jit
def move(x, theirs, peers):
    i = tl.arange(0, 64)
    tw.put(x + 64 + i, x + i, 1, peers, mask=i < 10)
    tw.get(x + 64 + i, x + i, 2, peers)
    theirs.load([2, 0])


def count_bytes(world):
    x = world.zeros(8, 16)
    (heap,) = scheduler.heaps
    start, on_rank_1 = x.data_ptr() - heap.bases[world.rank], world._launcher.on_peer(x, 1)
    with heap.traffic() as everything, heap.traffic(start, start + 64) as first_row:
        if world.rank == 0:
            move[(1,)](x, TensorDescriptor.from_tensor(on_rank_1[:3], [4, 8]), world.peers)
            interpreter.copy(on_rank_1[:, :2], x[:, :2])
    return [(dict(+meter.loaded), dict(+meter.stored)) for meter in (everything, first_row)]


def test_traffic_counts_the_bytes_that_cross_the_link(ranks):
    assert ranks(3).run(count_bytes)[0] == [({1: 32, 2: 256}, {1: 40 + 64}), ({2: 64}, {1: 8})]


@triton.jit
def spin_until_set(flag):
    while tl.load(flag, volatile=True) == 0:
        pass


def test_the_abort_flag_of_an_abandoned_world_does_not_keep_later_waits_busy(interpreted):
    """A wait that never sleeps would keep the GIL from the watchdog."""
    memory, table = torch.zeros(256, dtype=torch.uint8), torch.zeros(256, dtype=torch.int64)
    flag = torch.zeros(1, dtype=torch.int32)
    abandoned = interpreter.Heap(0, [memory], table, abort_flag=np.ones(1, np.int64))
    threading.Timer(0.5, flag.fill_, [1]).start()
    with closing(abandoned), mock.patch.object(scheduler, "pause", wraps=scheduler.pause) as pause:
        spin_until_set[(1,)](flag)
    assert 1 <= pause.call_count < 50
