"""What the reducing collectives share: their checks, their arithmetic and its gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewire.ops.core import AUTO, FLOATS, Shaped, operators, require_dtype, shared
from tilewire.ops.op import Machine, Problem
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.runtime import world_named

REDUCIBLE = (*FLOATS, torch.int32, torch.int64)
REDUCTIONS = ("sum", "avg", "min", "max")


def require_reduction(operation: str, x: Shaped, op: str) -> None:
    require_dtype(operation, "x", x, REDUCIBLE)
    if op not in REDUCTIONS:
        raise ValueError(f"{operation}: op must be one of {', '.join(map(repr, REDUCTIONS))}; got {op!r}")


def needs_sum(problem: Problem, machine: Machine) -> str | None:
    return None if problem.option("op") == "sum" else f"takes op='sum', and this is {problem.option('op')!r}"


def kernel_op(op: str, x: Tensor) -> str:
    return "integer avg" if op == "avg" and not x.is_floating_point() else op


def _divided(x: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """An integer average is made from the sums of these, which cannot overflow as that of `x` can."""
    return x.div(ranks, rounding_mode="trunc"), x.fmod(ranks)


def _integer_average(quotients: Tensor, remainders: Tensor, ranks: int) -> Tensor:
    carry, remainder = _divided(remainders, ranks)
    quotient = quotients + carry
    return torch.where(quotient.sign() == -remainder.sign(), quotient - quotient.sign(), quotient)


def reduce(parts: Sequence[Tensor], op: str, ranks: int | None = None) -> Tensor:
    """In fp32 and in order. An average is over `ranks`, where each part is already a sum of several."""
    ranks = ranks or len(parts)
    if kernel_op(op, parts[0]) == "integer avg":
        quotients, remainders = zip(*(_divided(part, ranks) for part in parts), strict=True)
        return _integer_average(reduce(quotients, "sum"), reduce(remainders, "sum"), ranks)
    combine = {"min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    total, *rest = (part.float() if part.is_floating_point() else part for part in parts)
    for part in rest:
        total = combine(total, part)
    if op == "avg":  # given a Python number, torch multiplies by its reciprocal on a GPU
        total = total / total.new_full((1,) * total.ndim, ranks)
    return total.to(parts[0].dtype)


def in_two_levels(
    levels: Hierarchy,
    stages: Callable[[Hierarchy, Tensor, Tensor, str, Callable[[Tensor], Tensor]], Stages],
    x: Tensor,
    out: Tensor,
    op: str,
) -> Stages:
    """`stages(levels, x, out, node_op, combine)` reduces within each node, and then across nodes.

    NCCL's own reductions promise neither fp32 nor an order, nor equal bits on all ranks.
    """
    if kernel_op(op, x) == "integer avg":
        quotients, remainders = out.new_empty(2, *out.shape)
        for terms, total in zip(_divided(x, levels.size), (quotients, remainders), strict=True):
            yield from in_two_levels(levels, stages, terms, total, "sum")
        out.copy_(_integer_average(quotients, remainders, levels.size))
    elif op == "avg" and x.dtype != torch.float16:  # in which a node's sum could overflow
        yield from stages(levels, x, out, "sum", lambda parts: reduce(parts.unbind(), op, levels.size))
    else:
        yield from stages(levels, x, out, op, lambda parts: reduce(parts.unbind(), op))


def save_if_chosen(op: str, x: Tensor, result: Tensor) -> tuple[Tensor, ...]:
    return (x, result) if op in ("min", "max") else ()


def gradient(
    grad: Tensor, op: str, world: str, x: Tensor | None = None, result: Tensor | None = None
) -> Tensor:
    """That of one rank's part in a reduction. Ranks that tie share it, as in `torch.amax`."""
    grad = shared(grad, world)
    if x is None or result is None:
        return grad if op == "sum" else grad.div(world_named(world).size)
    chosen = (x == result).to(grad.dtype)
    return torch.div(grad * chosen, operators.all_reduce(chosen, "sum", world, *AUTO))
