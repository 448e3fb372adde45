"""Running each step in new processes under a time limit, so that a crash or a hang names its step.

Alone, this process starts every rank. Under a launcher it starts only its own, and the launcher's store
carries the outcomes, as it outlives any world.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from multiprocessing.connection import Connection, wait
from typing import Any

import msgspec
import torch.distributed as dist

from tilewire._launchers import launched_as_rank
from tilewire.errors import RankFailure
from tilewire.runtime import World, connect_to_launcher, modules_to_preload, spawn
from tilewire.selftest.anonymity import anonymous
from tilewire.selftest.catalog import STEPS
from tilewire.selftest.options import Options
from tilewire.selftest.step import CannotRun, Failed, Findings, Step, open_world

_WIND_DOWN_SECONDS = 2.0  # after one rank has failed, for the others to say what they saw
_SKEW = timedelta(minutes=1)  # between the launcher's processes


class Status(StrEnum):
    PASSED = "passed"
    SLOW = "slow"
    FAILED = "failed"
    NOT_RUN = "not run"


class Outcome(msgspec.Struct):
    status: Status
    summary: str
    details: Any = None
    seconds: float = 0
    is_secondhand: bool = False  # one rank's account of another's failure


def run_step(name: str, options: Options) -> Outcome:
    began, step = time.monotonic(), STEPS[name]
    if step.needs_gpu and options.mode == "cpu":
        return Outcome(Status.NOT_RUN, "needs a GPU")
    if step.needs_processes and options.mode == "split":
        return Outcome(Status.NOT_RUN, "needs a process for each rank")
    outcome = _overall(_on_every_rank(name, options))
    outcome.seconds = round(time.monotonic() - began, 2)
    return outcome


def wait_for_all() -> None:
    """Under a launcher, until rank 0 has written its report: a rank that left with a failure would end it."""
    if launched_as_rank():
        with suppress(dist.DistError):  # rank 0 has left, and taken the store with it
            _exchange("end", Outcome(Status.PASSED, ""), _SKEW)


def _overall(outcomes: Sequence[Outcome]) -> Outcome:
    gravity = [Status.FAILED, Status.NOT_RUN, Status.SLOW, Status.PASSED]
    return min(outcomes, key=lambda outcome: (gravity.index(outcome.status), outcome.is_secondhand))


def _prefix(name: str) -> str:
    return f"tilewire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/selftest/{name}"


def _exchange(name: str, own: Outcome, patience: timedelta) -> list[Outcome]:
    store, rank, size = connect_to_launcher()
    keys = [f"{_prefix(name)}/outcome/{peer}" for peer in range(size)]
    store.set(keys[rank], msgspec.json.encode(own).decode())
    store.wait(keys, patience)
    return [msgspec.json.decode(store.get(key), type=Outcome) for key in keys]


def _on_every_rank(name: str, options: Options) -> list[Outcome]:
    step = STEPS[name]
    limit = options.time_limit * step.time_limits + options.order_seconds * step.runs_for_a_time
    if process := launched_as_rank():
        connect_to_launcher()  # rank 0 may be the one that serves the store
        with _Processes(name, options, [process.rank], None) as running:
            return _exchange(name, _overall(running.outcomes(limit)), _SKEW + timedelta(seconds=limit))
    ranks = [0] if _runs_as_threads(step, options) else range(options.ranks)
    with (
        tempfile.TemporaryDirectory(prefix="tilewire-") as folder,
        _Processes(name, options, ranks, folder) as running,
    ):
        return running.outcomes(limit)


def _runs_as_threads(step: Step, options: Options) -> bool:
    return options.mode == "split" and not step.makes_worlds


class _Processes:
    """They last until the block ends, so that none takes a peer's exit for its death."""

    def __init__(self, name: str, options: Options, ranks: Iterable[int], folder: str | None) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, *modules_to_preload(options.mode)])
        self._running: dict[Connection, tuple[int, Any]] = {}
        for rank in ranks:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(name, options, rank, folder, theirs))
            process.start()
            theirs.close()
            self._running[ours] = rank, process

    def __enter__(self) -> "_Processes":
        return self

    def __exit__(self, *exception: object) -> None:
        for _, process in self._running.values():
            process.kill()
        for connection, (_, process) in self._running.items():
            process.join()
            connection.close()

    def outcomes(self, limit: float) -> list[Outcome]:
        """In rank order, but those that hung come last: they may only be waiting for one that failed."""
        pending, deadline = list(self._running), time.monotonic() + limit
        ended: dict[Connection, Outcome] = {}
        while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
            for connection in filter(ready.__contains__, pending.copy()):
                pending.remove(connection)
                ended[connection] = self._receive(connection)
                if ended[connection].status is Status.FAILED:
                    deadline = min(deadline, time.monotonic() + _WIND_DOWN_SECONDS)
        hung = Outcome(Status.FAILED, f"did not end within {limit:g} s", is_secondhand=True)
        return [*filter(None, map(ended.get, self._running)), *[hung] * len(pending)]

    def _receive(self, connection: Connection) -> Outcome:
        rank, process = self._running[connection]
        try:
            return msgspec.json.decode(connection.recv_bytes(), type=Outcome)
        except (EOFError, OSError):
            process.join(_WIND_DOWN_SECONDS)
            code = process.exitcode or 0
            how = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
            return Outcome(Status.FAILED, f"rank {rank} {how}")


def _serve(name: str, options: Options, rank: int, folder: str | None, parent: Connection) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent takes Ctrl-C
    ending = threading.Thread(target=_end_with, args=(parent,), daemon=True)
    ending.start()
    try:
        summary, details, is_slow = _run(name, options, rank, folder)
        outcome = Outcome(Status.SLOW if is_slow else Status.PASSED, summary, details)
    except CannotRun as reason:
        outcome = Outcome(Status.NOT_RUN, str(reason))
    except Failed as error:
        outcome = Outcome(Status.FAILED, str(error))
    except Exception as error:
        summary = f"rank {rank} raised {type(error).__name__}: {error}"
        outcome = Outcome(Status.FAILED, summary, is_secondhand=isinstance(error, RankFailure))
    outcome.summary = anonymous(outcome.summary)
    parent.send_bytes(msgspec.json.encode(outcome))
    ending.join()


def _end_with(parent: Connection) -> None:
    wait([parent])
    os._exit(1)


def _run(name: str, options: Options, rank: int, folder: str | None) -> Findings:
    step = STEPS[name]
    os.environ.update(step.variables)
    if _runs_as_threads(step, options):
        return spawn(_run_on, options.ranks, args=(name, options), **options.for_worlds)[0]
    dist.init_process_group("gloo", store=_store(name, rank, folder), rank=rank, world_size=options.ranks)
    if step.makes_worlds:
        return step.run(options)
    with open_world(options) as world:
        return _run_on(world, name, options)


def _run_on(world: World, name: str, options: Options) -> Findings:
    try:
        return STEPS[name].run(world, options)
    except Failed:
        world.raise_if_failed()  # then the wrong answer is only a poisoned one
        raise
    except CannotRun:
        world.close()  # or the other ranks would take this for a failure
        raise


def _store(name: str, rank: int, folder: str | None) -> dist.Store:
    if folder is not None:
        os.environ["LOCAL_RANK"] = str(rank)
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        return dist.FileStore(f"{folder}/store", -1)
    process = launched_as_rank()
    assert process is not None and process.host is not None
    return dist.PrefixStore(_prefix(name), dist.TCPStore(process.host, process.port))
