"""A look at each of torch's operations that the host is about to run."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilewire.interpreter._scheduler import scheduler

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SHAPE_ONLY = re.compile(r"_like$|::(new_|set_|resize|is_|sym_|_unsafe_view)")


@functools.cache
def _touches_data(op: Any) -> bool:
    """Whether it is one of torch's own, and uses more than its tensors' shapes."""
    name, reshapes = op._schema.name, op.is_view or torch.Tag.inplace_view in op.tags
    return name.startswith("aten::") and not reshapes and not _SHAPE_ONLY.search(name)


def tensors_in(*values: Any) -> Iterator[torch.Tensor]:
    """Those that a kernel could also reach."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif type(value) in _PLAIN and value.is_cpu and value.layout == torch.strided and value.numel():
            yield value


class OperationWatcher(TorchDispatchMode):
    """While entered, it calls `before(op, args, kwargs)` for each operation that touches data."""

    supports_higher_order_operators = True

    def __init__(self, before: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
        super().__init__()
        self._before = before

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not scheduler.running and isinstance(func, torch._ops.OpOverload) and _touches_data(func):
            self._before(func, args, kwargs)
        return func(*args, **kwargs)
