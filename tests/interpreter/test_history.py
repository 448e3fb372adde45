"""The checker's data structures, against simple models."""

import mmap
import random

import numpy as np
import pytest

from tilewire import TilewireError
from tilewire.interpreter.checker import clocks as clocks_module
from tilewire.interpreter.checker import history as history_module
from tilewire.interpreter.checker import pieces as pieces_module
from tilewire.interpreter.checker.clocks import BEGINNING, Slots, advance, join
from tilewire.interpreter.checker.footprint import Footprint
from tilewire.interpreter.checker.history import History
from tilewire.interpreter.checker.log import RELEASED, TICK, Log, Record

pytestmark = pytest.mark.cpu


def access(offsets, size):
    return Footprint.of(np.array(offsets), size), {offset + i for offset in offsets for i in range(size)}


def random_tile(rng, base=0):
    size, start, stride = rng.choice([1, 2, 4, 8]), base + rng.randrange(200), rng.randrange(1, 60)
    rows, columns = rng.randrange(1, 6), rng.randrange(1, 4)
    offsets = [start + row * stride + i * size for row in range(rows) for i in range(columns)]
    return access(rng.sample(offsets, len(offsets)), size)


def random_scatter(rng, bases=(0,), lanes=range(1, 9)):
    offsets = [rng.choice(bases) + rng.randrange(300) for _ in range(rng.choice(lanes))]
    return access(offsets, rng.choice([1, 2, 4, 8, 21]))


def empty_log():
    return Log(np.frombuffer(mmap.mmap(-1, 8 * Log.WORDS), np.int64), ranks=1)


def at_tick(tick):
    return Record(0, 0, 0, 0, 0, 0, tick, 0, 0, 0, 0)


def clock_at(tick):
    return np.array([tick, 0])


def shared_bytes(log, footprint, clock=BEGINNING):
    """By tick, the first byte that each access not before `clock` shares with `footprint`."""
    near, firsts = log.concurrent(footprint, clock), {}
    for index in log.touching(near, footprint):
        firsts.setdefault(log.table[TICK, index], []).append(log.first_shared(index, footprint))
    return {tick: min(each) for tick, each in firsts.items()}


def test_footprints_touch_exactly_when_they_share_a_byte():
    rng, log, outcomes = random.Random(0), empty_log(), set()
    for _ in range(3000):
        (new, new_bytes), (old, old_bytes) = (
            kind(rng) for kind in rng.choices([random_tile, random_scatter], k=2)
        )
        log.forget_before(clock_at(1))
        log.add(old, at_tick(1), BEGINNING)
        shared = new_bytes & old_bytes
        assert shared_bytes(log, new).get(1) == min(shared, default=None)
        outcomes.add((bool(shared), bool(old.ranges), bool(new.ranges)))
    assert len(outcomes) == 8


@pytest.mark.parametrize("search", ["scan", "index", "crowded index", "index, then scan"])
def test_a_log_finds_just_the_accesses_that_it_has_not_forgotten(monkeypatch, search):
    monkeypatch.setattr(pieces_module, "_SCAN_COST", {"scan": 0, "index, then scan": 1}.get(search, 10**9))
    monkeypatch.setattr(pieces_module, "_STEP_COST", 1)
    if search in ("crowded index", "index, then scan"):
        monkeypatch.setattr(pieces_module, "_slots", lambda starts, bits: (starts >> bits) % 31)
    rng, log, model, bases = random.Random(1), empty_log(), {}, range(0, 8000, 1000)
    for tick in range(1, 400):
        if rng.random() < 0.3:
            footprint, touched = random_tile(rng, rng.choice(bases))
        else:
            footprint, touched = random_scatter(rng, bases, lanes=range(10, 30))
        known = tick - rng.randrange(1, 60)
        expected = {t: min(old & touched) for t, old in model.items() if t > known and old & touched}
        assert shared_bytes(log, footprint, clock_at(known)) == expected
        log.add(footprint, at_tick(tick), BEGINNING)
        model[tick] = touched
        if tick % 37 == 0:
            log.forget_before(clock_at(known))
            model = {t: old for t, old in model.items() if t > known}
        if tick % 53 == 0:
            freed = range(base := rng.choice(bases), base + 1000)
            log.forget_bytes(freed.start, freed.stop)
            model = {t: old.difference(freed) for t, old in model.items()}


def test_scatters_in_a_loop_or_between_barriers_take_bounded_room(monkeypatch):
    monkeypatch.setattr(pieces_module.Pieces, "has_room", lambda pieces, count: len(pieces) + count <= 100)
    rng, log = random.Random(2), empty_log()
    looped, _ = access(rng.sample(range(0, 10**5, 8), 30), 4)
    for tick in range(1, 100):
        log.add(looped, at_tick(tick), clock_at(tick))
    assert shared_bytes(log, looped) == {99: looped.low}
    for tick in range(100, 200):
        log.forget_before(clock_at(tick - 2))
        fresh, _ = access(rng.sample(range(0, 10**5, 8), 30), 4)
        log.add(fresh, at_tick(tick), clock_at(tick))
    assert shared_bytes(log, fresh)[199] == fresh.low
    with pytest.raises(TilewireError, match=r"history is full; world.barrier\(\)"):
        log.add(access(rng.sample(range(0, 10**5, 8), 60), 4)[0], at_tick(200), BEGINNING)


def test_a_scatter_replaces_an_earlier_one_only_if_it_has_all_the_same_bytes():
    log, (whole, offsets) = empty_log(), access([0, 16, 20, 48, 112, 128, 256], 4)
    for tick, footprint in enumerate([whole, whole, access([*offsets - {23}], 1)[0]], 1):
        log.add(footprint, at_tick(tick), clock_at(tick))
    assert shared_bytes(log, Footprint(22, 24)) == {2: 22, 3: 22}
    assert shared_bytes(log, Footprint(23, 24)) == {2: 23}


def test_a_slot_is_reused_only_by_a_program_that_follows_its_last_holder():
    slots = Slots(rank=1, ranks=2)
    first, clock = slots.take(BEGINNING)
    slots.give_back(first, clock)
    assert slots.take(BEGINNING)[0] != first
    again, later = slots.take(clock)
    assert again == first and later[first] == clock[first] + 1


def test_clocks_stay_short_in_a_large_grid(monkeypatch):
    monkeypatch.setattr(clocks_module, "_EXACT_SLOTS", 8)
    slots, everything, epochs = Slots(rank=0, ranks=1), BEGINNING, set()
    for _ in range(100):
        component, clock = slots.take(BEGINNING)
        epochs.add((component, clock[component]))
        slots.give_back(component, clock)
        everything = join(everything, clock)
    assert everything.size == 9 and len(epochs) == 100


def test_a_loop_of_signals_takes_bounded_room_and_keeps_its_clocks(monkeypatch):
    monkeypatch.setattr(history_module, "_FIRST_COLLECTION", 64)
    history, clock = History(mmap.mmap(-1, History.NBYTES), 0, ranks=1), BEGINNING
    for tick in range(1, 1001):
        clock, low = advance(clock, 0), 0 if tick == 1 else 8
        record = Record(low, low + 4, 4, 4, 0, 0, tick, history.release(clock), 0, 0, 0, value=tick)
        history.add_signal(record)
        history.writes.add(Footprint.of(np.array([low]), 4), record, clock)
    places = history.writes.records[RELEASED].tolist()
    assert [history.released(place)[0] for place in places] == [1, 1000] and max(places) < 300
    signals = history.visible_signals(8, np.array([997, 0]))
    assert [(s.value, history.released(s.released)[0]) for s in signals] == [(t, t) for t in range(997, 1001)]
