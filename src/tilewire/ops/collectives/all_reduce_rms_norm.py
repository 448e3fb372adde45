"""All-reduce, residual add and RMSNorm."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from tilewire.kernels.chunks import SLOTS
from tilewire.kernels.rms_norm import tilewire_fused_all_reduce_rms_norm
from tilewire.ops import fp8
from tilewire.ops.collectives import all_reduce
from tilewire.ops.config import Config
from tilewire.ops.core import FLOATS, Plan, Shaped, dispatch, register, require_dtype, same_as, shared
from tilewire.ops.op import Algorithm, Op, Problem, Spec, cdiv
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
    quantize: torch.dtype | None = None,
    group: int | None = None,
    weight_offset: float = 0.0,
    out: tuple[Any, Tensor | None] | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """`(rms_norm(h) * (weight_offset + weight), h)` for `h = all_reduce(x) + residual`, in one kernel.

    `x`, `residual` and both results are (..., H) and of one type; `weight` is (H,), of any float type. The
    norm is computed in fp32. `out` is a pair, and may be `(x, residual)`. The algorithms are "one_shot" and
    "two_shot". With `async_op` it returns a `Work`.

    With `quantize`, an fp8 type, the first result is the pair that `tw.quantize` would make of it, with a
    scale for each row, or with `group=128` for each 128 of a row. There is then no gradient.
    """
    if out is not None and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise TypeError(f"{_NAME}: out must be a pair (normed, new residual); got {type(out)}")
    inputs = (x, residual, weight)
    if quantize is None:
        if group is not None:
            raise ValueError(f"{_NAME}: group={group!r} needs quantize, an fp8 type")
        return dispatch(OP, world, inputs, (eps, weight_offset), out, algorithm, config, async_op)
    pair = (None, None) if out is None or out[0] is None else out[0]
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
        raise TypeError(f"{_NAME}: with quantize, out must be ((q, s), new residual); got {type(pair)} first")
    outs, options = None if out is None else (out[1], *pair), (eps, weight_offset, quantize, group)
    results = dispatch(QUANTIZED, world, inputs, options, outs, algorithm, config, async_op)
    return results._arranged(_paired) if async_op else _paired(results)


def _paired(results: Sequence[Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
    added, q, scale = results
    return (q, scale), added


def infer(
    ranks: int, x: Shaped, residual: Shaped, weight: Shaped, eps: float, weight_offset: float = 0.0
) -> Problem:
    require_dtype(_NAME, "x", x, FLOATS)
    require_dtype(_NAME, "residual", residual, (x.dtype,))
    require_dtype(_NAME, "weight", weight, FLOATS)
    if x.ndim == 0 or residual.shape != x.shape or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"{_NAME}: x and residual must be (..., H) and weight (H,); "
            f"got {tuple(x.shape)}, {tuple(residual.shape)} and {tuple(weight.shape)}"
        )
    offset = (("weight_offset", float(weight_offset)),) if weight_offset else ()
    options = (("weight", weight.dtype), ("eps", float(eps)), *offset)
    return Problem(OP, x.dtype, (x.shape,), options, (same_as(x), same_as(x)), None if x.ndim == 1 else 0)


def _infer_quantized(
    ranks: int,
    x: Shaped,
    residual: Shaped,
    weight: Shaped,
    eps: float,
    weight_offset: float = 0.0,
    quantize: Any = None,
    group: int | None = None,
) -> Problem:
    problem = infer(ranks, x, residual, weight, eps, weight_offset)
    fp8.require_fp8_type(_NAME, "quantize", quantize)
    if group not in (None, fp8.GROUP):
        raise ValueError(f"{_NAME}: group must be None or {fp8.GROUP}; got {group!r}")
    if not x.shape[-1]:
        raise ValueError(f"{_NAME}: with quantize, H must be at least 1; x is {tuple(x.shape)}")
    scales = Spec((*x.shape[:-1], cdiv(x.shape[-1], group) if group else 1), torch.float32)
    options = (*problem.options, ("quantize", quantize), ("group", group))
    return problem._replace(
        op=QUANTIZED, options=options, outputs=(same_as(x), Spec(tuple(x.shape), quantize), scales)
    )


def reference(
    x: Sequence[Tensor], residual: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    added = all_reduce.reference(x) + residual
    wide = added.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight.float() + weight_offset)
    return normed.to(added.dtype), added


def backward(ctx: Any, grad_normed: Tensor, grad_added: Tensor) -> tuple[Tensor, ...]:
    (added, weight), (eps, weight_offset) = ctx.saved_tensors, ctx.options
    scale = torch.rsqrt(added.float().square().mean(-1, keepdim=True) + eps)
    unit, grad_unit = added * scale, grad_normed * (weight.float() + weight_offset)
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
    weight_offset: float = 0.0,
    quantized: tuple[Tensor | None, Tensor | None] = (None, None),
    group: int | None = None,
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
    tensors = (x, residual, weight, normed, added, *quantized, plan.workspace(x.dtype))
    args = (*tensors, message, x_offset, eps, weight_offset)
    row = triton.next_power_of_2(hidden)
    constants = {"SHOTS": shots, "RANKS": plan.size, "ROW": row, "GROUP": min(group or row, row)}
    constants |= chunks.constants(plan, chunks.vector(x, hidden))
    plan.call(Launch(tilewire_fused_all_reduce_rms_norm, programs, args, constants))


def _quantized_in_shots(
    shots: int, plan: Plan, *tensors: Tensor, quantize: torch.dtype, **options: Any
) -> None:
    x, residual, weight, added, q, scale = tensors
    fp8.require_fp8_type(_NAME, "quantize", quantize, plan.hardware.arch)
    summed = plan.empty(x.shape, x.dtype)
    _in_shots(shots, plan, x, residual, weight, summed, added, quantized=(q, scale), **options)


def across_nodes(
    levels: Hierarchy,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *outs: Tensor,
    quantize: torch.dtype | None = None,
    group: int | None = None,
    **options: float,
) -> Stages:
    total = x.new_empty(x.shape)
    yield from all_reduce.across_nodes(levels, x, total)
    normed, added = reference([total], residual, weight, **options)
    results = (added, *fp8.quantize(normed, group=group, dtype=quantize)) if quantize else (normed, added)
    for out, result in zip(outs, results, strict=True):
        out.copy_(result)


def _algorithms(steps: Callable[..., None]) -> dict[str, Algorithm]:
    return {
        "one_shot": Algorithm(partial(steps, 1), all_reduce.ONE_SHOT, cost_model.collective),
        "two_shot": Algorithm(partial(steps, 2), all_reduce.TWO_SHOT, cost_model.collective),
    }


_ARGUMENTS = "Tensor x, Tensor residual, Tensor weight, float eps, float weight_offset"

OP = register(
    Op(
        f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)",
        function=all_reduce_rms_norm,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda results, x, residual, weight, *_: (results[1], weight),
        algorithms=_algorithms(_in_shots),
        multinode=lambda *args, **options: [across_nodes(*args, **options)],
        in_place=(0, 1),
        token_inputs=2,
        samples=lambda ranks: [{"x": (5, 24), "residual": (5, 24), "weight": (24,)}],
    )
)
QUANTIZED: Op = register(
    Op(
        f"quantized_{_NAME}({_ARGUMENTS}, ScalarType quantize, SymInt? group) -> (Tensor, Tensor, Tensor)",
        infer=_infer_quantized,
        algorithms=_algorithms(_quantized_in_shots),
        multinode=OP.multinode,
        in_place=(1,),
        token_inputs=2,
    )
)
