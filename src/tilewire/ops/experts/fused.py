"""The two halves of a layer: dispatch and then a grouped GEMM, and a grouped GEMM and then combine.

Neither keeps the rows in between, which are the layer's largest tensors. A backward pass makes them again.
"""

import math
from typing import Any

from torch import Tensor

from tilewire.ops.config import KernelConfig
from tilewire.ops.core import AUTO, Plan, Shaped, operators, register
from tilewire.ops.experts import combine, dispatch, exchange, grouped_gemm
from tilewire.ops.experts.grouped_gemm import GroupedGemm, Operands
from tilewire.ops.matmul.gemm import precision
from tilewire.ops.op import Algorithm, Machine, Op, Placement, Problem, Spec, ragged
from tilewire.ops.transport.links import has_slow_link
from tilewire.ops.tuning import cost_model

_EXPOSED = 0.6  # the part of a transfer over PCIe that the GEMM beside it does not hide
_COST_OF_OVERLAP = 10e-6  # seconds


def _problem(op: Op, collective: Problem, weight: Shaped, result: Spec, **options: Any) -> Problem:
    shapes = (*collective.shapes, tuple(weight.shape))
    problem = ragged(
        op, result.dtype, shapes, (*collective.options, ("weight", weight.dtype), *options.items()), (result,)
    )
    return problem._replace(collective=collective)


def _infer_dispatch(ranks: int, x: Shaped, weight: Shaped, bias: Shaped | None, *rest: Any) -> Problem:
    *route, _, _, rows, zeros, block_m, activation, dtype = rest
    result = Spec((rows, weight.shape[1] // (2 if activation else 1)), dtype)
    collective = dispatch.OP.infer(ranks, x, *route, rows, zeros)
    return _problem(DISPATCH_GEMM, collective, weight, result, block_m=block_m, activation=activation)


def _infer_combine(ranks: int, rows: Shaped, weight: Shaped, bias: Shaped | None, *rest: Any) -> Problem:
    *weights_and_route, _, _, block_m, dtype = rest
    collective = combine.OP.infer(ranks, Spec((rows.shape[0], weight.shape[1]), dtype), *weights_and_route)
    return _problem(GEMM_COMBINE, collective, weight, collective.outputs[0], block_m=block_m)


def _dispatch_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, bias, *route), (count, _, _, activation, _) = ctx.saved_tensors, ctx.options
    rows = operators.moe_dispatch(x, *route, count, dispatch.ZERO_PADDING, ctx.world, *AUTO)
    grad_rows, *others = grouped_gemm.gradients(
        grad, rows, weight, bias, route[2], activation, ctx.needs_input_grad
    )
    grad_x = None if grad_rows is None else dispatch.gradient(grad_rows, route, ctx.world)
    return grad_x, *others, *[None] * 6


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight, bias, weights, *route), needed = ctx.saved_tensors, ctx.needs_input_grad
    results = grouped_gemm.by_torch(rows, weight, bias, route[2], None) if needed[3] else None
    grad, grad_weights = combine.gradients(grad, len(rows), results, weights, route, ctx.world)
    grads = grouped_gemm.gradients(grad, rows, weight, bias, route[2], None, needed)
    return *grads, grad_weights, *[None] * 6


def _overlaps(plan: Plan) -> bool:
    return plan.algorithm.placement is Placement.SHARED_SMS


def _dispatch_then_multiply(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *tensors: Tensor,
    zeros: int,
    block_m: int,
    activation: str | None,
) -> None:
    *route, row_scale, scale, out = tensors
    rows = plan.empty((len(out), x.shape[1]), x.dtype)
    gemm = GroupedGemm(
        plan, Operands(rows, weight, bias, row_scale, scale), route[2], out, block_m, activation
    )
    if _overlaps(plan) and (sender := dispatch.in_order(plan, x, route, rows, zeros, block_m)):
        plan.call(sender, gemm.consumer(sender.programs))
    else:
        plan.collective.steps(plan, x, *route, rows, zeros=zeros)
        plan.call(gemm.alone())


def _multiply_then_combine(
    plan: Plan,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    *tensors: Tensor,
    block_m: int,
) -> None:
    *route, row_scale, scale, out = tensors
    operands, results = (
        Operands(rows, weight, bias, row_scale, scale),
        plan.empty((len(rows), out.shape[1]), out.dtype),
    )
    gemm = GroupedGemm(plan, operands, route[2], results, block_m, None, in_panels=_overlaps(plan))
    if _overlaps(plan):
        plan.call(gemm.producer(), combine.launch(plan, results, weights, route, out, gemm))
    else:
        plan.call(gemm.alone())
        plan.collective.steps(plan, results, weights, *route, out)


def _in_turn(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    """Both algorithms have the same GEMM, so their costs leave it out."""
    return cost_model.cheapest_collective(problem, config, machine)[0]


def _overlapping(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    """On a fast link the few programs that fit beside the GEMM hold it up for longer than they save."""
    transfer = cost_model.transfer_time(problem, algorithm.traffic, config.comm_sms, machine)
    return _COST_OF_OVERLAP + _EXPOSED * transfer if has_slow_link(machine) else math.inf


def _declare(schema: str, steps: Any, **rest: Any) -> Op:
    algorithms = {
        "sequential": Algorithm(steps, exchange.ONE_SHOT, _in_turn),
        "overlapped": Algorithm(
            steps, exchange.ONE_SHOT, _overlapping, exchange.needs_own_batches, Placement.SHARED_SMS
        ),
    }
    return register(
        Op(schema, algorithms=algorithms, settings=precision, variants=grouped_gemm.every_tile, **rest)
    )


_GEMM, _SCALES = "Tensor weight, Tensor? bias", "Tensor? row_scale, Tensor? scale"

DISPATCH_GEMM = _declare(
    f"moe_dispatch_gemm(Tensor x, {_GEMM}, {exchange.ROUTE}, {_SCALES}, SymInt rows, SymInt zeros, "
    "SymInt block_m, str? activation, ScalarType dtype) -> Tensor",
    _dispatch_then_multiply,
    infer=_infer_dispatch,
    backward=_dispatch_backward,
    save=lambda result, *inputs: inputs[:7],
    communicates_first=True,
)
GEMM_COMBINE = _declare(
    f"moe_gemm_combine(Tensor rows, {_GEMM}, Tensor weights, {exchange.ROUTE}, {_SCALES}, SymInt block_m, "
    "ScalarType dtype) -> Tensor",
    _multiply_then_combine,
    infer=_infer_combine,
    backward=_combine_backward,
    save=lambda result, *inputs: inputs[:8],
)
