"""The checker's data structures, against simple models."""

import mmap
import random

import numpy as np
import pytest

from tilewire.interpreter._checker import _clocks, _history
from tilewire.interpreter._checker._clocks import BEGINNING, Slots, advance, join
from tilewire.interpreter._checker._footprint import Footprint
from tilewire.interpreter._checker._history import RELEASED, History, Record

pytestmark = pytest.mark.cpu


def random_access(rng):
    size = rng.choice([1, 2, 4, 8])
    if rng.random() < 0.7:
        start, stride, columns = rng.randrange(200), rng.randrange(1, 60), rng.randrange(1, 4)
        offsets = [
            start + row * stride + i * size for row in range(rng.randrange(1, 6)) for i in range(columns)
        ]
    else:
        offsets = rng.choices(range(300), k=rng.randrange(1, 9))
    rng.shuffle(offsets)
    return Footprint.of(np.array(offsets), size), {offset + i for offset in offsets for i in range(size)}


def test_footprints_touch_exactly_when_they_share_a_byte():
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        (new, new_bytes), (old, old_bytes) = random_access(rng), random_access(rng)
        combs = np.array(old.combs).T
        touching = combs[:, new.touches(combs)]
        shared = new_bytes & old_bytes
        assert new.may_meet(*touching[:2]).all()
        assert min(map(new.first_shared, touching.T), default=None) == min(shared, default=None)
        outcomes.add(bool(shared))
    assert outcomes == {False, True}


def test_a_slot_is_reused_only_by_a_program_that_follows_its_last_holder():
    slots = Slots(rank=1, ranks=2)
    first, clock = slots.take(BEGINNING)
    slots.give_back(first, clock)
    assert slots.take(BEGINNING)[0] != first
    again, later = slots.take(clock)
    assert again == first and later[first] == clock[first] + 1


def test_clocks_stay_short_in_a_large_grid(monkeypatch):
    monkeypatch.setattr(_clocks, "_EXACT_SLOTS", 8)
    slots, everything, epochs = Slots(rank=0, ranks=1), BEGINNING, set()
    for _ in range(100):
        component, clock = slots.take(BEGINNING)
        epochs.add((component, clock[component]))
        slots.give_back(component, clock)
        everything = join(everything, clock)
    assert everything.size == 9 and len(epochs) == 100


def test_a_loop_of_signals_takes_bounded_room_and_keeps_its_clocks(monkeypatch):
    monkeypatch.setattr(_history, "_FIRST_COLLECTION", 64)
    history, clock = History(mmap.mmap(-1, History.NBYTES), 0, ranks=1), BEGINNING
    for tick in range(1, 1001):
        clock, low = advance(clock, 0), 0 if tick == 1 else 8
        record = Record(low, low + 4, 4, 4, 0, 0, tick, history.release(clock), 0, 0, 0, value=tick)
        history.add_signal(record)
        history.add(history.writes, Footprint.of(np.array([low]), 4), record, clock)
    places = history.writes.records[RELEASED].tolist()
    assert [history.released(place)[0] for place in places] == [1, 1000] and max(places) < 300
    signals = history.visible_signals(8, np.array([997, 0]))
    assert [(s.value, history.released(s.released)[0]) for s in signals] == [(t, t) for t in range(997, 1001)]
