"""The layers' own operators, which differ from tilewire's or torch's in their gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.library import custom_op

from tilewire import ops
from tilewire.ops.collectives import all_gather
from tilewire.ops.config import config_from_list
from tilewire.ops.core import AUTO, keep_options, operators, shared
from tilewire.ops.matmul import common, local
from tilewire.runtime import World, world_named


@custom_op("tilewire::column_linear", mutates_args=())
def column_linear(x: Tensor, weight: Tensor, bias: Tensor | None, world: str) -> Tensor:
    """`linear` of a replicated `x` with this rank's rows of the weight."""
    common.check_operands("ColumnParallelLinear", x, weight.T, bias)
    result = x.new_empty(*x.shape[:-1], len(weight))
    if result.numel():
        common.vendor_gemm(x.flatten(0, -2), weight.T, bias, result.view(-1, len(weight)))
    return result


@custom_op("tilewire::local_linear", mutates_args=())
def local_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, world: str, config: list[int] | None
) -> Tensor:
    """`linear` by our GEMM."""
    return local.local_matmul(x, weight.T, world_named(world), bias=bias, config=config_from_list(config))


@column_linear.register_fake
@local_linear.register_fake
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty(local.infer(1, x, weight.T, bias).outputs[0].shape)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.world = inputs[3]


def _column_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        operators.matmul_all_reduce(grad, weight, None, ctx.world, *AUTO) if for_x else None,
        common.weight_grad(shared(x, ctx.world), grad).T if for_weight else None,
        common.bias_grad(grad) if for_bias else None,
        None,
    )


def _local_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = grad @ weight if for_x else None
    grad_weight = common.weight_grad(x, grad).T if for_weight else None
    return grad_x, grad_weight, common.bias_grad(grad) if for_bias else None, None, None


column_linear.register_autograd(_column_linear_backward, setup_context=_keep_operands)
local_linear.register_autograd(_local_linear_backward, setup_context=_keep_operands)


@custom_op("tilewire::all_gather_for_shards", mutates_args=())
def all_gather_for_shards(x: Tensor, dim: int, world: str) -> Tensor:
    """An all-gather whose result each rank multiplies by its own shards, so that its gradient is partial."""
    result: Tensor = operators.all_gather(x, dim, world, *AUTO)
    return result


@all_gather_for_shards.register_fake
def _gathered(x: Tensor, dim: int, world: str) -> Tensor:
    return x.new_empty(all_gather.infer(world_named(world).size, x, dim).outputs[0].shape)


def _all_gather_for_shards_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dim, world = ctx.options
    return operators.reduce_scatter(grad, dim, "sum", world, *AUTO), None, None


all_gather_for_shards.register_autograd(_all_gather_for_shards_backward, setup_context=keep_options)
all_gather_for_shards.register_effect(EffectType.ORDERED)


def summed(parameter: Tensor, world: World) -> Tensor:
    """A whole parameter of whose gradient each rank finds a part. Unlike `shared`, it copies nothing."""
    if torch.compiler.is_dynamo_compiling():
        return shared(parameter, world._name)
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    view = parameter.view_as(parameter)
    view.register_hook(partial(ops.all_reduce, world=world))
    return view


class _Divided(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None


def divided(x: Tensor, world: World) -> Any:
    """The inverse of `shared`: each rank passes on 1/W of a gradient that all hold whole."""
    return _Divided.apply(x, world.size) if x.requires_grad and torch.is_grad_enabled() else x
