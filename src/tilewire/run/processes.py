"""Runs a command's processes, and ends all their descendants if one fails or the user interrupts."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.02
_WIND_DOWN_SECONDS = 1.5  # after one rank has failed, for the others to say what they saw
_GRACE_SECONDS = 5.0  # between asking a process to end and killing it

_prctl = ctypes.CDLL(None).prctl


def run_processes(command: Sequence[str], environments: Sequence[Mapping[str, str]]) -> int:
    """Run `command` in each environment. Returns the status of the first to fail, as a shell gives it.

    They stay in this process group, so that they can read the terminal and Ctrl-C reaches them.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to this process, and so can be found
    interrupts: list[int] = []
    heeded = [number for number in _INTERRUPTS if signal.getsignal(number) != signal.SIG_IGN]  # as by nohup
    handlers = {
        number: signal.signal(number, lambda number, _: interrupts.append(number)) for number in heeded
    }
    earlier, running, status = set(_descendants(os.getpid(), set())), list[subprocess.Popen[bytes]](), 1
    try:
        for environment in environments:
            running.append(subprocess.Popen(command, env=environment, preexec_fn=_die_with_parent))
        status = _supervise(running, interrupts)
        return status
    finally:
        if status or interrupts:
            _kill_descendants(earlier)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _supervise(running: list[subprocess.Popen[bytes]], interrupts: list[int]) -> int:
    statuses: list[int] = []  # in the order in which the processes ended

    def wait(seconds: float, *, for_failure: bool = False) -> None:
        deadline, seen = time.monotonic() + seconds, 0 if for_failure else len(interrupts)
        while running and time.monotonic() < deadline and len(interrupts) == seen:
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                running.remove(process)
                statuses.append(process.returncode if process.returncode >= 0 else 128 - process.returncode)
            if for_failure and any(statuses):
                return

    wait(float("inf"), for_failure=True)
    if not interrupts:
        wait(_WIND_DOWN_SECONDS)
    request = interrupts[0] if interrupts else signal.SIGTERM
    if request != signal.SIGINT or not _is_in_foreground():  # a second one would break into their clean-up
        for process in running:
            process.send_signal(request)
    wait(_GRACE_SECONDS)
    return next(filter(None, statuses), 128 + request if running else 0)


def _is_in_foreground() -> bool:
    """Whether a terminal sends Ctrl-C to this process group."""
    _, _, group, _, _, foreground, *_ = _status_fields(Path("/proc/self"))
    return group == foreground


def _status_fields(process: Path) -> list[str]:
    """Those after the name: state, parent, group, session, terminal, the terminal's group, and more."""
    return (process / "stat").read_text(errors="replace").rpartition(")")[2].split()


def _descendants(root: int, spared: set[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            _, parent, *_ = _status_fields(process)
            if int(process.name) not in spared:
                children.setdefault(int(parent), []).append(int(process.name))
    found = list(children.get(root, ()))
    for pid in found:
        found += children.get(pid, ())
    return found


def _kill_descendants(spared: set[int]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while (left := _descendants(os.getpid(), spared)) and time.monotonic() < deadline:
        for pid in left:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)  # each becomes this process's child in the end
        time.sleep(_POLL_SECONDS)
