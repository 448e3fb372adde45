"""All-gather + GEMM: the column-parallel layer under sequence parallelism."""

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
from tilewire.ops.matmul.descriptors import aligned_length, with_aligned_rows
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.local import multiply_in_cluster
from tilewire.ops.op import Algorithm, GemmShape, Machine, Op, Placement, Problem, Spec, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.transport.copy_engine import COLLECT, RECEIVE, SEND, Pipeline, capacity, count_chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_batch_and_rank
from tilewire.ops.transport.ranges import even_ranges, ranges, rectangles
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
    out: Tensors | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Any:
    """All ranks' `a`, joined along `dim`, times this rank's `b`: (..., M/W, K) and (K, N) give (..., M, N).

    `dim` is any dimension but the last. With a list for `b`, such as Q, K and V, one gather serves all and
    the result is a list; `bias` and `out` are then lists too. With `return_gathered` it returns
    `(result, gathered a)`. The algorithms are "unfused", "sequential", "overlapped", "pipelined" and "pull".
    """
    weights, biases, outs = _one_for_each(b, "b", b), [], None
    if bias is not None:  # autograd cannot follow a list with gaps in it
        pairs = zip(weights, _one_for_each(b, "bias", bias), strict=True)
        biases = [weight.new_zeros(weight.shape[1:]) if given is None else given for weight, given in pairs]
    if out is not None:
        outs = _one_for_each(b, "out", out) + ([None] if return_gathered else [])
    results = dispatch(OP, world, (a, weights, biases), (dim, bool(return_gathered)), outs, algorithm, config)
    products = results[: len(weights)] if isinstance(b, (list, tuple)) else results[0]
    return (products, results[-1]) if return_gathered else products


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
    b: Tensor
    bias: Tensor | None
    out: Tensor


def _layers(
    b: list[Tensor], bias: list[Tensor], outputs: Sequence[Tensor]
) -> tuple[list[_Layer], Tensor | None]:
    """And the output for the gathered `a`, if there is one."""
    layers = [_Layer(weight, bias[i] if bias else None, outputs[i]) for i, weight in enumerate(b)]
    return layers, outputs[-1] if len(outputs) > len(b) else None


def _in_turn(
    plan: Plan, a: Tensor, b: list[Tensor], bias: list[Tensor], *outputs: Tensor, **options: Any
) -> None:
    layers, gathered = _layers(b, bias, outputs)
    if plan.size > 1:
        gathered = plan.empty(*plan.problem.communication.outputs[0]) if gathered is None else gathered
        plan.communicate(a, gathered)
        a = gathered
    elif gathered is not None:
        plan.copy(gathered, a)
    for layer in layers:
        common.multiply(plan, a, *layer)


_Piece = Callable[[Plan, Tensor, list[_Layer], slice, Tensor | None], None]


def _in_pieces(
    multiply: _Piece,
    plan: Plan,
    a: Tensor,
    b: list[Tensor],
    bias: list[Tensor],
    *outputs: Tensor,
    **options: Any,
) -> None:
    """As many rows of each segment at a time as the workspace holds, each row 16-byte aligned."""
    segments, m, _, k = plan.gemm_shape
    row_size, batches = aligned_length(k, a), segments // plan.size
    if not (piece := capacity(plan, a) // (batches * row_size)):
        return _in_turn(plan, a, b, bias, *outputs)
    layers, gathered = _layers(b, bias, [out.view(segments, m, -1) for out in outputs])
    a = plan.reshape(a, batches, m, k)
    for top, bottom in ranges(m, piece):
        shard = plan.dense(a[:, top:bottom]) if row_size == k else with_aligned_rows(plan, a[:, top:bottom])
        multiply(plan, shard, layers, slice(top, bottom), gathered)
    return None


def _gathering(feed: Callable[[Plan, Tensor, Tensor, list[tuple[Gemm, Tensor]]], None]) -> _Piece:
    def multiply(plan: Plan, shard: Tensor, layers: list[_Layer], rows: slice, kept: Tensor | None) -> None:
        shape, k = resized(shard.shape, 0, len(shard) * plan.size), plan.gemm_shape.k
        gathered = kept if kept is not None and kept.shape == shape else plan.empty(shape, shard.dtype)
        gemms = [
            (
                Gemm(plan, plan.config, gathered[..., :k], b, bias, shards=plan.size, first_shard=plan.rank),
                out[:, rows],
            )
            for b, bias, out in layers
        ]
        feed(plan, shard, gathered, gemms)
        if kept is not None and kept is not gathered:
            plan.copy(kept[:, rows], gathered[..., :k])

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


def _pull_piece(plan: Plan, shard: Tensor, layers: list[_Layer], rows: slice, kept: Tensor | None) -> None:
    """A copy beside the GEMM would put its programs out of step, and cost more than it does before."""
    offered = shard
    if plan.offset_of(shard) == NOT_SYMMETRIC:
        offered = plan.workspace(shard.dtype)[: shard.numel()].view(shard.shape)
        plan.copy(offered, shard)
    for b, bias, out in layers:
        own = shard[..., : len(b)]
        gemm = Gemm(plan, plan.config, own, b, bias, shards=plan.size, first_shard=plan.rank, pulled=True)
        args = (
            shard,
            *gemm.arguments(out[:, rows]),
            out,
            out.numel(),
            shard.shape[2],
            plan.offset_of(offered),
        )
        plan.call(Launch(tilewire_fused_gemm_pull, gemm.schedule.programs, args, gemm.constants))


def _pull(
    plan: Plan, a: Tensor, b: list[Tensor], bias: list[Tensor], *outputs: Tensor, **options: Any
) -> None:
    _in_pieces(_pull_piece, plan, a, b, bias, *outputs[: len(b)])
    if len(outputs) > len(b):
        plan.communicate(a, outputs[-1])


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
    a: Tensor,
    b: list[Tensor],
    bias: list[Tensor],
    *outputs: Tensor,
    dim: int,
    **options: Any,
) -> Iterator[Stages]:
    layers, whole = _layers(b, bias, [by_batch_and_rank(out, dim, levels.size) for out in outputs])
    own = by_batch_and_rank(a, dim, 1)
    gathered = own.new_empty(resized(own.shape, 1, levels.size)) if whole is None else whole

    def multiply(rows: slice) -> None:
        chunk = gathered[:, :, rows].contiguous()
        for weight, offset, out in layers:
            multiply_in_cluster(levels, chunk, weight, offset, out[:, :, rows])

    def stages(rows: slice) -> Stages:
        yield from all_gather.across_nodes(levels, own[:, 0, rows], gathered[:, :, rows].movedim(1, 0))
        yield partial(multiply, rows)

    return map(stages, levels.row_chunks(own.shape[2], gathered.nbytes))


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
