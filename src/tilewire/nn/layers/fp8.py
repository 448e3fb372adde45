"""The GEMMs of linear layers in fp8, forward and backward.

A checkpoint's weight is in fp8 with scales by block. It is not trained, and its input's gradient comes from
the dequantized weight. Any other weight is quantized by row in each call, for the forward GEMM and for the
input's gradient. Its own gradient is a GEMM of operands that were never quantized.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewire import ops
from tilewire.nn.layers.quantized import refuse_training
from tilewire.nn.layers.tokens import SEQUENCE
from tilewire.ops import Config
from tilewire.ops.core import AUTO, autocast, dispatch, operators
from tilewire.ops.fp8 import BLOCK, GROUP, dequantize, fp8_types, quantize
from tilewire.ops.matmul import local
from tilewire.ops.matmul.common import bias_grad, weight_grad
from tilewire.ops.matmul.scaled import scaled_call
from tilewire.runtime import World

# What a layer communicates. With a replicated input that is only the sum of the input's gradient.
LOCAL, REPLICATED, ALL_REDUCE = "local", "replicated", "all_reduce"
ALL_GATHER, REDUCE_SCATTER = "all_gather", "reduce_scatter"


class Fp8(NamedTuple):
    """How a layer multiplies in fp8."""

    dtype: torch.dtype  # that it quantizes to
    by_block: bool


def in_fp8(world: World, by_block: bool) -> Fp8:
    if not (types := fp8_types(arch := world._launcher.hardware.arch)):
        raise ValueError(f"fp8=True needs sm_89 or later, gfx942 or gfx950, and this GPU is {arch}")
    return Fp8(types[0], by_block)


class _Call(NamedTuple):
    kind: str
    fp8: Fp8
    world: World
    config: Config | None
    names: tuple[str, ...]  # of the layers


def linear(kind: str, x: Tensor, layer: Any) -> Tensor:
    product: Tensor = _apply(kind, x, [layer])[0]
    return product


def gather_and_project(x: Tensor, layers: Sequence[Any]) -> tuple[list[Tensor], Tensor]:
    """Each layer's product, and all tokens of `x` as they arrived: rounded to fp8."""
    *products, values, scale = _apply(ALL_GATHER, x, layers)
    return products, _Gathered.apply(layers[0].world, x, values, scale)


def _apply(kind: str, x: Tensor, layers: Sequence[Any]) -> Any:
    x, first, operands = autocast(x), layers[0], []
    for layer in layers:
        weight, bias = layer._operands()
        operands += [weight, layer._scale(), None if bias is None else bias.to(x.dtype)]
    call = _Call(kind, first._fp8, first.world, first.config, tuple([layer._name for layer in layers]))
    if is_dynamo_compiling():  # torch 2.11 fails if a size first turns out to be fixed within the function
        torch._dynamo.mark_static(x, -1)
    if torch.is_grad_enabled():
        return _Products.apply(call, x, *operands)
    return _forward(call, x, operands)


def _multiply(call: _Call, a: Tensor, b: Tensor, bias: Tensor | None, **scales: Any) -> Tensor:
    world, config = call.world, call.config
    if call.kind == ALL_REDUCE:
        return ops.matmul_all_reduce(a, b, world, bias=bias, config=config, **scales)
    if call.kind == REDUCE_SCATTER:
        return ops.matmul_reduce_scatter(a, b, world, dim=SEQUENCE, bias=bias, config=config, **scales)
    op, inputs, options = scaled_call(local.OP, (a, b, bias), (), **scales, fast_accum=False, out=None)
    product: Tensor = dispatch(op, world.node, inputs, options, None, "auto", config)
    return product


def _forward(call: _Call, x: Tensor, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    """`operands` are each layer's weight, scale and bias. A gather also gives its values and their scales."""
    dtype, by_block = call.fp8
    a, a_scale = quantize(x, group=GROUP if by_block else None, dtype=dtype)
    b, b_scale, bias = [], [], list(operands[2::3])
    for weight, given in zip(operands[::3], operands[1::3], strict=True):
        values, scale = (weight.detach(), given.detach()) if by_block else quantize(weight, dtype=dtype)
        b.append(values.T)
        b_scale.append(scale.float().T)
    how: dict[str, Any] = {"a_scale": a_scale, "out_dtype": x.dtype}
    if call.kind != ALL_GATHER:
        return (_multiply(call, a, b[0], bias[0], b_scale=b_scale[0], **how),)
    if any(one is not None for one in bias):
        how["bias"] = bias
    products, gathered = ops.all_gather_matmul(
        a, b, call.world, dim=SEQUENCE, return_gathered=True, b_scale=b_scale, config=call.config, **how
    )
    return *products, *gathered


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _input_grad(call: _Call, grads: list[Tensor], weights: list[Tensor], scales: list[Any]) -> Any:
    """By the operators: the functions read attributes that dynamo forbids in a backward pass."""
    grad, (dtype, by_block), world = _joined(grads, -1), call.fp8, call.world._name
    if by_block:
        wide = [dequantize(w, s.float(), BLOCK).to(grad.dtype) for w, s in zip(weights, scales, strict=True)]
        weight = _joined(wide, 0)
        if call.kind == REPLICATED:
            return operators.matmul_all_reduce(grad, weight, None, world, *AUTO)
        if call.kind == ALL_GATHER:
            return operators.matmul_reduce_scatter(grad, weight, None, SEQUENCE, world, *AUTO)
        return grad @ weight
    (a, a_scale), (b, b_scale) = quantize(grad, dtype=dtype), quantize(_joined(weights, 0).T, dtype=dtype)
    inputs, options = (a, b.T, None, a_scale, b_scale.T), (grad.dtype, False)
    if call.kind == REPLICATED:
        return operators.scaled_matmul_all_reduce(*inputs, *options, world, *AUTO)
    if call.kind == ALL_GATHER:
        return operators.scaled_matmul_reduce_scatter(*inputs, SEQUENCE, *options, world, *AUTO)
    return operators.scaled_matmul(*inputs, *options, call.world.node._name, *AUTO)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *operands: Any) -> Any:
        results = _forward(call, x, operands)
        ctx.call = call
        ctx.save_for_backward(None if call.fp8.by_block else x, *operands[::3], *operands[1::3])
        if call.kind == ALL_GATHER:
            ctx.mark_non_differentiable(*results[-2:])
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        call, (x, *saved), (_, for_x, *wanted) = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            raise RuntimeError(f"{call.names[0]} multiplies in fp8, and has no second derivative")
        count, world = len(call.names), call.world._name
        grads = {i: grad for i, grad in enumerate(given[:count]) if grad is not None}
        trained = [i for i in grads if wanted[3 * i] or wanted[3 * i + 1]]
        if trained and call.fp8.by_block:
            refuse_training(call.names[trained[0]])
        if call.kind == REDUCE_SCATTER:
            grads = {i: operators.all_gather(grad, SEQUENCE, world, *AUTO) for i, grad in grads.items()}
        elif call.kind == ALL_GATHER and trained:
            x = operators.all_gather(x, SEQUENCE, world, *AUTO)
        grad_x = None
        if for_x and grads:
            weights, scales = [saved[i] for i in grads], [saved[count + i] for i in grads]
            grad_x = _input_grad(call, list(grads.values()), weights, scales)
        results: list[Tensor | None] = [None] * len(wanted)
        for i, grad in grads.items():
            results[3 * i] = weight_grad(x, grad).T if wanted[3 * i] else None
            results[3 * i + 2] = bias_grad(grad) if wanted[3 * i + 2] else None
        return None, grad_x, *results


class _Gathered(torch.autograd.Function):
    """A node of its own, so that nothing is scattered for it unless something reads it."""

    @staticmethod
    def forward(ctx: Any, world: World, x: Tensor, values: Tensor, scale: Tensor) -> Tensor:
        ctx.world, whole = world._name, values.to(x.dtype)
        if scale.shape[-1] == 1:
            return whole.mul_(scale)
        if values.shape[-1] % GROUP:
            return dequantize(values, scale, GROUP).to(x.dtype)
        whole.unflatten(-1, (-1, GROUP)).mul_(scale[..., None])
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, operators.reduce_scatter(grad, SEQUENCE, "sum", ctx.world, *AUTO), None, None
