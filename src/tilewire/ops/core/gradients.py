"""What the operations' backward passes share.

The convention is Megatron's. A tensor that is the same on every rank is one tensor, not W of them: all ranks
compute the same loss from it, and each holds its whole gradient. So an all-reduce passes its gradient
through, an all-gather keeps its own slice, and a replicated input's gradient is summed over the ranks.

A backward pass calls other operations as `operators.name(..., world, *AUTO)`, so that their modules need not
import each other.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from tilewire.ops.core.arguments import dimension, resized
from tilewire.runtime import world_named

operators: Any = torch.ops.tilewire

AUTO = ("auto", None)  # the forward pass's algorithm and config were chosen for another problem


def keep_options(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options = inputs[1:]


@custom_op("tilewire::own_slice", mutates_args=())
def own_slice(x: Tensor, dim: int, world: str) -> Tensor:
    """This rank's slice of a replicated tensor."""
    ranks = world_named(world)
    dim = dimension("taking this rank's slice", dim, x, divisible_by=ranks.size)
    return x.tensor_split(ranks.size, dim)[ranks.rank].clone(memory_format=torch.contiguous_format)


@own_slice.register_fake
def _sliced(x: Tensor, dim: int, world: str) -> Tensor:
    ranks = world_named(world).size
    dim = dimension("taking this rank's slice", dim, x, divisible_by=ranks)
    return x.new_empty(resized(x.shape, dim, x.shape[dim] // ranks))


own_slice.register_autograd(
    lambda ctx, grad: (operators.all_gather(grad, *ctx.options, *AUTO), None, None),
    setup_context=keep_options,
)


@custom_op("tilewire::for_shards", mutates_args=())
def for_shards(x: Tensor, world: str) -> Tensor:
    """A replicated tensor that each rank goes on to use in its own way, so that its gradient is partial."""
    return x.clone(memory_format=torch.contiguous_format)


for_shards.register_fake(lambda x, world: x.new_empty(x.shape))
for_shards.register_autograd(
    lambda ctx, grad: (operators.all_reduce(grad, "sum", *ctx.options, *AUTO), None),
    setup_context=keep_options,
)


def shared(replicated: Tensor, world: str) -> Tensor:
    """`for_shards`, where autograd records. In a backward pass that is only for a second derivative."""
    is_recorded = replicated.requires_grad and torch.is_grad_enabled()
    return for_shards(replicated, world) if is_recorded else replicated
