"""GEMM + all-reduce: the row-parallel layer."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.fused_gemm import tilewire_fused_gemm_atomic, tilewire_fused_gemm_low_latency
from tilewire.ops.collectives import all_reduce
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import Plan, Shaped, dispatch, register, shared
from tilewire.ops.matmul import common
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.local import multiply_then
from tilewire.ops.matmul.operands import Operand, as_matrix, flatten_rows
from tilewire.ops.matmul.scaled import add_scaled_form, scaled_call
from tilewire.ops.op import Algorithm, GemmShape, Machine, Op, Placement, Problem, Spec
from tilewire.ops.transport.copy_engine import Pipeline
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.ops.transport.ranges import ranges
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, Launch, World

_NAME = "matmul_all_reduce"


def matmul_all_reduce(
    a: Tensor,
    b: Tensor,
    world: World,
    *,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Tensor:
    """The sum over ranks of `a @ b`, on every rank: (..., M, K/W) and (K/W, N) give (..., M, N).

    `bias` (N,) is added once: rank 0's. The algorithms are "unfused", "sequential", "low_latency",
    "one_shot", "two_shot", "pipelined" and "atomic", whose rounding depends on timing.

    fp8 operands need `a_scale` and `b_scale`, and give `out_dtype`, which is bf16 by default.
    """
    op, inputs, options = OP, (a, b, bias), ()
    if a_scale is not None or b_scale is not None or out_dtype is not None:
        op, inputs, options = scaled_call(OP, inputs, options, a_scale, b_scale, out_dtype, fast_accum, out)
    result: Tensor = dispatch(op, world, inputs, options, None if out is None else (out,), algorithm, config)
    return result


def infer(ranks: int, a: Shaped, b: Shaped, bias: Shaped | None) -> Problem:
    common.check_operands(_NAME, a, b, bias)
    (k, n), options = b.shape, common.gemm_options(a, bias is not None)
    result, gemm = Spec((*a.shape[:-1], n), a.dtype), GemmShape(1, math.prod(a.shape[:-1]), n, k)
    collective = all_reduce.infer(ranks, result, "sum")
    return Problem(OP, a.dtype, (a.shape, b.shape), options, (result,), gemm=gemm, collective=collective)


def reference(a: Sequence[Tensor], b: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    """Each partial product is rounded to the output type, and then added in fp32."""
    return all_reduce.reference(common.partial_products(a, b, bias))


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    for_own = shared(grad, ctx.world)
    return (
        for_own @ b.T if for_a else None,
        common.weight_grad(a, for_own) if for_b else None,
        common.bias_grad(grad) if for_bias else None,
    )


def _gemm(plan: Plan, rows: Operand, b: Operand, bias: Tensor | None, *, halves: bool = True) -> Gemm:
    return Gemm(plan, plan.config, rows[None], b, bias if plan.rank == 0 else None, halves=halves)


def _in_turn(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    common.multiply_and_communicate(plan, a, b, bias if plan.rank == 0 else None, out)


def _sums_in_place(plan: Plan, out: Tensor) -> bool:
    """A sum that replaces its parts in the L2 cache spares them the way to memory.

    Only a dependent launch can wait for the GEMM after a fault, and so poison `out` after its last write.
    """
    return plan.link == "device" and plan.offset_of(out) != NOT_SYMMETRIC and plan.hardware.supports_pdl


def _in_shots(shots: int, plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    gemm, out = _gemm(plan, as_matrix(plan, a), b, bias), out.view(1, -1, b.shape[1])
    partial = out if shots == 2 and _sums_in_place(plan, out) else plan.scratch(out.shape, out.dtype)
    plan.call(
        gemm.producer(partial), all_reduce.kernel_launch(plan, partial, out, "sum", shots, gemm.schedule)
    )


def _low_latency(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    if b.shape[1] * out.element_size() % 4:  # a packet would hold parts of two rows
        return _in_turn(plan, a, b, bias, out)
    gemm = _gemm(plan, as_matrix(plan, a), b, bias, halves=False)
    args = (
        gemm.a,
        gemm.b,
        gemm.bias,
        gemm.partials(),
        gemm.scales,
        out,
        plan.packet_buffers(),
        gemm.schedule,
    )
    constants: dict[str, Any] = gemm.constants | all_reduce.low_latency_constants(plan, plan.config.num_warps)
    if plan.config.num_warps == 8 and plan.hardware.arch != "cpu":  # it has many packets, and few programs
        constants["BLOCK"] *= 2
    return plan.call(Launch(tilewire_fused_gemm_low_latency, gemm.schedule.programs, args, constants))


def _low_latency_cost(
    problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine
) -> float:
    """It saves a launch. Adding up the packets takes longest, and that comes after the GEMM."""
    transfer = cost_model.transfer_time(problem, algorithm.traffic, config.gemm_sms, machine)
    return cost_model.gemm_time(problem, algorithm, config, machine) + transfer - cost_model.LAUNCH


def _pipelined(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    if not (piece := common.rows_in_workspace(plan, b.shape[1], out)):
        return _in_turn(plan, a, b, bias, out)
    a, out = as_matrix(plan, a), out.view(-1, b.shape[1])
    partial = plan.empty((min(piece, len(out)), b.shape[1]), out.dtype)
    for top, bottom in ranges(len(out), piece):
        gemm, rows = _gemm(plan, a[top:bottom], b, bias), partial[: bottom - top]
        line = Pipeline(plan, out.dtype, gemm.producer(rows[None]), producer=gemm.schedule)
        all_reduce.by_copy_engine(line, rows.view(-1), out[top:bottom].view(-1))
        line.finish(out)
    return None


def _atomic(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    if not (piece := common.rows_in_workspace(plan, b.shape[1], out)):
        return _in_turn(plan, a, b, bias, out)
    a, out = as_matrix(plan, a), out.view(-1, b.shape[1])
    for top, bottom in ranges(len(out), piece):
        gemm = _gemm(plan, a[top:bottom], b, bias, halves=False)
        plan.call(gemm.to_all_ranks(tilewire_fused_gemm_atomic, out[top:bottom]))
    return None


def _needs_atomics(problem: Problem, machine: Machine) -> str | None:
    return (
        None if machine.has_atomics else f"needs world.has_atomics, which is False with link={machine.link!r}"
    )


def multinode(
    levels: Hierarchy, a: Operand, b: Operand, bias: Tensor | None, out: Tensor
) -> Iterator[Stages]:
    a, out, bias = flatten_rows(a), out.flatten(0, -2), bias if levels.rank == 0 else None
    for rows in levels.row_chunks(len(a), out.nbytes):
        yield multiply_then(
            levels, a[rows], b, bias, partial(all_reduce.across_nodes, levels, out=out[rows]), out
        )


_fused = partial(Algorithm, cost=cost_model.overlapping, placement=Placement.SHARED_SMS)

OP = register(
    Op(
        f"{_NAME}(Tensor a, Tensor b, Tensor? bias) -> Tensor",
        function=matmul_all_reduce,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda result, a, b, bias: (a, b),
        algorithms={
            **common.in_turn(_in_turn, all_reduce.TWO_SHOT),
            "atomic": Algorithm(
                _atomic,
                all_reduce.ONE_SHOT,
                cost_model.overlapping,
                _needs_atomics,
                Placement.ONE_KERNEL,
                automatic=False,
                deterministic=False,
                splits_k=False,
                any_width=False,
            ),
            "low_latency": Algorithm(
                _low_latency,
                all_reduce.LOW_LATENCY,
                _low_latency_cost,
                all_reduce.needs_small_message,
                Placement.ONE_WAVE,
                any_width=False,
            ),
            "one_shot": _fused(partial(_in_shots, 1), all_reduce.ONE_SHOT),
            "two_shot": _fused(partial(_in_shots, 2), all_reduce.TWO_SHOT),
            "pipelined": _fused(_pipelined, all_reduce.PIPELINED),
        },
        degenerate=_in_turn,
        multinode=multinode,
        autocast=True,
        settings=precision,
        samples=lambda ranks: [{"a": (70, 40), "b": (40, 72)}, {"a": (2, 3, 9), "b": (9, 7), "bias": (7,)}],
    )
)
add_scaled_form(OP)
