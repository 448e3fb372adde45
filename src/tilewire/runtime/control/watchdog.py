"""A thread that notices the faults that a rank's own thread cannot, and ends a rank that ignores one."""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tilewire.errors import MismatchError, RankFailure, TilewireError
from tilewire.runtime.control.node import CLOSE, Control, left_early

_PERIOD_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # for the rank's own thread to find the fault and raise it with a traceback


def end_process(error: BaseException) -> NoReturn:
    sys.stdout.flush()
    print(f"tilewire: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)


_unforgiven: list[BaseException] = []


def never_exit_cleanly(error: BaseException) -> None:
    """A process whose world faulted must not report success, even if it caught the exception."""
    _unforgiven.append(error)


def leave_faults_to_parent() -> None:
    """For a rank of `spawn` that has sent its error, which the parent raises."""
    _unforgiven.clear()


def flush_open_files() -> None:
    """A process that ends by `os._exit` would lose what they hold."""
    for file in gc.get_objects():
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(ValueError):  # it is closed
                file.flush()


@atexit.register  # on import, so that it runs after the handlers that the program adds
def _exit_with_failure() -> None:
    if _unforgiven:
        try:
            flush_open_files()
        finally:
            end_process(_unforgiven[0])


def _is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in "ZX"


class Watchdog:
    def __init__(self, control: Control, on_ignored: Callable[[Exception], None]) -> None:
        self._control, self._on_ignored = control, on_ignored
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tilewire-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        control = self._control
        while not control.failed:
            fault = self._look()
            # A fault must last: ranks exit once the last barrier is over, and reports change word by word.
            if self._stopped.wait(_PERIOD_SECONDS * (5 if fault else 1)):
                return
            if fault and (fault := self._look()) and not control.failed:
                control.shm.post_failure(fault)
        if not self._stopped.wait(_GRACE_SECONDS) and not control.delivered:
            self._on_ignored(control.fault())

    def _look(self) -> TilewireError | None:
        return self._dead_peer() or self._peer_stopped_short() or self._peer_in_another_call()

    def _dead_peer(self) -> TilewireError | None:
        for rank, pid in enumerate(self._control.shm.pids()):
            if pid not in (0, os.getpid()) and not _is_running(pid):
                return RankFailure(f"rank {rank} (process {pid}) died")
        return None

    def _peer_stopped_short(self) -> TilewireError | None:
        """A peer waits for us on the host, while our kernel waits in a launch that it never made."""
        control = self._control
        begun = control.shm.begun(control.rank)
        for rank, topic, progress in control.shm.waiting_ahead(control.rank):
            if progress.launches >= 0 and begun.exceeds(progress):
                if topic == CLOSE:
                    return left_early(rank, control.rank, control.activity)
                return MismatchError(
                    f"ranks make different calls:\n  rank {control.rank}: {control.activity}\n"
                    f"  rank {rank}: {topic}"
                )
        return None

    def _peer_in_another_call(self) -> TilewireError | None:
        """Where calls are the same, no rank can be ahead in launches and behind in operations."""
        control = self._control
        ours = control.shm.begun(control.rank)
        for rank in range(control.size):
            theirs = control.shm.begun(rank)
            if ours.launches > theirs.launches and ours.operations < theirs.operations:
                return MismatchError(
                    f"ranks make different calls:\n  rank {control.rank}: world.launch, after which it had "
                    f"begun {ours}\n  rank {rank}: an operation, after which it had begun {theirs}"
                )
        return None
