"""Where a user's call goes: straight to its launch plan, or through autograd, autocast or a tracer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_dispatch_mode,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _TorchDispatchModeKey,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling  # unlike `is_compiling`, false while another thread compiles
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tilewire.ops.config import Config, config_as_list, require_config
from tilewire.ops.core.arguments import FLOATS, Outs, flatten, map_inputs, require_out, require_tensors
from tilewire.ops.core.eager import run
from tilewire.ops.core.work import OrderedWork
from tilewire.ops.op import Op
from tilewire.runtime import require_world

_ORDINARY = (Tensor, torch.nn.Parameter)
_TRACING_MODES = (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.FUNCTIONAL)


class OperatorMode(TorchDispatchMode):
    """A mode that sees our operations too. Unless autograd records them, they go past any other."""


def is_traced() -> bool:
    """Whether a compiler, a transform or a mode must see this call."""
    if is_dynamo_compiling() or _is_tracing() or _are_functorch_transforms_active():
        return True
    return _len_torch_dispatch_stack() > 0 and _has_tracing_mode()


def _has_tracing_mode() -> bool:
    return any(_get_dispatch_mode(key) is not None for key in _TRACING_MODES) or any(
        isinstance(mode, OperatorMode) for mode in _get_current_dispatch_mode_stack()
    )


def autocast(x: Any) -> Any:
    """A GEMM's operand, in the type that autocast would give one of `torch.matmul`."""
    castable = isinstance(x, Tensor) and x.dtype in FLOATS and _is_any_autocast_enabled()
    if castable and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _refuse_tangents(op: Op, values: Sequence[Any]) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values):
        raise RuntimeError(f"{op.name} has no forward-mode derivative; use backward() or autograd.grad")


def _through_operator(
    op: Op, world: Any, inputs: Sequence[Any], options: Sequence[Any], outs: Outs, algorithm: str, config: Any
) -> Any:
    """Operators are functional, so `out=` is a copy."""
    require_tensors(op, inputs)
    require_world(world)
    require_config(op.name, config)
    result = op.operator(*inputs, *options, world._name, algorithm, config_as_list(config))
    if outs is None:
        return result
    results = []
    for out, output in zip(outs, [result] if op.result_type is None else result):  # noqa: B905 (dynamo)
        if out is not None:
            require_out(op.name, out, output, output.device)
        results.append(output if out is None else out.copy_(output))
    return op.result(results)


def dispatch(
    op: Op,
    world: Any,
    inputs: Sequence[Any],
    options: tuple[Any, ...],
    outs: Outs,
    algorithm: str,
    config: Config | None,
    async_op: bool = False,
) -> Any:
    if op.autocast and outs is None and _is_any_autocast_enabled():
        inputs = map_inputs(op, autocast, inputs)
    values = flatten(op, inputs) if op.takes_lists else inputs
    if forward_ad._current_level >= 0:
        _refuse_tangents(op, values)
    traced, requires_grad = is_traced(), False
    x: Any
    for x in values if outs is None else (*values, *outs):
        if type(x) in _ORDINARY:
            requires_grad = requires_grad or x.requires_grad
        elif x is not None and isinstance(x, Tensor):
            traced, requires_grad = True, requires_grad or x.requires_grad

    if requires_grad and torch.is_grad_enabled():
        if async_op or outs is not None:
            option = "async_op=True" if async_op else "out="
            raise RuntimeError(
                f"{op.name}: {option} does not support automatic differentiation, but an argument requires "
                f"grad; leave {option} out, detach the arguments, or call it under torch.no_grad()"
            )
        if not (traced or _len_torch_dispatch_stack() or op.takes_lists):
            return op.eager_autograd(*inputs, (world, options, algorithm, config))
        traced = True
    if traced:
        result = _through_operator(op, world, inputs, options, outs, algorithm, config)
        return OrderedWork(result) if async_op else result
    result = run(op, world, inputs, options, outs, algorithm, config, async_op)
    if outs is not None:  # kernels write behind autograd's back
        torch.autograd.graph.increment_version([out for out in outs if out is not None])
    return result
