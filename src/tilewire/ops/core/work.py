"""What `async_op=True` returns."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard

from tilewire.runtime import Launcher

_LAZY_SIGNS = DispatchKeySet(DispatchKey.Negative).add(DispatchKey.Conjugate)


def record_stream(tensors: Sequence[Tensor], stream: Any) -> None:
    """For a negated or conjugated view, torch would record a copy, and then write that back into it."""
    with _ExcludeDispatchKeyGuard(_LAZY_SIGNS):
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(stream)


class Work:
    """A collective that runs beside the current stream: what `async_op=True` returns."""

    def __init__(self, launcher: Launcher, stream: Any, result: Any, in_use: Sequence[Tensor]) -> None:
        self._launcher, self._done, self._result = launcher, stream.record_event(), result
        self._in_use = in_use

    def wait(self) -> Any:
        """Make the current stream wait for the collective, and return its result. The host does not wait."""
        self._launcher.control.raise_if_failed()
        self._join()
        self._launcher.device.settle()
        return self._result

    def _join(self) -> None:
        """torch hands a dropped tensor's memory to the stream that made it, which need not be this one."""
        stream = self._launcher.device.current_stream()
        stream.wait_event(self._done)
        record_stream(self._in_use, stream)
        self._in_use = ()

    def _arranged(self, arrange: Callable[[Any], Any]) -> "Work":
        """For an operation whose result is not the plain tuple of its tensors."""
        self._result = arrange(self._result)
        return self

    def __del__(self) -> None:
        if self._in_use and not self._launcher.closed:
            self._join()


class OrderedWork(Work):
    """A collective that has kept its place on the stream, as in a traced graph, so there is no wait."""

    _in_use = ()

    def __init__(self, result: Any) -> None:
        self._result = result

    def wait(self) -> Any:
        return self._result
