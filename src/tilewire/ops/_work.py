"""Running a collective now, or on a stream of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewire.kernels.stream_sync import tilewire_begin
from tilewire.ops._arguments import Output
from tilewire.ops._plan import Plan
from tilewire.runtime import Launch, Launcher, Step

Calls = Iterable[Sequence[Step]]

# Ranks must agree even about an empty tensor: on another rank it may not be empty.
GREETING_ONLY: Calls = [[Launch(tilewire_begin, 1, (), {"num_warps": 1})]]


class Work:
    """A collective that runs beside the current stream: what `async_op=True` returns."""

    def __init__(self, launcher: Launcher, done: Any, outputs: Sequence[Output], in_use: object) -> None:
        self._launcher, self._done, self._outputs = launcher, done, outputs
        self._in_use: object = in_use
        self._result: Any = None

    def wait(self) -> Any:
        """Make the current stream wait for the collective, and return its result. The host does not wait."""
        self._launcher.control.raise_if_failed()
        self._launcher.device.current_stream().wait_event(self._done)
        if self._result is None:
            self._result, self._in_use = _results(self._launcher, self._outputs), None
        return self._result

    def __del__(self) -> None:
        # torch hands a dropped tensor's memory to the stream that made it, so that stream must wait first.
        if self._in_use is not None and not self._launcher.closed:
            self._launcher.device.current_stream().wait_event(self._done)


def _results(launcher: Launcher, outputs: Sequence[Output]) -> Any:
    launcher.device.settle()
    return outputs[0].result() if len(outputs) == 1 else tuple(output.result() for output in outputs)


def run(launcher: Launcher, plan: Plan, calls: Calls) -> None:
    for steps in calls:
        launcher.run(steps, plan.signature)
    launcher.perform(launcher.device.settle)


def complete(launcher: Launcher, plan: Plan, calls: Calls, async_op: bool, *outputs: Output) -> Any:
    """Queue the calls, and return the result or a `Work`."""
    if not async_op:
        run(launcher, plan, calls)
        return _results(launcher, outputs)
    calls = list(calls)  # their tensors are made on the current stream, and kept until it has waited
    with launcher.aside() as stream:
        for steps in calls:
            launcher.run(steps, plan.signature)
        return Work(launcher, stream.record_event(), outputs, calls)


def words(tensor: torch.Tensor, run: int) -> torch.Tensor:
    """A dense tensor of any type, flat, as the widest integers that keep runs of `run` elements whole."""
    itemsize = tensor.element_size()
    width = 4 if run * itemsize % 16 == 0 else min(itemsize, 4)
    return tensor.detach().view(-1).view({1: torch.int8, 2: torch.int16, 4: torch.int32}[width])
