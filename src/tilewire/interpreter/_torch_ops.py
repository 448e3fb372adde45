"""Shows the race checker what torch's own operations do to symmetric tensors.

On a GPU each is a kernel on the current stream, and so it counts here.
"""

import functools
import re
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tilewire.interpreter import _memory as memory
from tilewire.interpreter._dispatch import OperationWatcher, tensors_in
from tilewire.interpreter._modes import LOAD, STORE, Mode
from tilewire.interpreter._scheduler import Work, scheduler
from tilewire.interpreter._streams import current_stream

# These use only the elements that their other arguments choose.
_UNSEEN = re.compile(r"::(put|take)|index|gather|scatter|masked|embedding")


@functools.cache
def _arguments(op: Any) -> tuple[tuple[str, Mode], ...]:
    """How `op` uses each of its arguments; nothing if it is not to be seen."""
    if _UNSEEN.search(op._schema.name):
        return ()
    return tuple(
        (a.name, STORE if a.alias_info and a.alias_info.is_write else LOAD) for a in op._schema.arguments
    )


def _submit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    uses = [
        (tensor, mode)
        for position, (name, mode) in enumerate(_arguments(op))
        for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name))
        if any(heap.checker and heap.holds(tensor.data_ptr()) for heap in scheduler.heaps)
    ]
    if uses:
        name, tensors = f"torch's {op._schema.name.removeprefix('aten::')}", [("", x) for x, _ in uses]
        current_stream().submit(Work(name, functools.partial(memory.admit_tensors, uses), tensors))
        if op is torch.ops.aten._local_scalar_dense.default:  # item() waits for the stream
            current_stream().synchronize()


_watcher = OperationWatcher(_submit)


def follow_torch() -> None:
    """Start or stop watching on this thread, as checked heaps open and close."""
    wanted, watching = bool(scheduler.checkers), _get_current_dispatch_mode() is _watcher
    if wanted and not watching:
        _watcher.__enter__()
    elif watching and not wanted:
        _watcher.__exit__(None, None, None)
