"""One gather of the tokens for several column-parallel layers, fused with their GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewire import ops
from tilewire.nn.layers.linear import ColumnParallelLinear
from tilewire.nn.layers.tokens import SEQUENCE, Tokens
from tilewire.ops import Config
from tilewire.ops.core import autocast, shared
from tilewire.ops.matmul.common import bias_grad, weight_grad
from tilewire.runtime import World


def gather_and_project(x: Tensor, layers: Sequence[ColumnParallelLinear], tokens: Tokens) -> Tensor:
    """All tokens of `x`. The result carries each layer's product, which the layer finds when it is called."""
    if not layers:
        return tokens.gather_for_shards(x)
    world, config = tokens.world, layers[0].config
    operands = [layer._operands() for layer in layers]
    weights, biases = [autocast(w) for w, _ in operands], [autocast(b) for _, b in operands]
    if is_dynamo_compiling():  # which orders the backward pass itself
        products, whole = _multiply(autocast(x), weights, biases, world, config)
        whole = shared(whole, world._name)
    else:
        whole, *products = _GatherAndProject.apply(world, config, autocast(x), *weights, *biases)
    gathered: Any = tokens.trim(whole.to(x.dtype))
    gathered._products = [(layer, tokens.trim(y)) for layer, y in zip(layers, products, strict=True)]
    return gathered  # type: ignore[no-any-return]


def _multiply(x: Tensor, weights: Any, biases: Any, world: World, config: Config | None) -> Any:
    bias = list(biases) if any(bias is not None for bias in biases) else None
    return ops.all_gather_matmul(
        x, [w.T for w in weights], world, dim=SEQUENCE, return_gathered=True, bias=bias, config=config
    )


class _GatherAndProject(torch.autograd.Function):
    """Only the slice is kept for the backward pass, which gathers it again.

    That gather runs beside the GEMMs for the input's gradient, and the scatter of that gradient runs beside
    the GEMMs for the weights'.
    """

    @staticmethod
    def forward(ctx: Any, world: World, config: Config | None, x: Tensor, *operands: Any) -> Any:
        weights, biases = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        products, whole = _multiply(x, weights, biases, world, config)
        ctx.world = world
        ctx.save_for_backward(x, *weights)
        ctx.set_materialize_grads(False)
        return whole, *products

    @staticmethod
    def backward(ctx: Any, grad_whole: Tensor | None, *grads: Tensor | None) -> Any:
        (x, *weights), world, (_, _, for_x, *wanted) = ctx.saved_tensors, ctx.world, ctx.needs_input_grad
        for_weights, for_biases = wanted[: len(weights)], wanted[len(weights) :]
        gathering = _start(ops.all_gather, x, world) if any(for_weights) else None
        grad_x = grad_whole
        for grad, weight in zip(grads, weights, strict=True):
            if for_x and grad is not None:
                grad_x = _add_product(grad_x, grad, weight)
        scattering = _start(ops.reduce_scatter, grad_x, world) if for_x and grad_x is not None else None
        whole = shared(gathering(), world._name) if gathering else x
        grad_weights = [
            weight_grad(whole, grad).T if is_wanted and grad is not None else None
            for grad, is_wanted in zip(grads, for_weights, strict=True)
        ]
        grad_biases = [
            bias_grad(grad) if is_wanted and grad is not None else None
            for grad, is_wanted in zip(grads, for_biases, strict=True)
        ]
        return None, None, scattering() if scattering else None, *grad_weights, *grad_biases


def _add_product(total: Tensor | None, grad: Tensor, weight: Tensor) -> Tensor:
    if total is None:
        return grad @ weight
    return torch.addmm(total.flatten(0, -2), grad.flatten(0, -2), weight).view(total.shape)


def _start(collective: Any, x: Tensor, world: World) -> Any:
    """A function that waits for the result. A second derivative needs the collective on autograd's stream."""
    if torch.is_grad_enabled():
        result = collective(x, world, dim=SEQUENCE)
        return lambda: result
    return collective(x, world, dim=SEQUENCE, async_op=True).wait
