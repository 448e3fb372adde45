"""The operations as users call them.

A call that autograd, autocast and the compiler have no part in goes straight to its implementation: torch's
dispatcher would cost about as much as the launch. The functions below say how any other call becomes an
operator's.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling  # unlike `is_compiling`, false while another thread compiles

from tilewire.ops import _gradients  # noqa: F401 (it registers the operators' backward passes)
from tilewire.ops import _operators as operators
from tilewire.ops import _routes as routes
from tilewire.ops._all_gather_matmul import one_for_each
from tilewire.ops._operators import setting
from tilewire.ops._work import Work
from tilewire.runtime import World

_F = TypeVar("_F", bound=Callable[..., Any])

_ORDINARY = (Tensor, torch.nn.Parameter)


class _Ordered(Work):
    """In a compiled graph a collective keeps its place on the stream, and there is nothing to wait for."""

    _in_use = None

    def __init__(self, result: Any) -> None:
        self._result = result

    def wait(self) -> Any:
        return self._result


def _watched(values: Iterable[Any]) -> bool:
    """Whether autograd follows one of these, or a tracer, whose tensors are of a subclass."""
    for value in values:
        kind = type(value)
        if kind in _ORDINARY:
            if value.requires_grad and torch.is_grad_enabled():
                return True
        elif kind is list or kind is tuple:
            if _watched(value):
                return True
        elif issubclass(kind, Tensor):
            return True
    return False


def _tensors_in(*values: Any) -> list[Tensor]:
    groups = [value if isinstance(value, (list, tuple)) else [value] for value in values]
    return [item for group in groups for item in group if isinstance(item, Tensor)]


def _refuse_tangents(operation: str, tensors: list[Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError(f"{operation} has no forward-mode derivative; use backward() or autograd.grad")


def _copied_into(operation: str, out: Any, result: Any) -> Any:
    if out is None:
        return result
    if not isinstance(result, Tensor):
        return type(result)([_copied_into(operation, *pair) for pair in zip(out, result, strict=True)])
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError(
            f"{operation}: out must be {tuple(result.shape)}, {result.dtype}; "
            f"got {tuple(out.shape)}, {out.dtype}"
        )
    return out.copy_(result)


def _through_torch(
    operation: str, as_operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Operators are functional and synchronous, so `out=` and `async_op` are dealt with here."""
    out = kwargs.pop("out", None)
    async_op = "matmul" not in operation and kwargs.pop("async_op", False)
    if out is None and not async_op:
        return as_operator(*args, **kwargs)
    if torch.is_grad_enabled() and any(t.requires_grad for t in _tensors_in(out, *args, *kwargs.values())):
        option = "async_op=True" if async_op else "out="
        raise RuntimeError(
            f"{operation}: {option} does not support automatic differentiation, but an argument requires "
            f"grad; leave {option} out, detach the arguments, or call it under torch.no_grad()"
        )
    result = as_operator(*args, **kwargs)
    if kwargs.get("return_gathered"):
        return _copied_into(operation, out, result[0]), result[1]
    result = _copied_into(operation, out, result)
    return _Ordered(result) if async_op else result


def _public(plain: _F) -> Callable[[Callable[..., Any]], _F]:
    """The public form of `plain`, with its signature and docstring, given how to call it as an operator."""
    name, place = plain.__name__, list(inspect.signature(plain).parameters).index("world")
    casts = "matmul" in name

    def decorate(as_operator: Callable[..., Any]) -> _F:
        @functools.wraps(plain)
        def operation(*args: Any, **kwargs: Any) -> Any:
            out = kwargs.get("out")
            if forward_ad._current_level >= 0:
                _refuse_tangents(name, _tensors_in(*args, *kwargs.values()))
            if (
                is_dynamo_compiling()
                or _watched((*args, *kwargs.values()))
                or (casts and out is None and _is_any_autocast_enabled())
            ):
                return _through_torch(name, as_operator, args, kwargs)
            world = args[place] if len(args) > place else kwargs.get("world")
            result = routes.implementation(name, world)(*args, **kwargs)
            if out is not None:  # kernels write behind autograd's back
                torch.autograd.graph.increment_version(out if type(out) is Tensor else _tensors_in(out))
            return result

        operation.__module__, as_operator.__qualname__ = __name__, name
        return cast(_F, operation)

    return decorate


def autocast(*operands: Any) -> list[Any]:
    """The operands of a GEMM, in the type that autocast would give those of `torch.matmul`."""
    device = operands[0].device.type
    if not _is_any_autocast_enabled() or not torch.is_autocast_enabled(device):
        return list(operands)
    castable, dtype = (torch.float16, torch.bfloat16, torch.float32), torch.get_autocast_dtype(device)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in castable else x for x in operands]


@_public(routes.all_reduce)
def all_reduce(x: Tensor, world: World, *, op: str = "sum", **tuning: Any) -> Any:
    return operators.all_reduce(x, op, *setting(world, **tuning))


@_public(routes.all_gather)
def all_gather(x: Tensor, world: World, *, dim: int = 0, **tuning: Any) -> Any:
    return operators.all_gather(x, dim, *setting(world, **tuning))


@_public(routes.reduce_scatter)
def reduce_scatter(x: Tensor, world: World, *, dim: int = 0, op: str = "sum", **tuning: Any) -> Any:
    return operators.reduce_scatter(x, dim, op, *setting(world, **tuning))


@_public(routes.all_to_all)
def all_to_all(x: Tensor, world: World, **tuning: Any) -> Any:
    return operators.all_to_all(x, *setting(world, **tuning))


@_public(routes.broadcast)
def broadcast(x: Tensor, world: World, *, src: int = 0, **tuning: Any) -> Any:
    return operators.broadcast(x, src, *setting(world, **tuning))


@_public(routes.all_reduce_rms_norm)
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, world: World, *, eps: float = 1e-6, **tuning: Any
) -> Any:
    return operators.all_reduce_rms_norm(x, residual, weight, eps, *setting(world, **tuning))


@_public(routes.matmul_all_reduce)
def matmul_all_reduce(a: Tensor, b: Tensor, world: World, *, bias: Any = None, **tuning: Any) -> Any:
    return operators.matmul_all_reduce(*autocast(a, b, bias), *setting(world, **tuning))


@_public(routes.matmul_all_gather)
def matmul_all_gather(a: Tensor, b: Tensor, world: World, *, bias: Any = None, **tuning: Any) -> Any:
    return operators.matmul_all_gather(*autocast(a, b, bias), *setting(world, **tuning))


@_public(routes.matmul_reduce_scatter)
def matmul_reduce_scatter(
    a: Tensor, b: Tensor, world: World, *, dim: int = -2, bias: Any = None, **tuning: Any
) -> Any:
    return operators.matmul_reduce_scatter(*autocast(a, b, bias), dim, *setting(world, **tuning))


@_public(routes.all_gather_matmul)
def all_gather_matmul(
    a: Tensor,
    b: Any,
    world: World,
    *,
    dim: int = -2,
    return_gathered: bool = False,
    bias: Any = None,
    **tuning: Any,
) -> Any:
    bs, biases = one_for_each(b, "b", b), []
    if bias is not None:  # autograd cannot follow a list with gaps in it
        pairs = zip(bs, one_for_each(b, "bias", bias), strict=True)
        biases = [weight.new_zeros(weight.shape[1:]) if given is None else given for weight, given in pairs]
    a, *operands = autocast(a, *bs, *biases)
    results = operators.all_gather_matmul(
        a, operands[: len(bs)], operands[len(bs) :], dim, return_gathered, *setting(world, **tuning)
    )
    products = results[: len(bs)] if isinstance(b, (list, tuple)) else results[0]
    return (products, results[-1]) if return_gathered else products
