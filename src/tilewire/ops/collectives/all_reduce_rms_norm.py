"""All-reduce, residual add and RMSNorm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from tilewire.kernels.chunks import SLOTS
from tilewire.kernels.rms_norm import tilewire_fused_all_reduce_rms_norm
from tilewire.ops.collectives import all_reduce
from tilewire.ops.config import Config
from tilewire.ops.core import FLOATS, Plan, Shaped, dispatch, register, require_dtype, same_as, shared
from tilewire.ops.op import Algorithm, Op, Problem
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, Launch, World

_NAME = "all_reduce_rms_norm"
_LONGEST_ROW = 1 << 16  # a row is normalised in registers


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    world: World,
    *,
    eps: float = 1e-6,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """`(rms_norm(h) * weight, h)` for `h = all_reduce(x) + residual`, in one kernel.

    `x`, `residual` and both results are (..., H) and of one type; `weight` is (H,), of any float type. The
    norm is computed in fp32. `out` is a pair, and may be `(x, residual)`. The algorithms are "one_shot" and
    "two_shot". With `async_op` it returns a `Work`.
    """
    if out is not None and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise TypeError(f"{_NAME}: out must be a pair (normed, new residual); got {type(out)}")
    return dispatch(OP, world, (x, residual, weight), (eps,), out, algorithm, config, async_op)


def infer(ranks: int, x: Shaped, residual: Shaped, weight: Shaped, eps: float) -> Problem:
    require_dtype(_NAME, "x", x, FLOATS)
    require_dtype(_NAME, "residual", residual, (x.dtype,))
    require_dtype(_NAME, "weight", weight, FLOATS)
    if x.ndim == 0 or residual.shape != x.shape or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"{_NAME}: x and residual must be (..., H) and weight (H,); "
            f"got {tuple(x.shape)}, {tuple(residual.shape)} and {tuple(weight.shape)}"
        )
    options = (("weight", weight.dtype), ("eps", float(eps)))
    return Problem(OP, x.dtype, (x.shape,), options, (same_as(x), same_as(x)), None if x.ndim == 1 else 0)


def reference(
    x: Sequence[Tensor], residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    added = all_reduce.reference(x) + residual
    wide = added.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()
    return normed.to(added.dtype), added


def backward(ctx: Any, grad_normed: Tensor, grad_added: Tensor) -> tuple[Tensor, ...]:
    (added, weight), (eps,) = ctx.saved_tensors, ctx.options
    scale = torch.rsqrt(added.float().square().mean(-1, keepdim=True) + eps)
    unit, grad_unit = added * scale, grad_normed * weight.float()
    grad = scale * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) + grad_added
    grad = grad.to(added.dtype)
    return shared(grad, ctx.world), grad, (grad_normed * unit).sum_to_size(weight.shape).to(weight.dtype)


def _in_shots(
    shots: int,
    plan: Plan,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    normed: Tensor,
    added: Tensor,
    eps: float,
) -> None:
    hidden = x.shape[-1]
    longest = min(_LONGEST_ROW, chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value // x.element_size())
    if hidden > longest:
        raise ValueError(
            f"{_NAME}: H is {hidden:,}, and this world serves rows of up to {longest:,} (a larger "
            f"workspace_size raises that to {_LONGEST_ROW:,}); use tw.all_reduce and torch's rms_norm"
        )
    x, residual, weight = plan.dense(x), plan.dense(residual), plan.dense(weight)
    programs, message = chunks.partition(plan, x, hidden, plan.config.comm_sms, hidden)
    # Peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if plan.same_start(x, normed) else plan.offset_of(x)
    args = (x, residual, weight, normed, added, plan.workspace(x.dtype), message, x_offset, eps)
    constants = {"SHOTS": shots, "RANKS": plan.size, "ROW": triton.next_power_of_2(hidden)}
    constants |= chunks.constants(plan, chunks.vector(x, hidden))
    plan.call(Launch(tilewire_fused_all_reduce_rms_norm, programs, args, constants))


def across_nodes(
    levels: Hierarchy, x: Tensor, residual: Tensor, weight: Tensor, normed: Tensor, added: Tensor, eps: float
) -> Stages:
    total = x.new_empty(x.shape)
    yield from all_reduce.across_nodes(levels, x, total)
    for out, result in zip((normed, added), reference([total], residual, weight, eps), strict=True):
        out.copy_(result)


OP = register(
    Op(
        f"{_NAME}(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
        function=all_reduce_rms_norm,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda results, x, residual, weight, eps: (results[1], weight),
        algorithms={
            "one_shot": Algorithm(partial(_in_shots, 1), all_reduce.ONE_SHOT, cost_model.collective),
            "two_shot": Algorithm(partial(_in_shots, 2), all_reduce.TWO_SHOT, cost_model.collective),
        },
        multinode=lambda *args, eps: [partial(across_nodes, eps=eps)(*args)],
        in_place=(0, 1),
        token_inputs=2,
        samples=lambda ranks: [{"x": (5, 24), "residual": (5, 24), "weight": (24,)}],
    )
)
