"""The operations as `torch.ops.tilewire.*`, through which autograd and the compiler see them.

Each ends with the same three arguments: the world's name, the algorithm, and a `Config` as a list. No rank
appears in a graph, so all ranks compile the same one.
"""

# torch reads each operator's schema from its annotations, while what it forwards to may return a `Work`.
# mypy: warn-return-any=false

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch._library.effects import EffectType
from torch.library import custom_op

from tilewire.ops._arguments import dimension, require_reduction, resized
from tilewire.ops._config import Config
from tilewire.ops._gemm import check_operands, row_dimension, vendor
from tilewire.ops._routes import implementation
from tilewire.runtime import World, require_world, world_named

Tuned = list[int] | None
_CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


def setting(world: World, algorithm: str = "auto", config: Config | None = None) -> tuple[str, str, Tuned]:
    """An operator's last three arguments."""
    require_world(world)
    if config is None:
        return world._name, algorithm, None
    if not isinstance(config, Config):
        raise TypeError(f"config must be a tw.Config; got {config!r}")
    return world._name, algorithm, [getattr(config, field) or 0 for field in _CONFIG_FIELDS]


def _run(operation: str, inputs: Any, name: str, algorithm: str, tuned: Tuned, **options: Any) -> Any:
    world = world_named(name)
    config = Config(*(value or None for value in tuned)) if tuned else None
    return implementation(operation, world)(*inputs, world, algorithm=algorithm, config=config, **options)


def _local(kernel: Callable[..., Any]) -> CustomOpDef:
    return custom_op(f"tilewire::{kernel.__name__}", kernel, mutates_args=())


def _collective(kernel: Callable[..., Any]) -> CustomOpDef:
    """Peers count on each call, so the compiler may not drop, merge, repeat or reorder one."""
    operator = _local(kernel)
    operator.register_effect(EffectType.ORDERED)
    return operator


@_collective
def all_reduce(x: Tensor, op: str, world: str, algorithm: str, config: Tuned) -> Tensor:
    return _run("all_reduce", [x], world, algorithm, config, op=op)


@_collective
def all_gather(x: Tensor, dim: int, world: str, algorithm: str, config: Tuned) -> Tensor:
    return _run("all_gather", [x], world, algorithm, config, dim=dim)


@_collective
def reduce_scatter(x: Tensor, dim: int, op: str, world: str, algorithm: str, config: Tuned) -> Tensor:
    return _run("reduce_scatter", [x], world, algorithm, config, dim=dim, op=op)


@_collective
def all_to_all(x: Tensor, world: str, algorithm: str, config: Tuned) -> Tensor:
    return _run("all_to_all", [x], world, algorithm, config)


@_collective
def broadcast(x: Tensor, src: int, world: str, algorithm: str, config: Tuned) -> Tensor:
    return _run("broadcast", [x], world, algorithm, config, src=src)


@_collective
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, world: str, algorithm: str, config: Tuned
) -> tuple[Tensor, Tensor]:
    return _run("all_reduce_rms_norm", [x, residual, weight], world, algorithm, config, eps=eps)


@_collective
def matmul_all_reduce(
    a: Tensor, b: Tensor, bias: Tensor | None, world: str, algorithm: str, config: Tuned
) -> Tensor:
    return _run("matmul_all_reduce", [a, b], world, algorithm, config, bias=bias)


@_collective
def matmul_reduce_scatter(
    a: Tensor, b: Tensor, bias: Tensor | None, dim: int, world: str, algorithm: str, config: Tuned
) -> Tensor:
    return _run("matmul_reduce_scatter", [a, b], world, algorithm, config, bias=bias, dim=dim)


@_collective
def matmul_all_gather(
    a: Tensor, b: Tensor, bias: Tensor | None, world: str, algorithm: str, config: Tuned
) -> Tensor:
    return _run("matmul_all_gather", [a, b], world, algorithm, config, bias=bias)


@_collective
def all_gather_matmul(
    a: Tensor,
    bs: list[Tensor],
    biases: list[Tensor],
    dim: int,
    return_gathered: bool,
    world: str,
    algorithm: str,
    config: Tuned,
) -> list[Tensor]:
    """One product for each of `bs`, and then the gathered `a` if asked. `biases` may be empty."""
    options = {"bias": biases or None, "dim": dim, "return_gathered": return_gathered}
    result = _run("all_gather_matmul", [a, bs], world, algorithm, config, **options)
    return [*result[0], result[1].detach()] if return_gathered else result


# The layers need four more, which differ from the above or from torch's own in their gradients.


@_local
def own_slice(x: Tensor, dim: int, world: str) -> Tensor:
    """This rank's slice of a replicated tensor."""
    ranks = world_named(world)
    dim = dimension("taking this rank's slice", dim, x, divisible_by=ranks.size)
    return x.tensor_split(ranks.size, dim)[ranks.rank].clone(memory_format=torch.contiguous_format)


@_local
def for_shards(x: Tensor, world: str) -> Tensor:
    """A replicated tensor that each rank goes on to use in its own way, so that its gradient is partial."""
    return x.clone(memory_format=torch.contiguous_format)


@_local
def column_linear(x: Tensor, weight: Tensor, bias: Tensor | None, world: str) -> Tensor:
    """`linear` of a replicated `x` with this rank's rows of the weight."""
    result = x.new_empty(*x.shape[:-1], len(weight))
    check_operands("ColumnParallelLinear", x, weight.T, bias)
    vendor(x, weight.T, bias, result)
    return result


@_collective
def all_gather_for_shards(x: Tensor, dim: int, world: str) -> Tensor:
    """An all-gather whose result each rank multiplies by its own shards, so that its gradient is partial."""
    return _run("all_gather", [x], world, "auto", None, dim=dim)


def _ranks(world: str) -> int:
    return world_named(world).size


def _blank(like: Tensor, shape: Any, dim: int, length: int) -> Tensor:
    return like.new_empty(resized(tuple(shape), dim, length))


@all_reduce.register_fake
def _reduced(x: Tensor, op: str, *_: Any) -> Tensor:
    require_reduction("all_reduce", x, op)
    return x.new_empty(x.shape)


@all_to_all.register_fake
@broadcast.register_fake
@for_shards.register_fake
def _same_shape(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@all_gather.register_fake
@all_gather_for_shards.register_fake
def _gathered(x: Tensor, dim: int, world: str, *_: Any) -> Tensor:
    x = torch.atleast_1d(x)
    dim = dimension("all_gather", dim, x)
    return _blank(x, x.shape, dim, x.shape[dim] * _ranks(world))


@own_slice.register_fake
def _sliced(x: Tensor, dim: int, world: str) -> Tensor:
    dim = dimension("taking this rank's slice", dim, x, divisible_by=_ranks(world))
    return _blank(x, x.shape, dim, x.shape[dim] // _ranks(world))


@reduce_scatter.register_fake
def _scattered(x: Tensor, dim: int, op: str, world: str, *_: Any) -> Tensor:
    require_reduction("reduce_scatter", x, op)
    return _sliced(x, dim, world)


@all_reduce_rms_norm.register_fake
def _normed_and_added(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@matmul_all_reduce.register_fake
def _product(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    check_operands("a fused GEMM", a, b, None)
    return _blank(a, a.shape, a.ndim - 1, b.shape[1])


@column_linear.register_fake
def _linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return _product(x, weight.T)


@matmul_reduce_scatter.register_fake
def _scattered_product(a: Tensor, b: Tensor, bias: Any, dim: int, world: str, *_: Any) -> Tensor:
    return _sliced(_product(a, b), row_dimension("matmul_reduce_scatter", dim, a), world)


@matmul_all_gather.register_fake
def _gathered_product(a: Tensor, b: Tensor, bias: Any, world: str, *_: Any) -> Tensor:
    return _gathered(_product(a, b), -1, world)


@all_gather_matmul.register_fake
def _products_of_gathered(
    a: Tensor, bs: list[Tensor], biases: Any, dim: int, return_gathered: bool, world: str, *_: Any
) -> list[Tensor]:
    gathered = _gathered(a, row_dimension("all_gather_matmul", dim, a), world)
    return [_product(gathered, b) for b in bs] + [gathered] * return_gathered
