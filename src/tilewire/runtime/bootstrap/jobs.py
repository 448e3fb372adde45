"""Sending a function and its arguments to the ranks.

What a rank can import goes by name, so that it keeps its module's state. The rest goes by value, through
cloudpickle: closures, and whatever comes from a notebook or from under a script's `__main__` guard.
"""

import ast
import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import torch
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable, JITFunction, KernelInterface

_KERNELS = (JITCallable, KernelInterface)
_CACHED_FUNCTION = type(functools.cache(id))
_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")

# Classes that went by value. A result names one by its id in the parent, and so has the parent's own class.
_sent_classes = weakref.WeakValueDictionary[int, type]()
_received_classes = weakref.WeakKeyDictionary[type, int]()


def pack(fn: Callable[..., Any], args: Sequence[Any]) -> bytes:
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the world; got {fn!r}")
    pickler = _Pickler(stream := io.BytesIO())
    try:
        pickler.dump((fn, args))
        pickler.dump(dict(pickler.classes))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"cannot send {fn!r} to the ranks ({error}); its arguments and the variables that it uses are "
            "pickled, so make what cannot be pickled inside the function"
        ) from None
    _sent_classes.update(pickler.classes)
    return pickle.dumps((pickler.sources, stream.getvalue()))


def unpack(job: bytes) -> tuple[Callable[..., Any], Sequence[Any]]:
    sources, pickled = pickle.loads(job)
    linecache.cache.update(sources)  # first, as Triton reads a kernel's source
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    fn, args = unpickler.load()
    _received_classes.update({kind: key for key, kind in unpickler.load().items()})
    return fn, args


def reduce_received_class(kind: type) -> Any:
    """How to pickle `kind` for the parent, if it came from there by value."""
    return (_sent_class, (_received_classes[kind],)) if kind in _received_classes else NotImplemented


def _sent_class(key: int) -> type:
    return _sent_classes[key]


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch pickles fp8 in a form that it cannot read, so that travels as bytes."""
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return torch.Tensor.view, (tensor.detach().view(torch.uint8), tensor.dtype)
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.sources: dict[str, Any] = {}  # linecache's entries for cells, which are in no file
        self.classes: dict[int, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            entry = linecache.cache.get(value.co_filename, ())
            if len(entry) == 4 and entry[1] is None:  # it has no time of modification
                self.sources[value.co_filename] = entry
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name
        if type(value) is torch.Tensor:
            return reduce_tensor(value)
        if isinstance(value, _KERNELS):
            return _reduce_kernel(value)
        if isinstance(value, FunctionType | type | _CACHED_FUNCTION) and _is_importable(value, value):
            return NotImplemented
        if isinstance(value, _CACHED_FUNCTION):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes[id(value)] = value
        return reduced


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _reduce_kernel(kernel: Any) -> Any:
    function = kernel
    while isinstance(function, _KERNELS):
        function = function.fn
    if _is_importable(kernel, function):
        return _import, (function.__module__, function.__qualname__)
    if isinstance(kernel, Autotuner | Heuristics):
        return NotImplemented
    options = getattr(kernel, "kwargs", {})
    if isinstance(kernel, JITFunction):
        options = {name: getattr(kernel, name) for name in (*_JIT_OPTIONS, "launch_metadata")}
        options["repr"] = kernel._repr
    # Triton also looks up the names in annotations and defaults, which are not in the function's code.
    tree = (kernel if isinstance(kernel, JITCallable) else JITCallable(function)).parse()
    tree.body[0].decorator_list = []
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {
        *function.__code__.co_varnames
    }
    used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    state = function, options, used, getattr(kernel, "pre_run_hooks", None)
    return object.__new__, (type(kernel),), state, None, None, _rebuild_kernel


def _rebuild_kernel(kernel: Any, state: tuple[FunctionType, dict[str, Any], dict[str, Any], Any]) -> None:
    function, options, used, hooks = state
    function.__globals__.update(used)
    kernel.__init__(function, **options)
    if hooks:
        kernel.pre_run_hooks = hooks


def _import(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _is_importable(value: Any, named: Any) -> bool:
    """Whether a rank finds `value` under the module and the name of `named`."""
    module, name = getattr(named, "__module__", None), named.__qualname__
    if module == "__main__":
        main = sys.modules[module]
        script, spec = Path(getattr(main, "__file__", None) or ""), getattr(main, "__spec__", None)
        # multiprocessing does not import a package's main module again.
        is_imported = script.is_file() and not (spec and spec.name.endswith("__main__"))
        if not is_imported or name.partition(".")[0] in _guarded_names(str(script)):
            return False
    try:
        return module in sys.modules and _import(module, name) is value
    except AttributeError:
        return False


@functools.cache
def _guarded_names(script: str) -> set[str]:
    """The functions and classes that `script` defines under a test of `__name__`. A rank skips those."""

    def find(node: ast.AST, guarded: bool) -> Iterator[str]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from [node.name] * guarded
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):  # as for a named tuple
            yield from [node.id] * guarded
        else:
            guarded |= isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
            for child in ast.iter_child_nodes(node):
                yield from find(child, guarded)

    return set(find(ast.parse("".join(linecache.getlines(script))), False))
