"""Weakens each signal and each wait of the shipped kernels in turn; the checker must notice every time.

A mutant is one path of calls from a kernel down to a signal or a wait, so a helper that several kernels
share is mutated once for each. Paths are found by running the workloads, and held against the source.
"""

import ast
import contextlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import tilewire as tw
from examples.find_a_race import pass_right
from tests.interpreter.workloads import EVERY_ALGORITHM, SMALL_WORLD, Compressed, Experts, make_workload
from tilewire import kernels as _kernels
from tilewire.interpreter.checker.accesses import Accesses
from tilewire.interpreter.core import sites as _sites
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.triton.emulator import Emulator
from tilewire.language.target import install

pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.timeout(900)]

KERNELS = Path(_kernels.__file__).parent


class Step(NamedTuple):
    kind: str  # "signal" or "wait"
    sem: str
    calls: tuple[tuple[str, str, int], ...]  # function, file and line, from the kernel down

    @property
    def is_handshake(self):
        return any(function.endswith("_handshake") for function, _, _ in self.calls)

    def __str__(self):
        path = " > ".join(f"{function}:{line}" for function, _, line in self.calls)
        return f"{self.sem} {self.kind} in {path}"


class Mutator(Emulator):
    """Notes the steps that run, and weakens `target`: it orders nothing, or if it never did, loses scope."""

    def __init__(self, target=None, remove=False):
        self.target, self.remove, self.steps = target, remove, set()

    def load(self, ptr, mask, sem, scope):
        if self._is_target("wait", mask, sem):
            if self.remove:
                spin = next(frame for frame in _sites.kernel_frames() if frame.f_code.co_name == "spin")
                return spin.f_locals["value"]
            sem, scope = weakened(sem, scope)
        return super().load(ptr, mask, sem, scope)

    def store(self, ptr, value, mask, sem, scope):
        if not self._is_target("signal", mask, sem):
            super().store(ptr, value, mask, sem, scope)
        elif not self.remove:
            super().store(ptr, value, mask, *weakened(sem, scope))

    def _is_target(self, kind, mask, sem):
        frames = reversed(_sites.kernel_frames())
        calls = tuple((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        if not mask.handle.data.any() or any(file.endswith("faults.py") for _, file, _ in calls):
            return False
        self.steps.add(step := Step(kind, sem, calls))
        return step == self.target


def weakened(sem, scope):
    return "relaxed", "gpu" if sem == "relaxed" else scope


@contextlib.contextmanager
def races_noted(mutator):
    """A race would end the world. Weaker order changes no value, so one world can serve every mutant."""
    races, look = [], Accesses._look_for_race

    def look_and_go_on(*args):
        try:
            look(*args)
        except tw.RaceError as race:
            races.append(str(race))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Accesses, "_look_for_race", look_and_go_on)
        patch.setattr(scheduler.heaps[0], "_on_fault", lambda error: None)
        install(mutator)
        try:
            yield races
        finally:
            install(Emulator())


def everyones(world, items):
    return [item for theirs in world._sync_and_gather("comparing notes", items) for item in theirs]


def scenarios(world):
    """Each is a function to run, and the workload that it calls."""
    cases = [(*case, symmetric) for symmetric in (False, True) for case in EVERY_ALGORITHM]
    for case in [*cases, *zip(Experts.STAGES), *Compressed.CASES, ("split_k",), ("halves",)]:
        workload = make_workload(world, *case)
        yield (lambda w=workload: (w(), w.take_over_the_workspace())), case
    inbox, flag, out = world.zeros(128), world.zeros(1, dtype=torch.int32), torch.empty(128)
    arguments = out, inbox, flag, world.peers, 128, True
    yield (lambda: [world.launch(pass_right, (1,), *arguments) for _ in range(2)]), None


def weaken_each_step(world):
    """The steps whose weakening is a race, and the others, each with a workload that takes it."""
    caught, survivors = set(), {}
    for scenario, case in scenarios(world):
        with races_noted(watcher := Mutator()) as races:
            scenario()
            steps, clean = set(everyones(world, watcher.steps)), not everyones(world, races)
        if not clean:  # it would seem to catch anything, and `test_shipped_kernels` fails for it
            continue
        for step in sorted(steps - caught):
            with races_noted(Mutator(step)) as races:
                scenario()
                world.barrier()
                if everyones(world, races):
                    caught.add(step)
                else:
                    survivors.setdefault(step, case)
    return caught, {step: case for step, case in survivors.items() if step not in caught}


@pytest.fixture(scope="module")
def mutants(ranks):
    return ranks(2, check=True, **SMALL_WORLD).run(weaken_each_step)[0]


def test_weakening_any_step_but_a_handshake_is_a_race(mutants):
    _, survivors = mutants
    assert [str(s) for s in survivors if not s.is_handshake] == []


def call_without(world, step, case, ranks_differ):
    workload = make_workload(world, *case, num_stages=1 + world.rank * ranks_differ)
    install(Mutator(step, remove=True))
    try:
        workload()
    finally:
        install(Emulator())
    return "finished"


def test_a_handshake_that_orders_nothing_cannot_be_removed(ranks, mutants):
    """Where a later step orders the data, the handshake is there to catch ranks that make different calls."""

    def run(*args):
        return ranks(2, check=True, **SMALL_WORLD).run(call_without, *args)

    _, survivors = mutants
    for step, case in ((step, case) for step, case in survivors.items() if step.is_handshake):
        if step.kind == "signal":
            with pytest.raises(tw.RaceError, match="deadlock"):
                run(step, case, False)
        else:
            assert run(step, case, True) == ["finished"] * 2, step
            with pytest.raises(tw.MismatchError):
                run(None, case, True)


def calls_that_signal_or_wait():
    """The file and line of each call, in the operations' kernels, that leads to a signal or a wait.

    Split-K's wait is the same whatever kernel the GEMM is in, so one path to it stands for all.
    """

    def qualified(name, path):
        return f"{path}:{name}" if name.startswith("_") else name

    calls = [
        (qualified(function.name, path), qualified(ast.unparse(call.func), path), str(path), call.lineno)
        for path in KERNELS.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and ast.unparse(call.func) != "sum_splits"
    ]
    leading = {"atomic_store", "release", "spin", "reached", "signal", "wait", "barrier"}
    while more := {caller for caller, callee, _, _ in calls if callee in leading} - leading:
        leading |= more
    return {(file, line) for _, callee, file, line in calls if callee in leading}


def test_every_signal_and_wait_in_the_source_has_a_mutant(mutants):
    caught, survivors = mutants
    mutated = {(file, line) for step in [*caught, *survivors] for _, file, line in step.calls}
    in_source = calls_that_signal_or_wait()
    assert len(in_source) > 50
    assert sorted(in_source - mutated) == []
