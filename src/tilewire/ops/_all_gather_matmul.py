"""All-gather + GEMM: the column-parallel layer under sequence parallelism."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilewire.kernels.all_gather import tilewire_all_gather_in_turn
from tilewire.ops import _all_gather as all_gather
from tilewire.ops import _rounds as rounds
from tilewire.ops._algorithms import ONE_AFTER_THE_OTHER
from tilewire.ops._arguments import Output, dense, enter, resized
from tilewire.ops._config import Config
from tilewire.ops._descriptors import aligned_length, with_aligned_rows
from tilewire.ops._gemm import (
    CONSUMER,
    Feed,
    Gemm,
    check_operands,
    gemm_options,
    given,
    on_its_own,
    product,
    row_dimension,
)
from tilewire.ops._pipeline import (
    CURRENT,
    RECEIVE,
    SEND,
    Pipeline,
    count_chunks,
    even_ranges,
    ranges,
    within_segments,
)
from tilewire.ops._plan import Plan, plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import Calls, run
from tilewire.runtime import NOT_SYMMETRIC, Launch, Launcher, Step, World

_NAME = "all_gather_matmul"

Tensors = torch.Tensor | Sequence[torch.Tensor]


class _Layer(NamedTuple):
    b: torch.Tensor
    bias: torch.Tensor | None
    out: torch.Tensor  # [batches * ranks, m, n]


def all_gather_matmul(
    a: torch.Tensor,
    b: Tensors,
    world: World,
    *,
    dim: int = -2,
    return_gathered: bool = False,
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    out: Tensors | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Any:
    """All ranks' `a`, joined along `dim`, times this rank's `b`: (..., M/W, K) and (K, N) give (..., M, N).

    `dim` is any dimension but the last. With a list for `b`, such as Q, K and V, one gather serves all and
    the result is a list; `bias` and `out` are then lists too. With `return_gathered` it returns
    `(result, gathered a)`. The algorithms are "unfused", "sequential", "overlapped", "pipelined" and "pull".
    """
    several = isinstance(b, list | tuple)
    weights, biases, outs = (
        one_for_each(b, name, value) for name, value in (("b", b), ("bias", bias), ("out", out))
    )
    for weight, offset in zip(weights, biases, strict=True):
        launcher = enter(_NAME, world, a=a, b=weight, **given(bias=offset))
        check_operands(_NAME, a, weight, offset)
    dim = row_dimension(_NAME, dim, a)
    batches, m, k = math.prod(a.shape[:dim]), math.prod(a.shape[dim:-1]), a.shape[-1]
    shapes, segments = (a.shape, *(weight.shape for weight in weights)), batches * launcher.size
    options = (
        ("dim", dim),
        *gemm_options(a, bias),
        *([("return_gathered", True)] if return_gathered else []),
    )
    problem = Problem(_NAME, a.dtype, shapes, options, segments, m, sum(w.shape[1] for w in weights), k)
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (a, dim),
        lambda w, y: all_gather_matmul(
            y, b, w, dim=dim, return_gathered=return_gathered, bias=bias, algorithm=algorithm, config=config
        ),
    )
    whole = resized(a.shape, dim, a.shape[dim] * launcher.size)
    outputs = [
        Output(launcher, _NAME, given_out, (*whole[:-1], weight.shape[1]), a, a, *weights, *biases)
        for weight, given_out in zip(weights, outs, strict=True)
    ]
    layers = [
        _Layer(weight, offset, output.target.detach().view(segments, m, weight.shape[1]))
        for weight, offset, output in zip(weights, biases, outputs, strict=True)
    ]
    gathered = _multiply(launcher, plan, a.detach().reshape(batches, m, k), layers, return_gathered)
    results = [output.result() for output in outputs]
    result = results if several else results[0]
    return (result, gathered.contiguous().view(whole)) if return_gathered else result


def reference(
    a_shards: Sequence[torch.Tensor], b: torch.Tensor, dim: int = -2, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What a rank gets, from all ranks' `a` and its own `b`."""
    return product(torch.cat(list(a_shards), dim), b, bias)


def one_for_each(b: Any, name: str, value: Any) -> list[Any]:
    if not isinstance(b, list | tuple):
        return [value]
    if not b:
        raise ValueError(f"{_NAME}: b is an empty list; give at least one weight")
    if value is None:
        return [None] * len(b)
    if not isinstance(value, list | tuple) or len(value) != len(b):
        raise ValueError(f"{_NAME}: b is a list of {len(b)}, so {name} must be a list of {len(b)} too")
    return list(value)


def _multiply(
    launcher: Launcher, plan: Plan, a: torch.Tensor, layers: list[_Layer], keep: bool
) -> torch.Tensor:
    """`a` is [batches, m, k]. Returns it gathered, as [batches * ranks, m, k], if it is to be kept."""
    (batches, m, k), ranks = a.shape, launcher.size
    padded_k = aligned_length(k, a)
    piece = Pipeline.capacity(launcher, a) // max(batches * padded_k, 1)  # rows of each segment
    cannot_fuse = ranks == 1 or piece == 0 or any(0 in (*a.shape, layer.b.shape[1]) for layer in layers)
    if plan.algorithm in ONE_AFTER_THE_OTHER or cannot_fuse:
        gathered = _gather(launcher, plan, a) if ranks > 1 else a
        for layer in layers:
            run(launcher, plan, on_its_own(launcher, plan, gathered, *layer))
        return gathered.clone() if keep and ranks == 1 else gathered

    def aligned(top: int, bottom: int) -> torch.Tensor:
        return dense(a[:, top:bottom]) if padded_k == k else with_aligned_rows(a[:, top:bottom])

    if plan.algorithm == "pull":
        for top, bottom in ranges(m, piece):
            run(launcher, plan, _pull(launcher, plan, aligned(top, bottom), layers, slice(top, bottom)))
        return _gather(launcher, plan, a) if keep else a

    kept: list[torch.Tensor] = []
    for top, bottom in ranges(m, piece):
        shard = aligned(top, bottom)
        gathered = launcher.empty((batches * ranks, bottom - top, padded_k), a.dtype)
        gemms = [
            (Gemm(launcher, plan.tuning, gathered[..., :k], b, bias, ranks), out[:, top:bottom])
            for b, bias, out in layers
        ]
        feed = _pipelined if plan.algorithm == "pipelined" else _overlapped
        run(launcher, plan, [feed(launcher, plan, shard, gathered, gemms)])
        kept = [*kept, gathered[..., :k]] if keep else [gathered]
    return torch.cat(kept, 1) if len(kept) > 1 else kept[0]


def _gather(launcher: Launcher, plan: Plan, a: torch.Tensor) -> torch.Tensor:
    batches, m, k = a.shape
    gathered = launcher.empty((batches * launcher.size, m, k), a.dtype)
    run(
        launcher,
        plan,
        all_gather.calls(launcher, dense(a), gathered, m * k, plan.collective, plan.tuning.comm_sms),
    )
    return gathered


def _pull(launcher: Launcher, plan: Plan, shard: torch.Tensor, layers: list[_Layer], rows: slice) -> Calls:
    """A copy beside the GEMM would put its programs out of step, and cost more than it does before."""
    offered = shard
    if launcher.offset_of(shard) == NOT_SYMMETRIC:
        offered = launcher.workspace(shard.dtype)[: shard.numel()].view_as(shard)
        launcher.perform(torch.Tensor.copy_, offered, shard)
    for b, bias, out in layers:
        gemm = Gemm(launcher, plan.tuning, shard[..., : len(b)], b, bias, launcher.size, pulled=True)
        yield [gemm.launch_pull(out[:, rows], out, launcher.offset_of(offered))]


def _overlapped(
    launcher: Launcher,
    plan: Plan,
    shard: torch.Tensor,
    gathered: torch.Tensor,
    gemms: list[tuple[Gemm, torch.Tensor]],
) -> list[Step]:
    vector = 16 // shard.element_size()
    programs, span = rounds.deal(launcher, shard.numel(), shard.element_size(), plan.tuning.comm_sms, vector)
    args = (shard, gathered, launcher.workspace(shard.dtype), shard.numel(), shard[0].numel(), span)
    constants = {"RANKS": launcher.size, **rounds.constants(launcher, vector, beside_gemm=True)}
    gather = Launch(
        tilewire_all_gather_in_turn, programs, (*args, launcher.offset_of(shard)), constants, primary=True
    )
    feed = Feed(programs, shard.shape[2], programs * span)
    return [
        gather,
        *(gemm.launch(out, CONSUMER, feed, dependent=i == 0) for i, (gemm, out) in enumerate(gemms)),
    ]


def _pipelined(
    launcher: Launcher,
    plan: Plan,
    shard: torch.Tensor,
    gathered: torch.Tensor,
    gemms: list[tuple[Gemm, torch.Tensor]],
) -> list[Step]:
    (batches, m, k), ranks, line = shard.shape, launcher.size, Pipeline(launcher, shard)
    rows, by_rank = shard.view(-1, k), gathered.view(batches, ranks, m, k)
    chunks = even_ranges(len(rows), count_chunks(launcher, shard.nbytes * ranks, ranks))
    outbox = line.room(*rows.shape)
    sent = [line.send(SEND, [(outbox[start:stop], rows[start:stop])]) for start, stop in chunks]
    line.copy(CURRENT, [(by_rank[:, launcher.rank].flatten(1), shard.flatten(1))])
    line.report(len(chunks))
    for turn, holder in enumerate(line.others, 1):
        source = launcher.on_peer(outbox, holder).view(batches, m, k)
        for index, (start, stop) in enumerate(chunks):
            if turn == 1:
                line.receive(RECEIVE, sent[index])
            parts = within_segments(start, stop, m)
            line.copy(
                RECEIVE, [(by_rank[i, holder, low:high], source[i, low:high]) for i, low, high in parts]
            )
            line.report(turn * len(chunks) + index + 1)
    feed = Feed(1, k, chunks[0][1] * k)
    return line.finish(gathered, *(gemm.launch(out, CONSUMER, feed) for gemm, out in gemms))
