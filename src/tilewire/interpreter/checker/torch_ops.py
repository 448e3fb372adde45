"""Shows the race checker what torch's own operations do to symmetric tensors.

On a GPU each is a kernel on the current stream, and so it counts here.
"""

import functools
import re
from typing import Any

import torch

from tilewire.interpreter.checker.checker import Checker
from tilewire.interpreter.core import memory
from tilewire.interpreter.core.modes import LOAD, STORE, Mode
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.streams import current_stream
from tilewire.interpreter.core.torch_hooks import TorchHooks, tensors_in
from tilewire.interpreter.core.work import Work

# These use only the elements that their other arguments choose.
_UNSEEN = re.compile(r"::(put|take)|index|gather|scatter|masked|embedding")
_COPIES_TO_HOST = ("cpu", "tolist", "__repr__", "__format__")  # a GPU's tensor has no numpy()


@functools.cache
def _arguments(op: Any) -> tuple[tuple[str, Mode], ...]:
    """How `op` uses each of its arguments; nothing if it is not to be seen."""
    if _UNSEEN.search(op._schema.name):
        return ()
    return tuple(
        (a.name, STORE if a.alias_info and a.alias_info.is_write else LOAD) for a in op._schema.arguments
    )


def _checkers() -> list[Checker]:
    return [observer for observer in scheduler.observers if isinstance(observer, Checker)]


def _submit(name: str, uses: list[tuple[torch.Tensor, Mode]], *, blocks_host: bool) -> None:
    checkers = _checkers()
    symmetric = [(x, mode) for x, mode in uses if any(c.heap.holds(x.data_ptr()) for c in checkers)]
    if symmetric:
        body = functools.partial(memory.observe_tensors, symmetric)
        current_stream().submit(Work(f"torch's {name}", body, [("", x) for x, _ in symmetric]))
    # Any other tensor might be in the host's memory on a GPU too, and then reading it would order nothing.
    if blocks_host and (symmetric or any(c.has_seen(x) for c in checkers for x, _ in uses)):
        current_stream().synchronize()


def _before_operation(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    uses = [
        (tensor, mode)
        for position, (name, mode) in enumerate(_arguments(op))
        for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name))
    ]
    returns_a_number = torch.Tag.data_dependent_output in op.tags  # as item() and torch.equal do
    _submit(op._schema.name.removeprefix("aten::"), uses, blocks_host=returns_a_number)


def _before_readback(method: str, tensor: torch.Tensor) -> None:
    if method in _COPIES_TO_HOST:
        _submit(method, [(tensor, LOAD)], blocks_host=True)


_hooks = TorchHooks(_before_operation, _before_readback)


def update_hooks() -> None:
    """Start or stop watching on this thread, as checked heaps open and close."""
    wanted, watching = bool(_checkers()), _hooks.is_innermost
    if wanted and not watching:
        _hooks.__enter__()
    elif watching and not wanted:
        _hooks.__exit__()
