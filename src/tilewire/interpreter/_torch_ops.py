"""Shows the race checker what torch's own operations do to symmetric tensors.

On a GPU each is a kernel on the current stream, and so it counts here.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from tilewire.interpreter import _memory as memory
from tilewire.interpreter._modes import LOAD, STORE, Mode
from tilewire.interpreter._scheduler import Work, scheduler
from tilewire.interpreter._streams import current_stream

# These use only a tensor's shape, or only the elements that their other arguments choose.
_UNSEEN = re.compile(
    r"_like$|::(new_|set_|resize|is_|sym_|_unsafe_view|put|take)|index|gather|scatter|masked|embedding"
)


@functools.cache
def _arguments(op: Any) -> tuple[tuple[str, Mode], ...]:
    """How `op` uses each of its arguments; nothing if it is not to be seen."""
    name = op._schema.name
    reshapes = op.is_view or torch.Tag.inplace_view in op.tags
    if reshapes or not name.startswith("aten::") or _UNSEEN.search(name):
        return ()
    return tuple(
        (a.name, STORE if a.alias_info and a.alias_info.is_write else LOAD) for a in op._schema.arguments
    )


def _symmetric(value: Any) -> Iterator[torch.Tensor]:
    for tensor in value if isinstance(value, list | tuple) else (value,):
        if (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.is_cpu
            and tensor.layout == torch.strided
        ):
            address = tensor.data_ptr()
            if tensor.numel() and any(heap.checker and heap.holds(address) for heap in scheduler.heaps):
                yield tensor


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not scheduler.running and isinstance(func, torch._ops.OpOverload):
            uses = [
                (tensor, mode)
                for position, (name, mode) in enumerate(_arguments(func))
                for tensor in _symmetric(args[position] if position < len(args) else kwargs.get(name))
            ]
            if uses:
                name = f"torch's {func._schema.name.removeprefix('aten::')}"
                tensors = [("", tensor) for tensor, _ in uses]
                current_stream().submit(Work(name, functools.partial(memory.admit_tensors, uses), tensors))
                if func is torch.ops.aten._local_scalar_dense.default:  # item() waits for the stream
                    current_stream().synchronize()
        return func(*args, **kwargs)


def follow_torch() -> None:
    """Start or stop watching on this thread, as checked heaps open and close."""
    wanted, current = bool(scheduler.checkers), _get_current_dispatch_mode()
    if wanted and not isinstance(current, _Watcher):
        _Watcher().__enter__()
    elif not wanted and isinstance(current, _Watcher):
        current.__exit__(None, None, None)
