"""Merging the ranks' partial attention."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import LOADS_IN_FLIGHT, SLOTS, padded
from tilewire.kernels.merge_attention import (
    Rows,
    Sinks,
    tilewire_merge_attention,
    tilewire_merge_attention_low_latency,
)
from tilewire.ops.collectives import all_reduce, reduce_scatter
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import FLOATS, Plan, Shaped, dimension, dispatch, register, require_dtype, resized
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Spec, Traffic, cdiv, scattered
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank, flat
from tilewire.ops.tuning import cost_model
from tilewire.runtime import PACKETS_PER_PEER, Launch, World, aligned

_NAME = "merge_attention"
_LONGEST_ROW = 2048  # a row of each rank is merged in registers
_MOST_ROWS = 1 << 30
_LSE_BYTES = 4


def merge_attention(
    o: Tensor,
    lse: Tensor,
    world: World,
    *,
    scatter_dim: int | None = None,
    lse_base: float = math.e,
    sink: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Any:
    """Attention over all ranks' keys, from each rank's attention `o` over its own, in one kernel.

    `o` is (..., D), and `lse` (...) holds its fp32 log-sum-exps, to the base `lse_base`. Where a rank has no
    keys, `lse` is -inf and `o` may hold anything; where none has, the result is 0. With `scatter_dim`,
    rank r gets the r-th of W equal slices along that dimension of `o`. `sink` holds natural logits that join
    the softmax once, and broadcasts to `lse` or to this rank's slice of it. With `return_lse` the result,
    and `out`, is a pair. The algorithms are "low_latency", "one_shot" and "two_shot".
    """
    if out is not None and return_lse and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise TypeError(f"{_NAME}: with return_lse, out must be a pair (o, lse); got {type(out)}")
    outs: Any = out if out is None or return_lse else (out,)
    options = (scatter_dim, lse_base, return_lse)
    results = dispatch(OP, world, (o, lse, sink), options, outs, algorithm, config)
    return tuple(results) if return_lse else results[0]


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(
        n == 1 or n == m for n, m in zip(shape[::-1], to[::-1], strict=False)
    )


def infer(
    ranks: int,
    o: Shaped,
    lse: Shaped,
    sink: Shaped | None,
    scatter_dim: int | None,
    lse_base: float,
    return_lse: bool,
) -> Problem:
    require_dtype(_NAME, "o", o, FLOATS)
    require_dtype(_NAME, "lse", lse, (torch.float32,))
    if o.ndim == 0 or lse.shape != o.shape[:-1] or not 0 < o.shape[-1] <= _LONGEST_ROW:
        raise ValueError(
            f"{_NAME}: o must be (..., D), with D from 1 to {_LONGEST_ROW:,}, and lse (...); "
            f"got {tuple(o.shape)} and {tuple(lse.shape)}"
        )
    if not isinstance(lse_base, Real) or not 1 < lse_base < math.inf:
        raise ValueError(f"{_NAME}: lse_base must be a number above 1, such as math.e or 2; got {lse_base!r}")
    shape = tuple(o.shape)
    if scatter_dim is not None:
        if dimension(_NAME, scatter_dim, o) == o.ndim - 1:
            raise ValueError(f"{_NAME}: scatter_dim={scatter_dim} is D; name the heads or the tokens of o")
        scatter_dim = dimension(_NAME, scatter_dim, o, divisible_by=ranks)
        shape = resized(shape, scatter_dim, shape[scatter_dim] // ranks)
    options: list[tuple[str, Any]] = [
        ("scatter_dim", scatter_dim),
        ("lse_base", float(lse_base)),
        ("return_lse", bool(return_lse)),
    ]
    if sink is not None:
        require_dtype(_NAME, "sink", sink, FLOATS)
        if not (_broadcasts(sink.shape, lse.shape) or _broadcasts(sink.shape, shape[:-1])):
            raise ValueError(
                f"{_NAME}: sink {tuple(sink.shape)} does not broadcast to lse {tuple(lse.shape)}"
            )
        options.append(("sink", sink.dtype))
    outputs = (Spec(shape, o.dtype), Spec(shape[:-1], torch.float32))[: 2 if return_lse else 1]
    tokens = (0 if o.ndim > 1 else None, 1 if scatter_dim is None else ranks)
    return Problem(OP, o.dtype, (o.shape,), tuple(options), outputs, *tokens)


def _inputs_like(problem: Problem, o: Tensor, inputs: Sequence[Any]) -> list[Any]:
    o, sink = o.transpose(0, problem.option("scatter_dim") or 0), inputs[2]
    lse = o.new_empty(o.shape[:-1], dtype=torch.float32)
    return [o, lse, None if sink is None else o.new_empty((), dtype=sink.dtype)]


def _own_slice(x: Tensor, like: Sequence[int], dim: int | None, rank: int) -> Tensor:
    """Of `x`, which broadcasts to the whole or to a slice `like` this rank's."""
    if dim is None or (dim := dim - len(like)) < -x.ndim or x.shape[dim] in (1, like[dim]):
        return x.expand(like)
    return x.narrow(dim, rank * like[dim], like[dim]).expand(like)


def reference(
    o: Sequence[Tensor],
    lse: Sequence[Tensor],
    rank: int = 0,
    sink: Tensor | None = None,
    scatter_dim: int | None = None,
    lse_base: float = math.e,
    return_lse: bool = False,
) -> Any:
    if scatter_dim is not None:
        scatter_dim %= o[0].ndim
        o, lse = ([x.tensor_split(len(o), scatter_dim)[rank] for x in xs] for xs in (o, lse))
    logits = [x.masked_fill(x.isinf(), -math.inf) * math.log(lse_base) for x in lse]
    sinks = [] if sink is None else [_own_slice(sink, lse[0].shape, scatter_dim, rank).float()]
    total = torch.stack(logits + sinks).logsumexp(0)
    weights = (torch.stack(logits) - total.masked_fill(total.isneginf(), 0)).exp()[..., None]
    outputs = torch.stack([*o]).masked_fill(torch.stack([*lse]).isneginf()[..., None], 0)
    merged = (weights * outputs).sum(0).to(o[0].dtype)
    return (merged, total / math.log(lse_base)) if return_lse else merged


def _sinks(plan: Plan, sink: Tensor | None, out: Tensor, scatter_dim: int | None) -> tuple[Any, Sinks]:
    """Sinks that vary along one dimension, as those of heads do, are read where they lie."""
    if sink is None:
        return None, Sinks(0, 1, 1, 0)
    sink = plan.dense(sink)
    own = _own_slice(sink, out.shape[:-1], scatter_dim, plan.rank)
    first = int(own.storage_offset() - sink.storage_offset())
    match [dim for dim in range(own.ndim) if own.shape[dim] > 1 and own.stride(dim)]:
        case []:
            return sink, Sinks(first, 1, 1, 0)
        case [dim]:
            return sink, Sinks(first, math.prod(own.shape[dim + 1 :]), own.shape[dim], own.stride(dim))
    return plan.dense(own), Sinks(0, 1, own.numel(), 1)


def _tensors(plan: Plan, o: Tensor, lse: Tensor, sink: Any, outs: Sequence[Tensor]) -> tuple[Any, ...]:
    return plan.dense(o), plan.dense(lse), sink, outs[0], outs[1] if len(outs) > 1 else None


def _rows(o: Tensor, out: Tensor, scatter_dim: int | None) -> Rows:
    count, share = math.prod(o.shape[:-1]), math.prod(out.shape[:-1])
    if count > _MOST_ROWS:
        raise ValueError(f"{_NAME} takes up to {_MOST_ROWS:,} rows, and o has {count:,}; merge it in parts")
    return Rows(count, share, math.prod(out.shape[scatter_dim or 0 : -1]), o.shape[-1])


def _in_shots(
    shots: int,
    plan: Plan,
    o: Tensor,
    lse: Tensor,
    sink: Tensor | None,
    *outs: Tensor,
    scatter_dim: int | None,
    lse_base: float,
    return_lse: bool,
) -> None:
    rows = _rows(o, outs[0], scatter_dim)
    if scatter_dim is not None:  # each rank keeps what it has merged
        shots = 1
    elif shots == 2:
        rows = rows._replace(share=cdiv(rows.count, plan.size), inner=cdiv(rows.count, plan.size))
    owners = 1 if shots == 1 and scatter_dim is None else plan.size
    data_bytes = rows.width * o.element_size()
    row_bytes = data_bytes + _LSE_BYTES
    if SLOTS.value * owners * row_bytes > chunks.slot_bytes(plan.workspace_bytes):
        raise ValueError(f"{_NAME}: rows of {rows.width:,} need a larger workspace_size")
    share = o.new_empty(rows.share, row_bytes, dtype=torch.uint8)
    programs, message = chunks.partition(
        plan, share, row_bytes, plan.config.comm_sms, row_bytes, width=owners
    )
    chunk = message.chunk // row_bytes
    lse_start = aligned(SLOTS.value * programs * chunk * owners * data_bytes) // _LSE_BYTES
    slots = plan.workspace(o.dtype), plan.workspace(torch.float32)[lse_start:]

    vector, columns = chunks.vector(o, rows.width), padded(rows.width)
    constants = chunks.constants(plan, vector)
    in_flight = constants.pop("BLOCK") // min(padded(plan.size), LOADS_IN_FLIGHT.value)
    constants |= {"RANKS": plan.size, "OWNERS": owners, "SHOTS": shots}
    constants |= {"ROWS": max(1, in_flight // columns), "COLUMNS": columns}
    sink, sinks = _sinks(plan, sink, outs[0], scatter_dim)
    args = (*_tensors(plan, o, lse, sink, outs), *slots, rows, sinks, chunk, math.log2(lse_base))
    plan.call(Launch(tilewire_merge_attention, programs, args, constants))


def _low_latency(
    plan: Plan,
    o: Tensor,
    lse: Tensor,
    sink: Tensor | None,
    *outs: Tensor,
    scatter_dim: int | None,
    lse_base: float,
    return_lse: bool,
) -> None:
    constants = all_reduce.low_latency_constants(plan, chunks.WARPS)
    if plan.hardware.arch != "cpu":
        constants["BLOCK"] //= 2  # a thread waits for a packet and for its LSE
    constants |= {"OWNERS": 1 if scatter_dim is None else plan.size, "num_stages": 1}
    programs = min(plan.config.comm_sms, cdiv(outs[0].nbytes, 4 * constants["BLOCK"]))
    (sink, sinks), rows = _sinks(plan, sink, outs[0], scatter_dim), _rows(o, outs[0], scatter_dim)
    args = (*_tensors(plan, o, lse, sink, outs), plan.packet_buffers(), rows, sinks, math.log2(lse_base))
    plan.call(Launch(tilewire_merge_attention_low_latency, programs, args, constants))


def _needs_small_message(problem: Problem, machine: Machine) -> str | None:
    result = problem.outputs[0]
    nbytes, most = result.nbytes + math.prod(result.shape[:-1]) * _LSE_BYTES, 4 * PACKETS_PER_PEER
    if result.shape[-1] * result.dtype.itemsize % 4:
        return f"takes an even D in {result.dtype}, and this is {result.shape[-1]}"
    if nbytes > most:
        return f"gives up to {most:,} bytes with their log-sum-exps, and this is {nbytes:,}"
    return None


def _algorithm(steps: Any, whole: Traffic, when_scattered: Traffic, **how: Any) -> Algorithm:
    def cost(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
        traffic = whole if problem.option("scatter_dim") is None else when_scattered
        return cost_model.transfer_time(problem, traffic, config.comm_sms, machine)

    return Algorithm(steps, whole, cost, **how)


def across_nodes(
    levels: Hierarchy,
    o: Tensor,
    lse: Tensor,
    sink: Tensor | None,
    *outs: Tensor,
    scatter_dim: int | None,
    lse_base: float,
    return_lse: bool,
) -> Stages:
    """Within the node, and then between nodes, where the sink joins."""
    how: dict[str, Any] = {"lse_base": lse_base, "return_lse": True, "config": levels.node_config}
    shape, exchange = outs[0].shape, levels.gather_from_nodes
    if scatter_dim is not None:
        o, lse = (levels.by_local_rank(by_rank(x, scatter_dim, levels.size)) for x in (o, lse))
        how["scatter_dim"], exchange = 0, levels.swap_with_nodes
    o, lse = merge_attention(o, lse, levels.node, **how)
    all_o = (yield from exchange(flat(o))).view(levels.nodes, *shape)
    all_lse = (yield from exchange(flat(lse))).view(levels.nodes, *shape[:-1])
    sink = None if sink is None else _own_slice(sink, shape[:-1], scatter_dim, levels.rank)
    results = reference([*all_o], [*all_lse], sink=sink, lse_base=lse_base, return_lse=True)
    for out, result in zip(outs, results, strict=False):
        out.copy_(result)


_SCATTERED_PACKETS = Traffic(
    lambda ranks: 2 * scattered(ranks),
    lambda ranks: 4 - 2 / ranks,
    lambda ranks: 0,
    barriers=1,
    pcie_efficiency=all_reduce.LOW_LATENCY.pcie_efficiency,
)

OP = register(
    Op(
        f"{_NAME}(Tensor o, Tensor lse, Tensor? sink, SymInt? scatter_dim, float lse_base, bool return_lse)"
        " -> Tensor[]",
        function=merge_attention,
        infer=infer,
        reference=reference,
        algorithms={
            "low_latency": _algorithm(
                _low_latency, all_reduce.LOW_LATENCY, _SCATTERED_PACKETS, obstacle=_needs_small_message
            ),
            "one_shot": _algorithm(partial(_in_shots, 1), all_reduce.ONE_SHOT, reduce_scatter.ONE_SHOT),
            "two_shot": _algorithm(partial(_in_shots, 2), all_reduce.TWO_SHOT, reduce_scatter.ONE_SHOT),
        },
        multinode=lambda *args, **options: [across_nodes(*args, **options)],
        inputs_like=_inputs_like,
        samples=lambda ranks: [
            {"o": (5, 3, 24), "lse": Spec((5, 3), torch.float32)},
            {"o": (3, 2 * ranks, 6), "lse": Spec((3, 2 * ranks), torch.float32), "sink": (2 * ranks,)}
            | {"scatter_dim": 1, "lse_base": 2.0, "return_lse": True},
        ],
    )
)
