"""Streams, events and copies, with the interface of `torch.cuda`'s."""

import threading
import time
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from tilewire.errors import TilewireError
from tilewire.interpreter.core import memory, raw
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.torch_hooks import TorchHooks, tensors_in
from tilewire.interpreter.core.work import Work

_host = threading.RLock()  # the scheduler serves one host thread at a time


def _finish(works: list[Work]) -> None:
    with _host:
        if any(work.unfinished for work in works):
            with scheduler.environment:
                scheduler.finish(works)


class Event:
    """A point in a stream. Its time is when the interpreter gets there."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._after: tuple[Work, ...] = ()
        self._is_timed, self._times = enable_timing, list[float]()

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        if self._is_timed:
            self._times = times = []
            stream.submit(Work("an event", lambda: times.append(time.perf_counter()), []))
        self._after = tuple(stream._after)

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        _finish(list(self._after))
        for observer in scheduler.observers:
            observer.synchronized(self._after)

    def query(self) -> bool:
        """Work runs only while the host waits, so asking waits."""
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        _finish([*self._after, *end_event._after])
        if not (self._times and end_event._times):
            raise ValueError("both events must be made with enable_timing=True, and recorded")
        return (end_event._times[0] - self._times[0]) * 1e3


class Stream:
    """A queue of launches and copies. They run whenever the host waits, interleaved with other streams'.

    The host waits for each piece of work on the default stream, as it does for torch's CPU operations.
    """

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self._after: list[Work] = []  # what the next piece of work must follow

    @property
    def cuda_stream(self) -> int:
        """A number that tells streams apart."""
        return 0 if self is _default else id(self)

    def __enter__(self) -> "Stream":
        _entered.set((*_entered.get(), self))
        if self is not _default:
            _in_order.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if self is not _default:
            _in_order.__exit__()
        _entered.set(_entered.get()[:-1])

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        self._after = list(dict.fromkeys([*self._after, *event._after]))
        if self is _default:
            _finish(self._after)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def submit(self, work: Work) -> None:
        with _host:
            work.after, self._after = self._after, [work]
            for observer in reversed(scheduler.observers):
                observer.submitted(work)
            scheduler.queue.append(work)
            if self is _default:
                _finish([work])


def _wait_to_operate(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """torch's operations run at once, so one that queued work could bear on first runs its stream so far."""
    if any(map(_is_in_reach, tensors_in(*args, *kwargs.values()))):
        _catch_up(op)


def wait_to_read(method: str, tensor: torch.Tensor) -> None:
    """On a GPU, a copy to the host waits for the current stream. Any other `to` is like an operation."""
    if not scheduler.running and (method != "to" or _is_in_reach(tensor)):
        _catch_up(f"{method}()")


def _catch_up(cause: object) -> None:
    try:
        _finish(current_stream()._after)
    except TilewireError as error:
        error.add_note(f"In cpu mode, the host had to run this stream before it could run {cause}.")
        raise


def _is_in_reach(tensor: torch.Tensor) -> bool:
    """Whether it is symmetric, or queued work has it as an argument or in a table of pointers."""
    storage = tensor.untyped_storage()
    start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    def leads_here(argument: torch.Tensor) -> bool:
        theirs = argument.untyped_storage()
        if theirs.data_ptr() < stop and start < theirs.data_ptr() + theirs.nbytes():
            return True
        if argument.dtype not in (torch.int64, torch.uint64) or not argument.numel():
            return False
        strides = [8 * stride for stride in argument.stride()]
        words = raw.view(argument.data_ptr(), argument.shape, strides, np.dtype(np.int64))
        return bool(((words >= start) & (words < stop)).any())

    arguments = (argument for work in scheduler.queue for _, argument in work.tensors)
    return any(heap.holds(start) for heap in scheduler.heaps) or any(map(leads_here, arguments))


_default, _in_order = Stream(), TorchHooks(_wait_to_operate, wait_to_read)
_entered: ContextVar[tuple[Stream, ...]] = ContextVar("streams", default=(_default,))


def current_stream() -> Stream:
    return _entered.get()[-1]


def default_stream() -> Stream:
    return _default


def set_stream(stream: Stream) -> None:
    """Make `stream` current, in place of the one that was entered last."""
    if len(_entered.get()) > 1:
        current_stream().__exit__()
    stream.__enter__()


def synchronize() -> None:
    """Finish the work on every stream."""
    _finish(list(scheduler.queue))
    for observer in scheduler.observers:
        observer.synchronized(None)


def copy(dst: torch.Tensor, src: torch.Tensor) -> None:
    """Queue a copy engine's copy on the current stream."""
    if dst.shape != src.shape or dst.dtype != src.dtype:
        raise ValueError(
            f"cannot copy {src.dtype} {tuple(src.shape)} to {dst.dtype} {tuple(dst.shape)}: they must match"
        )
    if dst.numel():
        current_stream().submit(Work("a copy", lambda: memory.copy(dst, src), [("dst", dst), ("src", src)]))
