"""A command that a launcher runs once for each rank. Importing this does not load torch."""

import contextlib
import os
import sys
from datetime import timedelta

from tilewire._launchers import launched_as_rank


def is_main_process() -> bool:
    """Whether this is the process that prints, and writes the files."""
    process = launched_as_rank()
    return process is None or process.rank == 0


def wait_for_the_report() -> None:
    """A launcher ends all ranks once one has failed, so none may leave while rank 0 still writes.

    They synchronise through the launcher's store, because a failure has ended their world.
    """
    from torch.distributed import DistError

    from tilewire.runtime import DEFAULT_TIMEOUT, connect_to_launcher, under_launcher

    if not under_launcher():
        return
    sys.stdout.flush()
    key = f"tilewire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/reported"
    with contextlib.suppress(DistError):  # rank 0 is too late, or has left and taken the store with it
        store, rank, _ = connect_to_launcher()
        if rank == 0:
            store.set(key, "")
        else:
            store.wait([key], timedelta(seconds=DEFAULT_TIMEOUT))
