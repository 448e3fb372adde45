"""All-gather + GEMM: the column-parallel layer under sequence parallelism."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewire.kernels.all_gather import tilewire_all_gather_in_turn
from tilewire.kernels.fused_gemm import tilewire_fused_gemm_pull
from tilewire.kernels.gemm.schedule import GatherProgress
from tilewire.ops.collectives import all_gather
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import AUTO, Plan, Shaped, dispatch, operators, own_slice, register, resized, shared
from tilewire.ops.matmul import common
from tilewire.ops.matmul.descriptors import aligned_length, by_pointers, with_aligned_rows
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.local import multiply_in_cluster
from tilewire.ops.matmul.operands import Operand, Scaled, map_rows, values_of, with_values
from tilewire.ops.matmul.scaled import add_scaled_form, scaled_call
from tilewire.ops.op import Algorithm, GemmShape, Machine, Op, Placement, Problem, Spec, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.transport.copy_engine import COLLECT, RECEIVE, SEND, Pipeline, capacity, count_chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_batch_and_rank
from tilewire.ops.transport.ranges import aligned_ranges, even_ranges, rectangles
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, Launch, World

_NAME = "all_gather_matmul"

Tensors = Tensor | Sequence[Tensor]


def all_gather_matmul(
    a: Tensor,
    b: Tensors,
    world: World,
    *,
    dim: int = -2,
    return_gathered: bool = False,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    out: Tensors | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Any:
    """All ranks' `a`, joined along `dim`, times this rank's `b`: (..., M/W, K) and (K, N) give (..., M, N).

    `dim` is any dimension but the last. With a list for `b`, such as Q, K and V, one gather serves all and
    the result is a list; `bias` and `out` are then lists too. With `return_gathered` it returns
    `(result, gathered a)`. The algorithms are "unfused", "sequential", "overlapped", "pipelined" and "pull".

    fp8 operands need `a_scale` and `b_scale`, and give `out_dtype`, which is bf16 by default. The gathered
    `a` is then a pair: its values, and a scale for each row or for each group of a row.
    """
    op, weights = OP, _one_for_each(b, "b", b)
    biases: list[Tensor] = []
    inputs, options = (a, weights, biases), (dim, bool(return_gathered))
    outs = None if out is None else _one_for_each(b, "out", out)
    if a_scale is not None or b_scale is not None or out_dtype is not None:
        scales = None if b_scale is None else _one_for_each(b, "b_scale", b_scale)
        op, inputs, options = scaled_call(
            OP, inputs, options, a_scale, scales, out_dtype, fast_accum, outs and outs[0]
        )
    if bias is not None:  # autograd cannot follow a list with gaps in it
        dtype = None if op is OP else options[-2]
        for weight, given in zip(weights, _one_for_each(b, "bias", bias), strict=True):
            biases.append(weight.new_zeros(weight.shape[1:], dtype=dtype) if given is None else given)
    if outs is not None and return_gathered:
        outs += [None] if op is OP else [None, None]
    results = dispatch(op, world, inputs, options, outs, algorithm, config)
    products = results[: len(weights)] if isinstance(b, (list, tuple)) else results[0]
    return (products, results[-1] if op is OP else tuple(results[-2:])) if return_gathered else products


def _one_for_each(b: Any, name: str, value: Any) -> list[Any]:
    if not isinstance(b, (list, tuple)):
        return [value]
    if not b:
        raise ValueError(f"{_NAME}: b is an empty list; give at least one weight")
    if not isinstance(value, (list, tuple)) or len(value) != len(b):
        raise ValueError(f"{_NAME}: b is a list of {len(b)}, so {name} must be a list of {len(b)} too")
    return list(value)


def infer(
    ranks: int, a: Shaped, b: list[Shaped], bias: list[Shaped], dim: int, return_gathered: bool = False
) -> Problem:
    """The outputs are a product for each of `b`, and then the gathered `a` if asked. `bias` may be empty."""
    for index, weight in enumerate(b):
        common.check_operands(_NAME, a, weight, bias[index] if bias else None)
    dim = common.row_dimension(_NAME, dim, a)
    collective = all_gather.infer(ranks, a, dim)
    whole = collective.outputs[0].shape
    outputs = [Spec((*whole[:-1], weight.shape[1]), a.dtype) for weight in b]
    options = [("dim", dim), *common.gemm_options(a, bool(bias))]
    if return_gathered:
        outputs, options = [*outputs, *collective.outputs], [*options, ("return_gathered", True)]
    n = sum(weight.shape[1] for weight in b)
    gemm = GemmShape(math.prod(a.shape[:dim]) * ranks, math.prod(a.shape[dim:-1]), n, a.shape[-1])
    shapes = (a.shape, *(weight.shape for weight in b))
    return Problem(OP, a.dtype, shapes, tuple(options), tuple(outputs), dim, 1, gemm, collective)


def reference(a: Sequence[Tensor], b: Tensor, dim: int = -2, bias: Tensor | None = None) -> Tensor:
    return common.product(torch.cat(list(a), dim), b, bias)


def backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """It gathers `a` again: to keep it would take the memory that sequence parallelism is there to save."""
    (a, *weights), (for_a, for_weights, for_biases, *_) = ctx.saved_tensors, ctx.needs_input_grad
    (dim, return_gathered), world = ctx.options, ctx.world
    products, grad_a = grads[: len(weights)], None
    if for_a:
        grad, b = (torch.cat(parts, -1) if len(parts) > 1 else parts[0] for parts in (products, weights))
        grad_a = operators.matmul_reduce_scatter(grad, b.T, None, dim, world, *AUTO)
        if return_gathered:
            grad_a = grad_a + own_slice(grads[-1], dim, world)
    whole = shared(operators.all_gather(a, dim, world, *AUTO), world) if any(for_weights) else a
    return (
        grad_a,
        [
            common.weight_grad(whole, grad) if wanted else None
            for grad, wanted in zip(products, for_weights, strict=True)
        ],
        [
            common.bias_grad(grad) if wanted else None
            for grad, wanted in zip(products, for_biases, strict=False)
        ],
    )


class _Layer(NamedTuple):
    b: Operand
    bias: Tensor | None
    out: Tensor


def _layers(
    b: list[Operand], bias: list[Tensor], outputs: Sequence[Tensor]
) -> tuple[list[_Layer], Tensor | None, Tensor | None]:
    """And the outputs for the gathered `a` and for its scales, where there are such."""
    layers = [_Layer(weight, bias[i] if bias else None, outputs[i]) for i, weight in enumerate(b)]
    gathered, scales = [*outputs[len(b) :], None, None][:2]
    return layers, gathered, scales


def _with_all_scales(plan: Plan, a: Operand, scales: Tensor | None) -> Operand:
    """Our own values, with every rank's scales. Those are few, and go first in a call of their own."""
    if not isinstance(a, Scaled) or (plan.size == 1 and scales is None):
        return a
    dim, own = plan.problem.option("dim"), a.scale
    if scales is None:
        scales = plan.empty(resized(own.shape, dim, own.shape[dim] * plan.size), own.dtype)
    if own.numel():
        plan.call(all_gather.kernel_launch(plan, plan.dense(own), scales, math.prod(own.shape[dim:])))
    return dataclasses.replace(a, scale=scales)


def _in_turn(
    plan: Plan, a: Operand, b: list[Operand], bias: list[Tensor], *outputs: Tensor, **options: Any
) -> None:
    layers, gathered, scales = _layers(b, bias, outputs)
    a = _with_all_scales(plan, a, scales)
    if plan.size > 1:
        gathered = plan.empty(*plan.problem.communication.outputs[0]) if gathered is None else gathered
        plan.communicate(values_of(a), gathered)
        a = with_values(a, gathered)
    elif gathered is not None:
        plan.copy(gathered, values_of(a))
    for layer in layers:
        common.multiply(plan, a, *layer)


_Piece = Callable[[Plan, Operand, list[_Layer], slice, Tensor | None], None]


def _in_pieces(
    multiply: _Piece,
    plan: Plan,
    a: Operand,
    b: list[Operand],
    bias: list[Tensor],
    *outputs: Tensor,
    **options: Any,
) -> None:
    """As many rows of each segment at a time as the workspace holds, each row 16-byte aligned."""
    segments, m, _, k = plan.gemm_shape
    row_size, batches = aligned_length(k, values_of(a)), segments // plan.size
    if not (piece := capacity(plan, values_of(a)) // (batches * row_size)):
        return _in_turn(plan, a, b, bias, *outputs)
    layers, gathered, scales = _layers(b, bias, [out.view(segments, m, -1) for out in outputs])
    a = map_rows(lambda x: plan.reshape(x, -1, m, x.shape[-1]), _with_all_scales(plan, a, scales))
    for top, bottom in aligned_ranges(m, piece):
        rows = a[:, top:bottom]
        shard = plan.dense(values_of(rows)) if row_size == k else with_aligned_rows(plan, values_of(rows))
        multiply(plan, with_values(rows, shard), layers, slice(top, bottom), gathered)
    return None


def _gathering(feed: Callable[[Plan, Tensor, Tensor, list[tuple[Gemm, Tensor]]], None]) -> _Piece:
    def multiply(plan: Plan, own: Operand, layers: list[_Layer], rows: slice, kept: Tensor | None) -> None:
        shape, shard = resized(own.shape, 0, len(own) * plan.size), values_of(own)
        gathered = kept if kept is not None and kept.shape == shape else plan.empty(shape, shard.dtype)
        whole = with_values(own, gathered[..., : plan.gemm_shape.k])
        gemms = [
            (Gemm(plan, plan.config, whole, b, bias, shards=plan.size, first_shard=plan.rank), out[:, rows])
            for b, bias, out in layers
        ]
        feed(plan, shard, gathered, gemms)
        if kept is not None and kept is not gathered:
            plan.copy(kept[:, rows], values_of(whole))

    return multiply


@_gathering
def _overlapped(plan: Plan, shard: Tensor, gathered: Tensor, gemms: list[tuple[Gemm, Tensor]]) -> None:
    vector = 16 // shard.element_size()
    programs, message = chunks.partition(plan, shard, shard[0].numel(), plan.config.comm_sms, vector)
    args = (shard, gathered, plan.workspace(shard.dtype), message, plan.offset_of(shard))
    constants = {"RANKS": plan.size, **chunks.constants(plan, vector, beside_gemm=True)}
    progress = GatherProgress(programs, shard.shape[2], programs * message.chunk)
    plan.call(
        Launch(tilewire_all_gather_in_turn, programs, args, constants, primary=True),
        *(
            gemm.consumer(shard, out, progress, dependent=index == 0)
            for index, (gemm, out) in enumerate(gemms)
        ),
    )


@_gathering
def _pipelined(plan: Plan, shard: Tensor, gathered: Tensor, gemms: list[tuple[Gemm, Tensor]]) -> None:
    (batches, m, k), line = shard.shape, Pipeline(plan, shard.dtype)
    rows, by_rank = shard.view(-1, k), gathered.view(batches, plan.size, m * k)
    cuts = even_ranges(len(rows), count_chunks(plan, shard.nbytes, plan.size))
    outbox = line.room(*rows.shape)
    sent = [line.send(SEND, [(outbox[start:stop], rows[start:stop])]) for start, stop in cuts]
    if plan.problem.option("return_gathered"):
        line.copy(COLLECT, [(by_rank[:, plan.rank], shard.flatten(1))])
    for turn, holder in enumerate(line.others, 1):
        source = plan.on_peer(outbox, holder).view(batches, m * k)
        for index, (start, stop) in enumerate(cuts):
            if turn == 1:
                line.receive(RECEIVE, sent[index])
            blocks = rectangles(start * k, stop * k, m * k)
            line.copy(
                RECEIVE, [(by_rank[down, holder, across], source[down, across]) for down, across, _ in blocks]
            )
            line.signal_progress(turn * len(cuts) + index + 1)
    progress = GatherProgress(1, k, cuts[0][1] * k)
    line.finish(gathered, *(gemm.consumer(shard, out, progress) for gemm, out in gemms))


def _pull_piece(plan: Plan, a: Operand, layers: list[_Layer], rows: slice, kept: Tensor | None) -> None:
    """A copy beside the GEMM would put its programs out of step, and cost more than it does before."""
    offered = shard = values_of(a)
    if plan.offset_of(shard) == NOT_SYMMETRIC:
        offered = plan.workspace(shard.dtype)[: shard.numel()].view(shard.shape)
        plan.copy(offered, shard)
    for b, bias, out in layers:
        own = shard[..., : len(b)]
        gemm = Gemm(
            plan,
            plan.config,
            with_values(a, own),
            b,
            bias,
            shards=plan.size,
            first_shard=plan.rank,
            pulled=True,
        )
        x = by_pointers(own, plan.config.block_m, plan.config.block_k)
        args = (x, *gemm.arguments(out[:, rows]), out, out.numel(), plan.offset_of(offered))
        plan.call(Launch(tilewire_fused_gemm_pull, gemm.schedule.programs, args, gemm.constants))


def _pull(
    plan: Plan, a: Operand, b: list[Operand], bias: list[Tensor], *outputs: Tensor, **options: Any
) -> None:
    _in_pieces(_pull_piece, plan, a, b, bias, *outputs)
    if len(outputs) > len(b):
        plan.communicate(values_of(a), outputs[len(b)])


def _pull_cost(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    """No cache keeps what came over a link, so each column of tiles reads it again."""
    assert problem.gemm is not None
    speeds, traffic = machine.speeds, algorithm.traffic
    staging = cost_model.LAUNCH + problem.input_bytes * max(
        2 / speeds.memory, (machine.link == "host") / speeds.link
    )
    within_card = machine.link == "device" and machine.hardware.ranks_per_card == machine.size
    reads = 0 if within_card else cdiv(problem.gemm.n, config.block_n)
    reading = reads * float(cost_model.link_bytes(problem, traffic, machine.size)) / speeds.link
    busy = max(cost_model.gemm_time(problem, algorithm, config, machine), reading)
    gathering = (
        cost_model.cheapest_collective(problem, config, machine)[0]
        if problem.option("return_gathered")
        else 0
    )
    return staging + cost_model.overhead(problem, traffic, config.comm_sms, machine) + busy + gathering


def multinode(
    levels: Hierarchy,
    a: Operand,
    b: list[Operand],
    bias: list[Tensor],
    *outputs: Tensor,
    dim: int,
    **options: Any,
) -> Iterator[Stages]:
    layers, *returned = _layers(b, bias, [by_batch_and_rank(out, dim, levels.size) for out in outputs])
    own = map_rows(lambda x: by_batch_and_rank(x, dim, 1), a)
    shards = (own.values, own.scale) if isinstance(own, Scaled) else (own,)
    wholes = [
        shard.new_empty(resized(shard.shape, 1, levels.size)) if whole is None else whole
        for shard, whole in zip(shards, returned, strict=False)
    ]
    gathered = (
        Scaled(wholes[0], wholes[1], own.by_block, own.fast_accum) if isinstance(own, Scaled) else wholes[0]
    )

    def multiply(rows: slice) -> None:
        chunk = map_rows(Tensor.contiguous, gathered[:, :, rows])
        for weight, offset, out in layers:
            multiply_in_cluster(levels, chunk, weight, offset, out[:, :, rows])

    def stages(rows: slice) -> Stages:
        for shard, whole in zip(shards, wholes, strict=True):
            yield from all_gather.across_nodes(levels, shard[:, 0, rows], whole[:, :, rows].movedim(1, 0))
        yield partial(multiply, rows)

    return map(stages, levels.row_chunks(own.shape[2], wholes[0].nbytes))


_fused = partial(Algorithm, cost=cost_model.overlapping, placement=Placement.SHARED_SMS)

OP = register(
    Op(
        f"{_NAME}(Tensor a, Tensor[] b, Tensor[] bias, SymInt dim, bool return_gathered) -> Tensor[]",
        function=all_gather_matmul,
        infer=infer,
        reference=reference,
        backward=backward,
        save=lambda results, a, b, *_: (a, *b),
        algorithms={
            **common.in_turn(_in_turn, all_gather.ONE_SHOT),
            "overlapped": _fused(partial(_in_pieces, _overlapped), all_gather.ONE_SHOT),
            "pipelined": _fused(partial(_in_pieces, _pipelined), all_gather.PIPELINED),
            "pull": Algorithm(_pull, all_gather.ONE_SHOT, _pull_cost, placement=Placement.ONE_KERNEL),
        },
        degenerate=_in_turn,
        multinode=multinode,
        communicates_first=True,
        extra_result=("return_gathered", ("pull",)),
        autocast=True,
        settings=precision,
        samples=lambda ranks: [{"a": (35, 40), "b": (40, 72)}, {"a": (2, 3, 9), "b": (9, 7), "bias": (7,)}],
    )
)
add_scaled_form(OP)
