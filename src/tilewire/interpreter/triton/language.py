"""Points `triton.language` at the interpreter while programs run, and back at the compiler afterwards."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.compiler.code_generator  # noqa: F401 (it notes `tl`'s functions on import, so before any patch)
import triton.language as tl
from triton.language.extra import cuda
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle as Handle
from triton.runtime.jit import JITFunction

from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.triton import fast_paths, libdevice
from tilewire.interpreter.triton.builder import Builder
from tilewire.interpreter.triton.loops import WhileLoop
from tilewire.interpreter.triton.numbers import HELD_AS_BITS, convert, shaped_like, widen
from tilewire.interpreter.triton.patches import Patches
from tilewire.interpreter.triton.rewrite import rewrite

semantic = TritonSemantic(Builder())
semantic.scalar_constant = fast_paths.constants(semantic.scalar_constant)
_GUARD = tl.load.__code__  # the wrapper that makes sure that a builtin is given `_semantic`
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


def _variable(value: Any) -> Any:
    if type(value) is tl.tensor:
        return value
    number = value.value if isinstance(value, tl.constexpr) else value
    return semantic.to_tensor(number) if isinstance(number, int | float) else value


def _counter(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[tl.tensor]:
    bounds = [0, arg1, 1] if arg2 is None else [arg1, arg2, 1 if step is None else step]
    dtype = functools.reduce(semantic.integer_promote_impl, [_variable(bound).dtype for bound in bounds])
    for count in range(*bounds):
        yield tl.tensor(convert(np.array([count]), dtype), dtype)


def _logical(decisive: bool, *operands: Callable[[], Any]) -> Any:
    """`or` if `decisive` is true, else `and`."""
    blocks = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            blocks.append(value)
        elif bool(value) == decisive:
            return value
    combine = semantic.logical_or if decisive else semantic.logical_and
    return functools.reduce(combine, blocks) if blocks else value


def _condition(value: Any) -> Any:
    if type(value) is tl.tensor and value.handle.data.size > 1:
        raise ValueError(f"a condition must be a scalar, and this is {value.type}; use tl.where, or a mask")
    return value


def _holds(claim: Any) -> Any:
    """A GPU checks only a kernel with `debug=True`. Here a scalar is checked in any."""
    if type(claim) is tl.tensor and claim.handle.data.size > 1:
        return not scheduler.program.work.debug or widen(claim.handle).data.all()
    return claim


def _device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    failed = ~_variable(cond).handle.data.astype(bool) & (mask is None or _variable(mask).handle.data)
    if scheduler.program.work.debug and failed.any():
        raise AssertionError(msg)


def _extreme(of_constants: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Python's `min` or `max`, which works element by element."""

    def extreme(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return of_constants(*values)
        return functools.reduce(functools.partial(getattr(tl, name), **options), values)

    return extreme


_BUILTINS = {min: _extreme(min, "minimum"), max: _extreme(max, "maximum")}


def _callee(function: Any) -> Any:
    kind = type(function)
    if kind is tl.constexpr:
        return _callee(function.value)
    if kind is types.BuiltinFunctionType:
        return _BUILTINS.get(function, function)
    if kind is types.FunctionType and function.__module__.endswith(".libdevice"):
        return lambda *args: libdevice.function(function.__name__)(*map(_variable, args))
    return interpreting.in_place_of(function)


_HELPERS = {
    "_tw_callee": _callee,
    "_tw_condition": _condition,
    "_tw_holds": _holds,
    "_tw_variable": _variable,
    "_tw_variables": lambda values: map(_variable, values),
    "_tw_range": _counter,
    "_tw_while": WhileLoop,
    "_tw_logical": _logical,
    "_tw_not": lambda value: semantic.not_(value) if isinstance(value, tl.tensor) else not value,
}


@functools.cache
def as_jit(kernel: stock.InterpretedFunction) -> JITFunction:
    """What `triton.jit` would have made without TRITON_INTERPRET."""
    return JITFunction(kernel.fn, **kernel.kwargs)


def as_python(kernel: JITFunction) -> Callable[..., Any]:
    source, function = vars(kernel).get("_tilewire_function", (None, None))
    if source is not kernel._src:
        function = rewrite(kernel, _HELPERS)
        kernel._tilewire_function = kernel._src, function
    return function  # type: ignore[no-any-return]


def _with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    builtin = builtin.__wrapped__ if builtin.__code__ is _GUARD else builtin  # type: ignore[attr-defined]

    def interpreted(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return builtin(*args, _semantic=semantic, **kwargs)

    return interpreted


def _in_fp32(fold: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `tl.reduce` or `tl.associative_scan`, which would otherwise combine narrow floats' bits."""

    def folded(input: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = (input,) if isinstance(input, tl.tensor) else tuple(input)
        wide = tuple(shaped_like(b, widen(b.handle)) if b.dtype.name in HELD_AS_BITS else b for b in blocks)
        results = [
            shaped_like(result, convert(result.handle.data, block.dtype)) if block is not widened else result
            for block, widened, result in zip(blocks, wide, fold(wide, *args, **kwargs), strict=True)
        ]
        return results[0] if isinstance(input, tl.tensor) else tuple(results)

    return folded


def _with_every_fp8(to_ir: Callable[..., Any]) -> Callable[..., Any]:
    """Triton 3.6's interpreter lacks gfx942's."""
    return lambda kind, builder: kind if kind.is_fp8() else to_ir(kind, builder)


def _yielding_to_tensors(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an operator of `tl.constexpr`, which would call its result a constant whatever the operand."""

    def apply(constant: tl.constexpr, other: Any) -> Any:
        result = operator(constant, other)
        return result.value if isinstance(other, tl.tensor) else result

    return apply


def _truth(value: tl.tensor) -> bool:
    # Triton's own code asks `if mask:` of blocks, to tell them from None.
    return value.handle.data.size > 1 or bool(widen(value.handle).data.item())


def _define(patches: Patches) -> None:
    for owner in tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base:
        for name, member in inspect.getmembers(owner, tl.core.is_builtin):
            if not inspect.isclass(member):
                patches.set_attr(owner, name, _with_semantic(member))
    if block_pointer := getattr(tl.core, "_block_ptr", None):  # in Triton 3.8, a class among the builtins
        for name in "advance", "load", "store":
            patches.set_attr(block_pointer, name, _with_semantic(getattr(block_pointer, name)))
    stock._patch_lang_tensor(tl.tensor, patches)
    for module in tl, tl.core:
        stock._patch_lang_core(module, patches)
    for name in "reduce", "associative_scan":
        patches.wrap(tl, name, _in_fp32)
        patches.wrap(tl.core, name, _in_fp32)
        patches.set_attr(tl.tensor, name, lambda *args, _name=name, **kw: getattr(tl, _name)(*args, **kw))
    for name in map("__{}__".format, _OPERATORS.split()):
        patches.set_attr(tl.constexpr, name, _yielding_to_tensors(getattr(tl.constexpr, name)))
    patches.wrap(tl.dtype, "to_ir", _with_every_fp8)
    patches.set_attr(tl.tensor, "__index__", lambda value: int(value.handle.data.item()))
    patches.set_attr(tl.tensor, "__bool__", _truth)
    patches.set_attr(tl.tensor, "__str__", lambda value: str(widen(value.handle).data))
    patches.set_attr(tl, "device_assert", _device_assert)
    for name in "gdc_launch_dependents", "gdc_wait":  # kernels of a stream never overlap here
        patches.set_attr(cuda, name, lambda: None)
    patches.set_attr(
        stock.InterpretedFunction, "__call__", lambda fn, *args, **kwargs: as_jit(fn)(*args, **kwargs)
    )
    patches.set_attr(JITFunction, "__call__", lambda fn, *args, **kwargs: as_python(fn)(*args, **kwargs))
    for kind in JITFunction, stock.InterpretedFunction:
        patches.set_attr(
            kind, "__get__", lambda fn, on, _=None: fn if on is None else types.MethodType(fn, on)
        )
    _define_shortcuts(patches)


def _define_shortcuts(patches: Patches) -> None:
    patches.set_attr(Handle, "__init__", fast_paths.init_handle)
    patches.set_attr(tl.tensor, "__init__", fast_paths.init_tensor)
    patches.set_attr(tl.block_type, "__init__", fast_paths.init_block_type)
    for owner, planners in (tl, fast_paths.FUNCTIONS), (tl.tensor, fast_paths.METHODS):
        for name, planner in planners.items():
            patches.wrap(owner, name, functools.partial(fast_paths.fast_path, planner))


interpreting = Patches(_define)
