"""Hooks that run before the host uses a tensor's data through torch."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from tilewire.interpreter.core.scheduler import scheduler

BeforeOperation = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]  # takes the op, args and kwargs
BeforeReadback = Callable[[str, torch.Tensor], None]  # takes the method's name and the tensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SHAPE_ONLY = re.compile(r"_like$|::(new_|set_|resize|is_|sym_|_unsafe_view)")
# On a GPU these copy to the host. On a CPU they read memory directly, and reach no operator.
_READBACKS = {
    getattr(torch.Tensor, name): name
    for name in ("cpu", "to", "tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__")
}


@functools.cache
def _touches_data(op: Any) -> bool:
    """Whether it is one of torch's own, and uses more than its tensors' shapes."""
    name, reshapes = op._schema.name, op.is_view or torch.Tag.inplace_view in op.tags
    return name.startswith("aten::") and not reshapes and not _SHAPE_ONLY.search(name)


def _names_the_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `Tensor.to` say "cpu" in so many words, which `world.device` does not."""
    device = args[1] if len(args) > 1 else kwargs.get("device")
    return isinstance(device, str) and device == "cpu"


def tensors_in(*values: Any) -> Iterator[torch.Tensor]:
    """Those that a kernel could also reach."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif type(value) in _PLAIN and value.is_cpu and value.layout == torch.strided and value.numel():
            yield value


class _Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, before: BeforeOperation) -> None:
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


class _Readbacks(TorchFunctionMode):
    def __init__(self, before: BeforeReadback) -> None:
        self._before = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (name := _READBACKS.get(func)) and not scheduler.running:
            for tensor in tensors_in(args[0]):
                self._before("cpu" if name == "to" and _names_the_cpu(args, kwargs) else name, tensor)
        return func(*args, **kwargs)


class TorchHooks:
    """While entered on a thread, it reports each operation that touches data, and each read by the host."""

    def __init__(self, before_operation: BeforeOperation, before_readback: BeforeReadback) -> None:
        self._operations, self._readbacks = _Operations(before_operation), _Readbacks(before_readback)

    @property
    def is_innermost(self) -> bool:
        return (_get_current_dispatch_mode(), _get_current_function_mode()) == (
            self._operations,
            self._readbacks,
        )

    def __enter__(self) -> None:
        self._operations.__enter__()
        self._readbacks.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._readbacks.__exit__(None, None, None)
        self._operations.__exit__(None, None, None)
