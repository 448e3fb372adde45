"""One gather of the tokens for several column-parallel layers, fused with their GEMMs."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_dynamo_compiling

from tilewire import ops
from tilewire.nn.layers import fp8
from tilewire.nn.layers.linear import ColumnParallelLinear
from tilewire.nn.layers.tokens import SEQUENCE, Tokens
from tilewire.ops import Config
from tilewire.ops.core import autocast, dispatch, shared
from tilewire.ops.matmul.beside_copies import matmul_beside_copies
from tilewire.ops.matmul.common import bias_grad, weight_grad
from tilewire.ops.op import OPS
from tilewire.ops.tuning.cost_model import is_competitive
from tilewire.runtime import World

_NARROW = 4  # times as many input features as output features
# A collective's kernel would take SMs from the GEMM beside it.
_BY_COPY_ENGINE: dict[str, Any] = {"dim": SEQUENCE, "algorithm": "pipelined", "async_op": True}

_Products = list[tuple[Tensor, Tensor]]  # for each layer, its output's gradient and its weight
_Exchanged = tuple[Any, Callable[[], Tensor | None]]  # all tokens, and what waits for the slice's gradient


def gather_and_project(x: Tensor, layers: Sequence[ColumnParallelLinear], tokens: Tokens) -> Tensor:
    """All tokens of `x`. The result carries each layer's product, which the layer finds when it is called."""
    if not layers:
        return tokens.gather_for_shards(x)
    products, whole = fp8.gather_and_project(x, layers) if layers[0]._fp8 else _project(x, layers, tokens)
    gathered: Any = tokens.trim(whole.to(x.dtype))
    gathered._products = [(layer, tokens.trim(y)) for layer, y in zip(layers, products, strict=True)]
    return gathered  # type: ignore[no-any-return]


def _project(
    x: Tensor, layers: Sequence[ColumnParallelLinear], tokens: Tokens
) -> tuple[list[Tensor], Tensor]:
    world, config = layers[0].world, layers[0].config
    operands = [layer._operands() for layer in layers]
    weights, biases = [autocast(w) for w, _ in operands], [autocast(b) for _, b in operands]
    if is_dynamo_compiling():  # which orders the backward pass itself
        products, whole = _multiply(autocast(x), weights, biases, world, config)
        whole = shared(whole, world._name)
    else:
        multiply = _multiply_as_one if _are_worth_joining(weights, biases, world) else _multiply
        whole, *products = _GatherAndProject.apply(
            partial(multiply, config=config), tokens, autocast(x), *weights, *biases
        )
    return products, whole


def _multiply(x: Tensor, weights: Any, biases: Any, world: World, config: Config | None) -> Any:
    bias = list(biases) if any(bias is not None for bias in biases) else None
    return ops.all_gather_matmul(
        x, [w.T for w in weights], world, dim=SEQUENCE, return_gathered=True, bias=bias, config=config
    )


def _are_narrow(weights: Sequence[Tensor]) -> bool:
    """Whether their GEMMs are too short to hide the gather."""
    return _NARROW * sum(map(len, weights)) <= weights[0].shape[1]


def _are_worth_joining(weights: list[Tensor], biases: list[Tensor | None], world: World) -> bool:
    """Only the first GEMM runs while tokens arrive.

    Joining copies the weights, which only the many tokens of training make up for.
    """
    are_alike = len(weights) > 1 and len({bias is None for bias in biases}) == 1
    return _are_narrow(weights) and are_alike and torch.is_grad_enabled() and _can_hide(world)


def _multiply_as_one(x: Tensor, weights: Any, biases: Any, world: World, config: Config | None) -> Any:
    bias = None if biases[0] is None else torch.cat(biases)
    (joined,), whole = _multiply(x, [torch.cat(weights)], [bias], world, config)
    return [part.contiguous() for part in joined.split([*map(len, weights)], -1)], whole


class _GatherAndProject(torch.autograd.Function):
    """Only the slice is kept for the backward pass, which gathers it again.

    For a narrow block, the wide one after it prefetches that gather, as its GEMMs have time to spare.
    """

    @staticmethod
    def forward(ctx: Any, multiply: Any, tokens: Tokens, x: Tensor, *operands: Any) -> Any:
        weights, biases = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        products, whole = multiply(x, weights, biases, tokens.world)
        ctx.world, ctx.prefetched = tokens.world, None
        ctx.save_for_backward(x, *weights)
        ctx.set_materialize_grads(False)
        is_narrow = _are_narrow(weights)
        ctx.earlier = None if is_narrow else tokens.to_prefetch
        # A checkpoint gives a saved tensor back only once, and might have to recompute it.
        is_at_hand = _top_saved_tensors_default_hooks(True) is None
        is_needed = any(ctx.needs_input_grad[3 : 3 + len(weights)])
        tokens.to_prefetch = weakref.ref(ctx) if is_narrow and is_at_hand and is_needed else None
        return whole, *products

    @staticmethod
    def backward(ctx: Any, grad_whole: Tensor | None, *grads: Tensor | None) -> Any:
        (x, *weights), world, (_, _, for_x, *wanted) = ctx.saved_tensors, ctx.world, ctx.needs_input_grad
        for_weights, for_biases = wanted[: len(weights)], wanted[len(weights) :]
        products = [(grad, w) for grad, w in zip(grads, weights, strict=True) if for_x and grad is not None]
        x, grad_whole = x if any(for_weights) else None, grad_whole if for_x else None
        prefetched, ctx.prefetched = ctx.prefetched, None
        if not (hides := _can_hide(world) and not torch.is_grad_enabled()):
            whole, scattering = _fused(world, x, grad_whole, products)
        elif prefetched and products and grad_whole is None and is_competitive(world._launcher):
            whole, scattering = prefetched.wait(), _start_fused_scatter(world, products).wait
        else:
            gathering = prefetched or _start_gather(x, world)
            whole, scattering = _beside_gemms(world, gathering, grad_whole, products)
            _prefetch(ctx.earlier and ctx.earlier())
        matmul = partial(matmul_beside_copies, world=world) if hides else torch.matmul
        # K's and V's go first, as a fused scatter may have to wait for the SMs of the first.
        grad_weights = [
            weight_grad(whole, grad, matmul).T if is_wanted and grad is not None else None
            for grad, is_wanted in zip(grads[::-1], for_weights[::-1], strict=True)
        ][::-1]
        grad_biases = [
            bias_grad(grad) if is_wanted and grad is not None else None
            for grad, is_wanted in zip(grads, for_biases, strict=True)
        ]
        return None, None, scattering(), *grad_weights, *grad_biases


def _can_hide(world: World) -> bool:
    """Within one card's memory, a transfer slows the GEMM beside it by as much as it would take alone."""
    return world.link != "device" or world._launcher.hardware.ranks_per_card < world.size


def _start_gather(x: Tensor | None, world: World) -> Any:
    return None if x is None else ops.all_gather(x, world, **_BY_COPY_ENGINE)


def _prefetch(node: Any) -> None:
    """Ranks agree, whenever each frees its old graphs, as a node that is going to run is alive."""
    if node and torch._C._will_engine_execute_node(node):
        node.prefetched = _start_gather(node.saved_tensors[0], node.world)


def _beside_gemms(world: World, gathering: Any, grad: Tensor | None, products: _Products) -> _Exchanged:
    """The gather runs beside the GEMMs for the input's gradient, and the scatter beside the weights'."""
    if products:
        first, *others = products
        part = matmul_beside_copies(*first, world)
        grad = part if grad is None else part + grad
        for of_output, weight in others:
            grad.view(-1, weight.shape[1]).addmm_(of_output.flatten(0, -2), weight)
    whole = gathering and gathering.wait()
    return whole, (lambda: None) if grad is None else ops.reduce_scatter(grad, world, **_BY_COPY_ENGINE).wait


def _as_one(products: _Products) -> tuple[Tensor, Tensor]:
    of_outputs, weights = zip(*products, strict=True)
    return torch.cat(of_outputs, -1), torch.cat(weights)


def _start_fused_scatter(world: World, products: _Products) -> Any:
    """With the link free, the scatter starts with the first tiles of the input's gradient."""
    operands = (*_as_one(products), None)
    return dispatch(OPS["matmul_reduce_scatter"], world, operands, (SEQUENCE,), None, "pipelined", None, True)


def _fused(world: World, x: Tensor | None, grad: Tensor | None, products: _Products) -> _Exchanged:
    """The scatter is fused with one GEMM for all layers. Each step has a derivative."""
    own = None if grad is None else ops.reduce_scatter(grad, world, dim=SEQUENCE)
    if products:
        part = ops.matmul_reduce_scatter(*_as_one(products), world, dim=SEQUENCE)
        own = part if own is None else own + part
    return None if x is None else shared(ops.all_gather(x, world, dim=SEQUENCE), world._name), lambda: own
