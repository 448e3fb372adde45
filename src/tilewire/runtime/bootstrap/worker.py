"""The child's side of `spawn`: a process that serves one rank, or in `split` mode all of them."""

import atexit
import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from tilewire.errors import RankFailure
from tilewire.runtime.bootstrap import jobs
from tilewire.runtime.control.node import CLOSE
from tilewire.runtime.control.shared_memory import SharedMemory
from tilewire.runtime.control.shm_store import NO_TIMEOUT, ShmStore
from tilewire.runtime.control.watchdog import flush_open_files, leave_faults_to_parent
from tilewire.runtime.device.cuda_driver import Partition, split_card
from tilewire.runtime.settings import Settings
from tilewire.runtime.world import World

# Streams that share a hardware queue wait for each other, which partitions must never do.
HARDWARE_QUEUES = ("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@dataclass
class Assignment:
    settings: Settings
    size: int
    shm_fd: int
    connections: dict[int, Connection]  # by rank
    # The fork server started earlier, and has the parent's surroundings as they were then.
    environment: dict[str, str]


@dataclass
class Raised:
    """An exception on its way to the parent."""

    pickled: bytes | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        pickled, whole = None, _if_it_survives_pickling(error)
        # Failing both, the parent has the summary and the traceback.
        for args, attributes in (error.args, vars(error)), ((str(error),), {}):
            with contextlib.suppress(Exception):
                pickled = dumps((type(error), args, attributes, whole))
                break
        summary = traceback.format_exception_only(error)[0].strip()
        return cls(pickled, summary, "".join(traceback.format_exception(error)))

    def rebuild(self, rank: int) -> Exception:
        with contextlib.suppress(Exception):
            kind, args, attributes, error = pickle.loads(self.pickled or b"")
            if error is None:  # its constructor takes other arguments than its `args`
                error = kind.__new__(kind)
                error.args = args
                vars(error).update(attributes)
            if isinstance(error, Exception):
                return error
        return RankFailure(f"rank {rank} raised {self.summary}")


def _if_it_survives_pickling(error: BaseException) -> BaseException | None:
    with contextlib.suppress(Exception):
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    return None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A tensor must outlive its rank, and a view must not bring a whole heap along.
        if type(value) is torch.Tensor:
            return jobs.reduce_tensor(value.detach().to("cpu", copy=True))
        return jobs.reduce_received_class(value) if isinstance(value, type) else NotImplemented


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def _pickle_result(result: Any) -> bytes:
    try:
        return dumps(result)
    except Exception as error:
        error.add_note("The function's result must be pickled, to go back to the parent.")
        raise


def serve(assignment: Assignment, stdout: Any, stderr: Any) -> None:
    for inherited, fd in ((stdout, 1), (stderr, 2)):
        os.dup2(inherited, fd)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # so that lines show at once, and ranks' lines do not mix
            stream.reconfigure(line_buffering=True, write_through=False)
    os.set_inheritable(assignment.shm_fd, False)
    os.environ.clear()
    os.environ.update(assignment.environment)
    # The parent takes Ctrl-C, and ends the ranks. Their own children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(
        max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // assignment.size))
    )
    if assignment.settings.mode == "split":
        _serve_partitions(assignment)
    else:
        (rank,) = assignment.connections
        _serve_rank(assignment, rank, None)
    _finalize()


def _finalize() -> None:
    """What Python does as a program ends. A forked process skips it, and would lose what is not yet saved."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_open_files()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def _serve_partitions(assignment: Assignment) -> None:
    os.environ.update([HARDWARE_QUEUES])
    try:
        sms = assignment.settings.sms_per_rank
        partitions = split_card(assignment.size, sms) if assignment.size > 1 or sms else [None]
    except Exception as error:
        for connection in assignment.connections.values():
            connection.send(Raised.of(error))
        return
    threads = [
        threading.Thread(target=_serve_rank, args=(assignment, rank, partition), name=f"rank-{rank}")
        for rank, partition in enumerate(partitions)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _serve_rank(assignment: Assignment, rank: int, partition: Partition | None) -> None:
    connection, settings, sending = assignment.connections[rank], assignment.settings, threading.Lock()

    def send(message: bytes | Raised) -> None:
        with contextlib.suppress(ValueError, OSError):  # it may be closed
            sys.stdout.flush()
        with sending:
            connection.send(message)

    world = None
    try:
        if settings.mode == "gpu":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        elif settings.mode == "split":
            torch.cuda.set_stream(partition.new_stream() if partition else torch.cuda.Stream())
            # Otherwise one thread runs every rank's backward pass, and the first waits for the rest.
            torch.autograd.set_multithreading_enabled(False)
        shm = ShmStore(SharedMemory(os.dup(assignment.shm_fd)), rank, assignment.size)
        world = World(settings, shm, lambda fault: send(Raised.of(fault)), partition)
        while job := connection.recv_bytes():
            fn, args = jobs.unpack(job)
            result = fn(world, *args)
            if not world._launcher.closed:
                world._sync_and_gather(CLOSE, None, timeout=NO_TIMEOUT)
            world.raise_if_failed()
            send(_pickle_result(result))
        world.close()
    except BaseException as error:
        if world and world._control.delivered and isinstance(error, SystemExit):
            error = world._control.fault()  # it was caught, and is still the cause
        send(Raised.of(error))
        if world:
            world._abandon(error)
        leave_faults_to_parent()
