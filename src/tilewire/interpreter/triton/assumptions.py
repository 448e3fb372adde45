"""A false `tl.assume` is the program's bug, but a GPU runs on, and so does the interpreter."""

import fcntl
import functools
import warnings
import zlib

from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.sites import kernel_site


def report_false_assumption() -> None:
    _report(*kernel_site()[-1])


@functools.cache
def _report(file: str, line: int) -> None:
    if _is_first_rank_at(f"{file}:{line}"):
        message = (
            f"this tl.assume is false in {scheduler.program}; a GPU's compiler may make wrong code from it"
        )
        warnings.warn_explicit(message, RuntimeWarning, file, line)


def _is_first_rank_at(place: str) -> bool:
    """The first rank takes a lock that stands for `place`, and keeps it."""
    try:
        for heap in scheduler.heaps[:1]:
            if heap.shared_fd is not None:
                fcntl.lockf(heap.shared_fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(place.encode()))
    except (BlockingIOError, PermissionError):
        return False
    return True
