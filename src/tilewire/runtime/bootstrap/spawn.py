"""The parent's side of `spawn`: starting ranks, giving them work, and ending them whatever happens."""

import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import DupFd
from typing import Any, Self, TypeVar

import torch

from tilewire import interpreter
from tilewire.errors import RankFailure
from tilewire.runtime.bootstrap import jobs, worker
from tilewire.runtime.bootstrap.output import Output
from tilewire.runtime.control.shm_store import create_shm_store, has_started, name_ranks
from tilewire.runtime.settings import (
    DEFAULT_HEAP_SIZE,
    DEFAULT_TIMEOUT,
    MAX_RANKS,
    Settings,
    make_settings,
    whole_number,
)

_T = TypeVar("_T")

_WIND_DOWN_SECONDS = 1.5  # after one rank has failed, for the others to say what they saw


class _RankTraceback(Exception):
    """Shown as the cause of a rank's error."""


class _Inherited:
    """A file descriptor of the parent; it arrives in the child as a number."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (DupFd(self._fd),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


def modules_to_preload(mode: str) -> list[str]:
    interpreted = ["tilewire.interpreter.heap", "tilewire.interpreter.triton.launch"] if mode == "cpu" else []
    return ["tilewire.ops", *interpreted, "tilewire.runtime.bootstrap.forkserver"]


class Ranks:
    """A set of ranks that runs one function after another in the same world. Any failure ends it."""

    def __init__(self, size: int, settings: Settings) -> None:
        self.size, self.settings = whole_number("ranks", size, 1, MAX_RANKS), settings
        self._shm = create_shm_store(self.size)
        self._connections: dict[int, Connection] = {}
        self._processes: dict[int, Any] = {}  # by rank; in `split` mode they are all one
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(modules_to_preload(settings.mode))
        self._output = Output()
        everyone = range(self.size)
        try:
            for ranks in [list(everyone)] if settings.mode == "split" else [[rank] for rank in everyone]:
                theirs = {}
                for rank in ranks:
                    self._connections[rank], theirs[rank] = context.Pipe()
                shm_fd: Any = _Inherited(self._shm.fd)
                assignment = worker.Assignment(settings, self.size, shm_fd, theirs, dict(os.environ))
                process = context.Process(
                    target=worker.serve, args=(assignment, *map(_Inherited, self._output.fds))
                )
                process.start()
                self._processes.update(dict.fromkeys(ranks, process))
                for connection in theirs.values():
                    connection.close()
        except BaseException:
            self._kill()
            raise

    @property
    def alive(self) -> bool:
        return bool(self._processes)

    def run(self, fn: Callable[..., _T], *args: Any) -> list[_T]:
        """`fn(world, *args)` on every rank."""
        job = jobs.pack(fn, args)
        try:
            self._send(job)
            return self._collect()
        except BaseException:
            self._kill()
            raise

    def close(self) -> None:
        """Wait for the ranks to end, however long their threads take, and raise if one ends badly."""
        try:
            self._send(b"")
            running = {process.sentinel: process for process in self._processes.values()}
            while running:
                for sentinel in self._output.wait(running):
                    running.pop(sentinel).join()
            for rank, process in self._processes.items():
                if isinstance(raised := _receive(self._connections[rank]), worker.Raised):
                    raise _rebuild(rank, raised)
                if process.exitcode:
                    raise self._explain_deaths([rank])
        finally:
            self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, message: bytes) -> None:
        for connection in self._connections.values():
            try:
                connection.send_bytes(message)
            except OSError:
                continue  # the rank is gone, and collecting says why

    def _collect(self) -> list[Any]:
        results: dict[int, bytes] = {}
        errors: list[Exception] = []
        deaths: list[int] = []
        pending = dict(self._connections)
        deadline = None
        while pending and (deadline is None or time.monotonic() < deadline):
            # A rank's own children can hold its pipe open, so watch the process as well.
            sentinels = {self._processes[rank].sentinel for rank in pending}
            ready = self._output.wait(
                [*pending.values(), *sentinels], deadline and deadline - time.monotonic()
            )
            for rank in [r for r in pending if pending[r] in ready or self._processes[r].sentinel in ready]:
                message = _receive(pending.pop(rank))
                if isinstance(message, bytes):
                    results[rank] = message
                    continue
                deadline = deadline or time.monotonic() + _WIND_DOWN_SECONDS
                if message is None:
                    deaths.append(rank)
                else:
                    errors.append(_rebuild(rank, message))
        if deadline is None:
            return [pickle.loads(results[rank]) for rank in range(self.size)]
        # A RankFailure is one rank's account of another, so it is the last choice.
        causes = [error for error in errors if not isinstance(error, RankFailure)]
        raise (causes or ([self._explain_deaths(deaths)] if deaths else errors))[0]

    def _explain_deaths(self, deaths: list[int]) -> RankFailure:
        process = self._processes[deaths[0]]
        process.join(_WIND_DOWN_SECONDS)
        who = name_ranks([rank for rank, theirs in self._processes.items() if theirs is process])
        if self.settings.mode == "split":
            who = f"the process of {who}"
        if process.exitcode is not None and process.exitcode < 0:
            number, names = -process.exitcode, {known.value: known.name for known in signal.Signals}
            return RankFailure(f"{who} was killed by {names.get(number, f'signal {number}')}")
        exited = f"{who} exited early, with status {process.exitcode}"
        if has_started(self._shm, deaths[0]):
            return RankFailure(exited)
        return RankFailure(
            f"{exited}, while it imported the script. A script must be a file, and must call tw.spawn "
            'only under `if __name__ == "__main__":`'
        )

    def _kill(self) -> None:
        processes, self._processes = set(self._processes.values()), {}
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        while self._connections:
            self._connections.popitem()[1].close()
        self._output.close()


def _receive(connection: Connection) -> bytes | worker.Raised | None:
    try:
        return connection.recv() if connection.poll() else None
    except (EOFError, OSError):
        return None


def _rebuild(rank: int, raised: worker.Raised) -> Exception:
    error = raised.rebuild(rank)
    error.add_note(f"(raised on rank {rank})")
    error.__cause__ = _RankTraceback(f"on rank {rank}\n{raised.traceback}")
    return error


def spawn(
    fn: Callable[..., _T],
    ranks: int,
    *,
    args: Sequence[Any] = (),
    mode: str = "auto",
    link: str = "device",
    heap_size: int = DEFAULT_HEAP_SIZE,
    workspace_size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    check: "bool | interpreter.Check" = False,
    compile_ahead: bool = True,
    sms_per_rank: int | None = None,
) -> list[_T]:
    """Run `fn(world, *args)` on `ranks` ranks of this machine, and return their results in rank order.

    `fn` may come from a module, a script or a notebook, and may be a closure. A script must guard its call
    with `if __name__ == "__main__"`. Tensors in the results come back on the CPU.
    The first rank's error is raised here, with its type and traceback.
    It returns once the ranks have exited, and so after their threads that are not daemons. Each rank starts
    with random seeds of its own.

    Args:
        mode: "gpu" (a process for each rank), "split" (partitions of one GPU), "cpu" (the interpreter), or
            "auto": "gpu" where there is one, else "cpu".
        link: "device" keeps the heap in GPU memory; "host" keeps it in pinned host memory.
        heap_size: bytes for each rank's symmetric tensors.
        workspace_size: further bytes through which operations pass ordinary tensors, in pieces if need be.
            By default half of `heap_size`, and at most 512 MiB.
        timeout: seconds for one wait, never for the job.
        check: True or a `tw.Check` runs the race checker, in `cpu` mode.
        compile_ahead: whether a first call also compiles the kernels of all other token counts.
        sms_per_rank: in `split` mode, the SMs of each partition. By default the ranks share the whole GPU.
    """
    if isinstance(args, str | Mapping | torch.Tensor) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple of arguments, such as (x,); got {type(args)}")
    settings = make_settings(
        mode, link, heap_size, workspace_size, timeout, check, compile_ahead, sms_per_rank
    )
    with Ranks(ranks, settings) as running:
        return running.run(fn, *args)
