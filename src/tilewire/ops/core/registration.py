"""The operations as `torch.ops.tilewire.*`, through which autograd and the compiler see them.

Each ends with the same three arguments: the world's name, the algorithm, and a `Config` as a list. No rank
appears in a graph, so all ranks compile the same one.
"""

from typing import Any

import torch
from torch._library.effects import EffectType
from torch.library import custom_op

from tilewire.ops.config import config_from_list
from tilewire.ops.core.eager import run
from tilewire.ops.op import OPS, Op
from tilewire.runtime import world_named

_LAST_ARGUMENTS = "str world, str algorithm, SymInt[]? config"


def _gradients(op: Op, ctx: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    if op.backward is None:
        raise RuntimeError(
            f"{op.name} has no derivative; detach its arguments, or call it under torch.no_grad()"
        )
    return op.backward(ctx, *grads)


def _operator(op: Op) -> Any:
    inputs = len(op.input_names)

    def kernel(*args: Any) -> Any:
        *_, world, algorithm, config = args
        options = tuple([tuple(x) if type(x) is list else x for x in args[inputs:-3]])  # they key the plans
        return run(op, world_named(world), args[:inputs], options, None, algorithm, config_from_list(config))

    def fake(*args: Any) -> Any:
        outputs = op.infer(world_named(args[-3]).size, *args[:-3]).outputs
        return op.result([args[0].new_empty(spec.shape, dtype=spec.dtype) for spec in outputs])

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*op.save(output, *inputs[:-3]))
        ctx.options, ctx.world = inputs[len(op.input_names) : -3], inputs[-3]

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return *_gradients(op, ctx, grads), *[None] * (len(ctx.options) + 3)

    schema = op.schema.removeprefix(op.name).replace(") ->", f", {_LAST_ARGUMENTS}) ->")
    operator = custom_op(f"tilewire::{op.name}", kernel, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_autograd(backward, setup_context=setup_context)
    # Peers count on each call, so the compiler may not drop, merge, repeat or reorder one.
    operator.register_effect(EffectType.ORDERED)
    return operator


def _eager_autograd(op: Op) -> Any:
    """The operator's gradient without torch's dispatcher, which costs several times what the launches do."""

    def forward(ctx: Any, *args: Any) -> Any:
        *inputs, (world, options, algorithm, config) = args
        result = run(op, world, inputs, options, None, algorithm, config)
        ctx.save_for_backward(*op.save(result, *inputs, *options))
        ctx.options, ctx.world = options, world._name
        return result

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return *_gradients(op, ctx, grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return function.apply


def register(op: Op) -> Op:
    op.operator, op.eager_autograd = _operator(op), _eager_autograd(op)
    if op.function:
        OPS[op.name] = op
    return op
