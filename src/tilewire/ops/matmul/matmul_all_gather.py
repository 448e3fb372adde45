"""GEMM + all-gather of the columns, or all-scatter: the column-parallel layer with a whole output."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.fused_gemm import tilewire_fused_gemm_scatter, tilewire_fused_gemm_specialized
from tilewire.ops.collectives import all_gather
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import AUTO, Plan, Shaped, dispatch, operators, own_slice, register, shared
from tilewire.ops.matmul import common
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.local import multiply_then
from tilewire.ops.matmul.operands import Operand, as_matrix, flatten_rows
from tilewire.ops.matmul.scaled import add_scaled_form, scaled_call
from tilewire.ops.op import Algorithm, GemmShape, Machine, Op, Placement, Problem, Spec
from tilewire.ops.transport import chunks
from tilewire.ops.transport.copy_engine import Pipeline
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank
from tilewire.ops.transport.ranges import ranges
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, Launch, World

_NAME = "matmul_all_gather"


def matmul_all_gather(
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
    """All ranks' `a @ b`, side by side on every rank: (..., M, K) and (K, N/W) give (..., M, N).

    `bias` is (N,), or this rank's (N/W,) of it. The algorithms are "unfused", "sequential", "epilogue",
    "specialized", "producer_consumer", "overlapped" and "pipelined".

    fp8 operands need `a_scale` and `b_scale`, and give `out_dtype`, which is bf16 by default.
    """
    op, inputs, options = OP, (a, b, bias), ()
    if a_scale is not None or b_scale is not None or out_dtype is not None:
        op, inputs, options = scaled_call(OP, inputs, options, a_scale, b_scale, out_dtype, fast_accum, out)
    result: Tensor = dispatch(op, world, inputs, options, None if out is None else (out,), algorithm, config)
    return result


def infer(ranks: int, a: Shaped, b: Shaped, bias: Shaped | None) -> Problem:
    common.check_operands(_NAME, a, b, bias, column_shards=ranks)
    (k, n), options = b.shape, common.gemm_options(a, bias is not None)
    gemm = GemmShape(1, math.prod(a.shape[:-1]), n, k)
    collective = all_gather.infer(ranks, Spec((*a.shape[:-1], n), a.dtype), -1)
    return Problem(
        OP, a.dtype, (a.shape, b.shape), options, collective.outputs, gemm=gemm, collective=collective
    )


def reference(a: Sequence[Tensor], b: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    """`bias` is the whole one."""
    biases = [None] * len(b) if bias is None else bias.tensor_split(len(b))
    return torch.cat([common.product(*operands) for operands in zip(a, b, biases, strict=True)], -1)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, bias), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    own = own_slice(grad, -1, ctx.world)
    return (
        operators.matmul_all_reduce(own, b.T, None, ctx.world, *AUTO) if for_a else None,
        common.weight_grad(shared(a, ctx.world), own) if for_b else None,
        common.bias_grad(own if bias.shape == b.shape[1:] else grad) if for_bias else None,
    )


def _own_bias(bias: Tensor | None, b: Operand, rank: int) -> Tensor | None:
    n = b.shape[1]
    return bias if bias is None or len(bias) == n else bias[rank * n : (rank + 1) * n]


def _gemm(plan: Plan, rows: Operand, b: Operand, bias: Tensor | None, *, halves: bool = True) -> Gemm:
    return Gemm(plan, plan.config, rows[None], b, _own_bias(bias, b, plan.rank), halves=halves)


def _in_turn(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    common.multiply_and_communicate(plan, a, b, _own_bias(bias, b, plan.rank), out)


def _beside(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    """The gather runs on the GEMM's SMs, or on others and a stream of its own."""
    gemm, shard = (
        _gemm(plan, as_matrix(plan, a), b, bias),
        plan.scratch(plan.gemm_shape[:3], out.dtype),
    )
    gather = all_gather.kernel_launch(plan, shard, out, b.shape[1], gemm.schedule)
    if plan.algorithm.placement is Placement.SEPARATE_SMS:
        gather = dataclasses.replace(gather, dependent=False, stream=1)
    plan.call(gemm.producer(shard), gather)


def _specialized(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    gemm, shard = (
        _gemm(plan, as_matrix(plan, a), b, bias),
        plan.scratch(plan.gemm_shape[:3], out.dtype),
    )
    vector = chunks.vector(shard, b.shape[1])
    movers, message = chunks.partition(plan, shard, b.shape[1], plan.config.comm_sms, vector, width=plan.size)
    args = (
        gemm.a,
        *gemm.arguments(shard),
        shard,
        out,
        plan.workspace(out.dtype),
        message,
        plan.offset_of(shard),
    )
    block = chunks.constants(plan, vector)["BLOCK"]
    constants = {**gemm.constants, "RANKS": plan.size, "VECTOR": vector, "BLOCK": block}
    plan.call(Launch(tilewire_fused_gemm_specialized, gemm.schedule.programs + movers, args, constants))


def _epilogue(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    if not (piece := common.rows_in_workspace(plan, out.shape[-1], out)):
        return _in_turn(plan, a, b, bias, out)
    a, out = as_matrix(plan, a), out.view(-1, out.shape[-1])
    for top, bottom in ranges(len(a), piece):
        gemm = _gemm(plan, a[top:bottom], b, bias, halves=False)
        plan.call(gemm.to_all_ranks(tilewire_fused_gemm_scatter, out[top:bottom]))
    return None


def _epilogue_cost(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    """Every program stalls while its tile crosses the link, and has its own flags."""
    return (
        cost_model.gemm_time(problem, algorithm, config, machine)
        + cost_model.transfer_time(problem, algorithm.traffic, config.comm_sms, machine)
        + cost_model.memory_time(problem, algorithm.traffic, machine)
        + cost_model.barrier_time(machine, config.gemm_sms)
    )


def _pipelined(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    n = b.shape[1]
    if not (piece := common.rows_in_workspace(plan, n, out)):
        return _in_turn(plan, a, b, bias, out)
    a, out = as_matrix(plan, a), out.view(-1, plan.size, n)
    # A descriptor can write our columns where they belong, unless that is across PCIe.
    in_place = chunks.vector(out, n) > 1 and plan.offset_of(out) == NOT_SYMMETRIC
    room = None if in_place else plan.empty((min(piece, len(a)), n), out.dtype)
    for top, bottom in ranges(len(a), piece):
        gemm = _gemm(plan, a[top:bottom], b, bias)
        shard = out[top:bottom, plan.rank] if room is None else room[: bottom - top]
        line = Pipeline(plan, out.dtype, gemm.producer(shard[None]), producer=gemm.schedule)
        all_gather.by_copy_engine(line, shard, out[top:bottom])
        line.finish(out)
    return None


def multinode(
    levels: Hierarchy, a: Operand, b: Operand, bias: Tensor | None, out: Tensor
) -> Iterator[Stages]:
    a, slices = flatten_rows(a), by_rank(out.flatten(0, -2), 1, levels.size)
    for rows in levels.row_chunks(len(a), out.nbytes):
        collective = partial(all_gather.across_nodes, levels, slices=slices[:, rows])
        yield multiply_then(levels, a[rows], b, _own_bias(bias, b, levels.rank), collective, out)


_fused = partial(Algorithm, traffic=all_gather.ONE_SHOT, cost=cost_model.overlapping)

OP = register(
    Op(
        f"{_NAME}(Tensor a, Tensor b, Tensor? bias) -> Tensor",
        function=matmul_all_gather,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda result, a, b, bias: (a, b, bias),
        algorithms={
            **common.in_turn(_in_turn, all_gather.ONE_SHOT),
            "epilogue": _fused(
                _epilogue,
                cost=_epilogue_cost,
                placement=Placement.ONE_KERNEL,
                splits_k=False,
                any_width=False,
            ),
            "specialized": _fused(_specialized, placement=Placement.SEPARATE_SMS),
            "producer_consumer": _fused(_beside, placement=Placement.SEPARATE_SMS),
            "overlapped": _fused(_beside, placement=Placement.SHARED_SMS),
            "pipelined": _fused(_pipelined, traffic=all_gather.PIPELINED, placement=Placement.SHARED_SMS),
        },
        degenerate=_in_turn,
        multinode=multinode,
        autocast=True,
        settings=precision,
        samples=lambda ranks: [
            {"a": (70, 40), "b": (40, 72)},
            {"a": (2, 3, 9), "b": (9, 7), "bias": (7 * ranks,)},
        ],
    )
)
add_scaled_form(OP)
