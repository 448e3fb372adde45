"""Streams, events and copies, with the part of `torch.cuda`'s interface that the runtime needs."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from tilewire.errors import TilewireError
from tilewire.interpreter import _memory as memory
from tilewire.interpreter._dispatch import OperationWatcher, tensors_in
from tilewire.interpreter._language import interpreting
from tilewire.interpreter._scheduler import Work, scheduler

_host = threading.RLock()  # the scheduler serves one host thread at a time


def _finish(works: list[Work]) -> None:
    with _host:
        if any(work.unfinished for work in works):
            with interpreting:
                scheduler.finish(works)


@dataclass(frozen=True)
class Event:
    """A point in a stream, from `Stream.record_event`."""

    _after: tuple[Work, ...] = ()

    def synchronize(self) -> None:
        _finish(list(self._after))
        for checker in scheduler.checkers:
            checker.synchronized(self._after)


class Stream:
    """A queue of launches and copies. They run whenever the host waits, interleaved with other streams'.

    The host waits for each piece of work on the default stream, as it does for torch's CPU operations.
    """

    def __init__(self) -> None:
        self._after: list[Work] = []  # what the next piece of work must follow

    def __enter__(self) -> "Stream":
        _entered.set((*_entered.get(), self))
        if self is not _default:
            _in_order.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if self is not _default:
            _in_order.__exit__(None, None, None)
        _entered.set(_entered.get()[:-1])

    def record_event(self) -> Event:
        return Event(tuple(self._after))

    def wait_event(self, event: Event) -> None:
        self._after = list(dict.fromkeys([*self._after, *event._after]))
        if self is _default:
            _finish(self._after)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def submit(self, work: Work) -> None:
        with _host:
            work.after, self._after = self._after, [work]
            for checker in reversed(scheduler.checkers):
                checker.submitted(work)
            scheduler.queue.append(work)
            if self is _default:
                _finish([work])


def _catch_up(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """torch's operations run at once, so one that queued work could bear on first runs its stream so far."""
    queued = {tensor.untyped_storage().data_ptr() for work in scheduler.queue for _, tensor in work.tensors}
    used = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(*args, *kwargs.values())}
    if used & queued or any(heap.holds(address) for heap in scheduler.heaps for address in used):
        try:
            _finish(current_stream()._after)
        except TilewireError as error:
            error.add_note(f"In cpu mode, the host had to run this stream before it could run {op}.")
            raise


_default, _in_order = Stream(), OperationWatcher(_catch_up)
_entered: ContextVar[tuple[Stream, ...]] = ContextVar("streams", default=(_default,))


def current_stream() -> Stream:
    return _entered.get()[-1]


def synchronize() -> None:
    """Finish the work on every stream."""
    _finish(list(scheduler.queue))
    for checker in scheduler.checkers:
        checker.synchronized(None)


def copy(dst: torch.Tensor, src: torch.Tensor) -> None:
    """Queue a copy engine's copy on the current stream."""
    if dst.shape != src.shape or dst.dtype != src.dtype:
        raise ValueError(
            f"cannot copy {src.dtype} {tuple(src.shape)} to {dst.dtype} {tuple(dst.shape)}: they must match"
        )
    if dst.numel():
        current_stream().submit(Work("a copy", lambda: memory.copy(dst, src), [("dst", dst), ("src", src)]))
