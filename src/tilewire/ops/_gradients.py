"""The backward pass of each operator.

The convention is Megatron's. A tensor that is the same on every rank is one tensor, not W of them: all ranks
compute the same loss from it, and each holds its whole gradient. So an all-reduce passes its gradient
through, an all-gather keeps its own slice, and a replicated input's gradient is summed over the ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from tilewire.ops import _operators as operators
from tilewire.runtime import world_named

Rule = Callable[..., tuple[Any, ...]]

_AUTO = ("auto", None)  # the forward pass's algorithm and tuning were chosen for another problem


def _backward_of(operator: CustomOpDef, keep: Callable[..., Any] = lambda *_: ()) -> Callable[[Rule], Rule]:
    """Register `rule(ctx, *grads)`, which returns the gradients of the operator's leading inputs.

    `keep(output, *inputs)` picks `ctx.saved_tensors`; `ctx.options` has the inputs that are not tensors.
    """

    def register(rule: Rule) -> Rule:
        types = [str(argument.type) for argument in operator._opoverload._schema.arguments]
        tensors = sum("Tensor" in name for name in types)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.save_for_backward(*keep(output, *inputs))
            ctx.options = inputs[tensors:]

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            return (*rule(ctx, *grads), *[None] * len(ctx.options))

        operator.register_autograd(backward, setup_context=setup_context)
        return rule

    return register


def shared(replicated: Tensor, world: str) -> Tensor:
    """`for_shards`, where autograd records. In a backward pass that is only for a second derivative."""
    is_recorded = replicated.requires_grad and torch.is_grad_enabled()
    return operators.for_shards(replicated, world) if is_recorded else replicated


def _keep_if_chosen(op: str, x: Tensor, result: Tensor) -> tuple[Tensor, ...]:
    return (x, result) if op in ("min", "max") else ()


def _unreduce(grad: Tensor, op: str, world: str, x: Tensor | None = None, result: Any = None) -> Tensor:
    """The gradient of one rank's part in a reduction. Ranks that tie share it, as in `torch.amax`."""
    grad = shared(grad, world)
    if x is None:
        return grad if op == "sum" else grad.div(world_named(world).size)
    chosen = (x == result).to(grad.dtype)
    ties: Tensor = operators.all_reduce(chosen, "sum", world, *_AUTO)
    return torch.div(grad * chosen, ties)


@_backward_of(operators.all_reduce, lambda result, x, op, *_: _keep_if_chosen(op, x, result))
def _all_reduce(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    op, world, *_ = ctx.options
    return (_unreduce(grad, op, world, *ctx.saved_tensors),)


@_backward_of(operators.reduce_scatter, lambda result, x, dim, op, *_: _keep_if_chosen(op, x, result))
def _reduce_scatter(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (dim, op, world, *_), kept = ctx.options, ctx.saved_tensors
    grad, *result = (operators.all_gather(part, dim, world, *_AUTO) for part in (grad, *kept[1:]))
    return (_unreduce(grad, op, world, *kept[:1], *result),)


@_backward_of(operators.all_gather)
def _all_gather(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    dim, world, *_ = ctx.options
    return (operators.own_slice(grad, dim, world),)


@_backward_of(operators.own_slice)
def _own_slice(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (operators.all_gather(grad, *ctx.options, *_AUTO),)


@_backward_of(operators.for_shards)
def _for_shards(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (operators.all_reduce(grad, "sum", *ctx.options, *_AUTO),)


@_backward_of(operators.all_gather_for_shards)
def _all_gather_for_shards(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    dim, world = ctx.options
    return (operators.reduce_scatter(grad, dim, "sum", world, *_AUTO),)


@_backward_of(operators.all_to_all)
def _all_to_all(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (operators.all_to_all(grad, ctx.options[0], *_AUTO),)


@_backward_of(operators.broadcast)
def _broadcast(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    src, world, *_ = ctx.options
    rank = operators.own_slice(torch.arange(world_named(world).size, device=grad.device), 0, world)[0]
    return (torch.where(rank == src, shared(grad, world), 0),)


@_backward_of(operators.all_reduce_rms_norm, lambda results, x, residual, weight, *_: (results[1], weight))
def _all_reduce_rms_norm(ctx: Any, grad_normed: Tensor, grad_added: Tensor) -> tuple[Tensor, ...]:
    (added, weight), (eps, world, *_) = ctx.saved_tensors, ctx.options
    scale = torch.rsqrt(added.float().square().mean(-1, keepdim=True) + eps)
    unit, grad_unit = added * scale, grad_normed * weight.float()
    grad = scale * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) + grad_added
    grad = grad.to(added.dtype)
    return shared(grad, world), grad, (grad_normed * unit).sum_to_size(weight.shape).to(weight.dtype)


def _weight_grad(a: Tensor, grad: Tensor) -> Tensor:
    """That of `b` in `a @ b`, laid out as the transpose of a `Linear`'s weight so that no copy follows."""
    return (grad.flatten(0, -2).T @ a.flatten(0, -2)).T


def _bias_grad(grad: Tensor) -> Tensor:
    return grad.flatten(0, -2).sum(0)


def _operands(result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, *_: Any) -> tuple[Any, ...]:
    return a, b, bias


@_backward_of(operators.matmul_all_reduce, _operands)
def _matmul_all_reduce(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, _), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    for_own = shared(grad, ctx.options[0])
    return (
        for_own @ b.T if for_a else None,
        _weight_grad(a, for_own) if for_b else None,
        _bias_grad(grad) if for_bias else None,
    )


@_backward_of(operators.column_linear, _operands)
def _column_linear(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, _), (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        operators.matmul_all_reduce(grad, weight, None, *ctx.options, *_AUTO) if for_x else None,
        _weight_grad(shared(x, *ctx.options), grad).T if for_weight else None,
        _bias_grad(grad) if for_bias else None,
    )


@_backward_of(operators.matmul_all_gather, _operands)
def _matmul_all_gather(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, bias), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    world, *_ = ctx.options
    own = operators.own_slice(grad, -1, world)
    return (
        operators.matmul_all_reduce(own, b.T, None, world, *_AUTO) if for_a else None,
        _weight_grad(shared(a, world), own) if for_b else None,
        _bias_grad(own if bias.shape == b.shape[1:] else grad) if for_bias else None,
    )


@_backward_of(operators.matmul_reduce_scatter, _operands)
def _matmul_reduce_scatter(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, _), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    dim, world, *_ = ctx.options
    if for_a:
        grad_a, *whole = operators.all_gather_matmul(grad, [b.T], [], dim, for_b or for_bias, world, *_AUTO)
    else:
        grad_a, whole = None, [operators.all_gather(grad, dim, world, *_AUTO)]
    return (
        grad_a,
        _weight_grad(a, shared(whole[0], world)) if for_b else None,
        _bias_grad(whole[0]) if for_bias else None,
    )


@_backward_of(operators.all_gather_matmul, lambda results, a, bs, *_: (a, *bs))
def _all_gather_matmul(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """It gathers `a` again: to keep it would take the memory that sequence parallelism is there to save."""
    (a, *bs), (for_a, for_bs, for_biases, *_) = ctx.saved_tensors, ctx.needs_input_grad
    dim, return_gathered, world, *_ = ctx.options
    products, grad_a = grads[: len(bs)], None
    if for_a:
        grad, b = (torch.cat(parts, -1) if len(parts) > 1 else parts[0] for parts in (products, bs))
        grad_a = operators.matmul_reduce_scatter(grad, b.T, None, dim, world, *_AUTO)
        if return_gathered:
            grad_a = grad_a + operators.own_slice(grads[-1], dim, world)
    whole = shared(operators.all_gather(a, dim, world, *_AUTO), world) if any(for_bs) else a
    return (
        grad_a,
        [
            _weight_grad(whole, grad) if wanted else None
            for grad, wanted in zip(products, for_bs, strict=True)
        ],
        [_bias_grad(grad) if wanted else None for grad, wanted in zip(products, for_biases, strict=False)],
    )
