"""All-to-all."""

import functools
import math
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewire.errors import MismatchError
from tilewire.kernels.all_to_all import (
    CHECKSUM_MASK,
    CHUNK_UNIT,
    tilewire_all_to_all,
    tilewire_all_to_all_pairwise,
)
from tilewire.kernels.chunks import SLOTS
from tilewire.ops.config import Config
from tilewire.ops.core import AUTO, Plan, Shaped, dimension, dispatch, operators, register, resized, same_as
from tilewire.ops.op import Algorithm, Machine, Op, Problem, Spec, Traffic, cdiv, scattered
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy, Stages, by_rank, flat
from tilewire.ops.tuning import cost_model
from tilewire.runtime import NOT_SYMMETRIC, Launch, World, require_world

_NAME = "all_to_all"

Sizes = Sequence[int] | None


def all_to_all(
    x: Tensor,
    world: World,
    *,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    scatter_sizes: Sizes = None,
    gather_sizes: Sizes = None,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Cut `x` into W slices along `scatter_dim`; rank r gets every rank's slice r, joined along `gather_dim`.

    Slices are equal unless `scatter_sizes` gives their lengths along `scatter_dim`. `gather_sizes` gives the
    lengths along `gather_dim` of those that arrive, unless all are as long as our own. Where the two
    dimensions are one, ranks may give different lists. Any type. `out` may be `x`. The algorithms are
    "one_shot", for equal slices, and "pairwise". With `async_op` it returns a `Work`.
    """
    rank = None
    if scatter_sizes is not None or gather_sizes is not None:
        require_world(world)
        rank = world.rank
        scatter_sizes = _as_tuple("scatter_sizes", scatter_sizes)
        gather_sizes = _as_tuple("gather_sizes", gather_sizes)
    options = (scatter_dim, gather_dim, scatter_sizes, gather_sizes, rank)
    return dispatch(OP, world, (x,), options, None if out is None else (out,), algorithm, config, async_op)


def _as_tuple(name: str, sizes: Sizes) -> Sizes:
    if sizes is None:
        return None
    if not isinstance(sizes, (list, tuple)) or not all(isinstance(n, (int, torch.SymInt)) for n in sizes):
        raise TypeError(f"{_NAME}: {name} must be a list of integers; got {sizes!r}")
    return tuple(sizes)


def _require_sizes(name: str, sizes: Sequence[int], ranks: int) -> tuple[int, ...]:
    if len(sizes) != ranks or any(n < 0 for n in sizes):
        raise ValueError(f"{_NAME}: {name} must be {ranks} lengths, none negative; got {list(sizes)}")
    return tuple(sizes)


def infer(
    ranks: int,
    x: Shaped,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    scatter_sizes: Sizes = None,
    gather_sizes: Sizes = None,
    rank: int | None = None,
) -> Problem:
    """Only uneven slices need a `rank`, so that with equal ones all ranks trace the same graph."""
    scatter_dim = dimension(_NAME, scatter_dim, x, divisible_by=ranks if scatter_sizes is None else 1)
    gather_dim, length = dimension(_NAME, gather_dim, x), x.shape[scatter_dim]
    if rank is None and scatter_dim == gather_dim == 0:
        return Problem(OP, x.dtype, (x.shape,), (), (same_as(x),), token_multiple=ranks)

    sent = _require_sizes("scatter_sizes", _or_equal(scatter_sizes, length // ranks, ranks), ranks)
    if sum(sent) != length:
        raise ValueError(
            f"{_NAME}: scatter_sizes {list(sent)} must add up to dimension {scatter_dim} of {tuple(x.shape)}"
        )
    own = resized(x.shape, scatter_dim, sent[rank or 0])
    received = _require_sizes("gather_sizes", _or_equal(gather_sizes, own[gather_dim], ranks), ranks)
    if received[rank or 0] != own[gather_dim]:
        raise ValueError(
            f"{_NAME}: gather_sizes[{rank}] is {received[rank or 0]}, but this rank's own slice, {own}, "
            f"has {own[gather_dim]} along dimension {gather_dim}"
        )
    result = Spec(resized(own, gather_dim, sum(received)), x.dtype)
    dims = (("scatter_dim", scatter_dim), ("gather_dim", gather_dim))
    problem = Problem(OP, x.dtype, (x.shape,), dims, (result,), None)
    if rank is None:
        return problem
    sizes = (("scatter_sizes", sent), ("gather_sizes", received))
    alike = problem._replace(
        shapes=(resized(x.shape, gather_dim, -1),),
        options=dims if scatter_dim == gather_dim else dims + sizes,
    )
    return problem._replace(options=(*dims, *sizes, ("rank", rank)), on_all_ranks=alike)


def _or_equal(sizes: Sizes, length: int, ranks: int) -> Sequence[int]:
    return (length,) * ranks if sizes is None else sizes


def reference(x: Sequence[Tensor], rank: int, scatter_dim: int = 0, gather_dim: int = 0) -> Tensor:
    return torch.cat([sent.tensor_split(len(x), scatter_dim)[rank] for sent in x], gather_dim)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    scatter_dim, gather_dim, scatter_sizes, gather_sizes, rank = ctx.options
    back = (gather_dim, scatter_dim, gather_sizes, scatter_sizes, rank)
    return (operators.all_to_all(grad, *back, ctx.world, *AUTO),)


def _apart(plan: Plan, x: Tensor, out: Tensor) -> Tensor:
    """`x`, dense, where writing `out` cannot spoil it."""
    return plan.clone(x) if plan.same_start(x, out) else plan.dense(x)


def _one_shot(plan: Plan, x: Tensor, out: Tensor, scatter_dim: int = 0, gather_dim: int = 0) -> None:
    inner_sizes = [math.prod(t.shape[dim:]) // plan.size for t, dim in ((x, scatter_dim), (out, gather_dim))]
    side_by_side, elements = math.gcd(*inner_sizes), x.numel()
    x = plan.dense(x) if scatter_dim == gather_dim else _apart(plan, x, out)
    x, out = (chunks.as_words(tensor, side_by_side) for tensor in (x, out))
    x_inner, out_inner, side_by_side = (n * len(x) // elements for n in (*inner_sizes, side_by_side))
    vector = chunks.vector(x, side_by_side)
    programs, message = chunks.partition(
        plan, x[: len(x) // plan.size], x_inner, plan.config.comm_sms, vector, width=plan.size
    )
    # Peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if plan.same_start(x, out) else plan.offset_of(x)
    args = (x, out, plan.workspace(x.dtype), message, out_inner, x_offset)
    constants = {"RANKS": plan.size, "FLAT": scatter_dim == gather_dim == 0, **chunks.constants(plan, vector)}
    plan.call(Launch(tilewire_all_to_all, programs, args, constants))


def _needs_equal_slices(problem: Problem, machine: Machine) -> str | None:
    return "takes no scatter_sizes or gather_sizes" if problem.on_all_ranks else None


class _Slices(NamedTuple):
    """A tensor as rows, each of which holds a part of every slice."""

    rows: int
    row_bytes: list[int]  # of each slice

    @classmethod
    def of(cls, tensor: Tensor, dim: int, sizes: Sizes, ranks: int) -> "_Slices":
        step = math.prod(tensor.shape[dim + 1 :]) * tensor.element_size()
        lengths = _or_equal(sizes, tensor.shape[dim] // ranks, ranks)
        return cls(math.prod(tensor.shape[:dim]), [length * step for length in lengths])

    def nbytes(self, rank: int) -> int:
        return self.rows * self.row_bytes[rank]

    def cuts(self, word_bytes: int) -> Any:
        ends = accumulate(nbytes // word_bytes for nbytes in self.row_bytes)
        return _cuts_type(len(self.row_bytes))(self.rows, *ends)


@functools.cache
def _cuts_type(ranks: int) -> Any:
    """A kernel's tuple must name the type of each field."""
    fields = [(name, tl.int64) for name in ("rows", *(f"end_{rank}" for rank in range(ranks)))]
    return NamedTuple("Cuts", fields)


def _checksum(me: int, sent: _Slices, received: _Slices) -> int:
    """Each slice counts for its sender and against its receiver."""

    def digest(*numbers: int) -> int:
        return zlib.crc32(repr(numbers).encode()) ** 2 >> 16  # a plain CRC is linear, so errors could cancel

    ranks = range(len(sent.row_bytes))
    total = sum(digest(me, r, sent.nbytes(r)) - digest(r, me, received.nbytes(r)) for r in ranks)
    return total & int(CHECKSUM_MASK.value)


def _pairwise_grid(plan: Plan) -> tuple[int, int]:
    """The programs, and the most units in a chunk. Neither may follow from sizes, which differ by rank."""
    programs, unit = plan.config.comm_sms, CHUNK_UNIT.value * plan.size
    room = chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value // unit
    if not room:
        raise ValueError(f"{_NAME}: uneven slices among {plan.size} ranks need a larger workspace_size")
    programs = min(programs, room)
    return programs, min(room // programs, chunks.chunk_bytes(plan) // unit)


def _pairwise(
    plan: Plan,
    x: Tensor,
    out: Tensor,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    scatter_sizes: Sizes = None,
    gather_sizes: Sizes = None,
    rank: int | None = None,
) -> None:
    sent = _Slices.of(x, scatter_dim, scatter_sizes, plan.size)
    received = _Slices.of(out, gather_dim, gather_sizes, plan.size)
    side_by_side = math.gcd(*sent.row_bytes, *received.row_bytes)
    x, out = (chunks.as_words(t, side_by_side // t.element_size()) for t in (_apart(plan, x, out), out))
    (programs, most_units), word = _pairwise_grid(plan), x.element_size()
    longest = cdiv(sent.rows * max(sent.row_bytes), CHUNK_UNIT.value)
    args = (x, out, plan.workspace(x.dtype), sent.cuts(word), received.cuts(word))
    agreement = (longest, _checksum(plan.rank, sent, received), most_units)
    constants = {"RANKS": plan.size, **chunks.constants(plan, chunks.vector(x, side_by_side // word))}
    plan.call(Launch(tilewire_all_to_all_pairwise, programs, (*args, *agreement), constants))


def _swap_slices(levels: Hierarchy, slices: Tensor, places: Tensor) -> Stages:
    """Both are [ranks, ...]. First to the right local rank on this node, and then to the right node."""
    arrived = all_to_all(flat(levels.by_local_rank(slices)), levels.node, config=levels.node_config)
    by_source = arrived.view(levels.node.size, levels.nodes, slices.numel() // levels.size)
    parts = yield from levels.swap_with_nodes(by_source.transpose(0, 1).contiguous())
    places.copy_(parts.view(places.shape))


def _swap_uneven(levels: Hierarchy, slices: Sequence[Tensor], places: Sequence[Tensor]) -> Stages:
    """Slices travel padded to the longest of any rank, for which the host waits."""
    sent, expected = ([part.numel() for part in parts] for parts in (slices, places))
    everyones = levels.exchange("the sizes of an all-to-all", (sent, expected))
    for receiver, (_, wanted) in enumerate(everyones):
        if (arriving := [counts[receiver] for counts, _ in everyones]) != wanted:
            raise MismatchError(
                f"{_NAME}: by their scatter_sizes the ranks send rank {receiver} {arriving} elements, "
                f"but by its gather_sizes it expects {wanted}"
            )
    padded = slices[0].new_zeros(levels.size, max(max(counts) for counts, _ in everyones))
    for row, part in zip(padded, slices, strict=True):
        row[: part.numel()].view(part.shape).copy_(part)
    yield from _swap_slices(levels, padded, padded)
    for row, place in zip(padded, places, strict=True):
        place.copy_(row[: place.numel()].view(place.shape))


def across_nodes(
    levels: Hierarchy,
    x: Tensor,
    out: Tensor,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    scatter_sizes: Any = None,
    gather_sizes: Any = None,
    rank: int | None = None,
) -> Stages:
    if rank is None:
        return _swap_slices(
            levels, by_rank(x, scatter_dim, levels.size), by_rank(out, gather_dim, levels.size)
        )
    return _swap_uneven(levels, x.split(scatter_sizes, scatter_dim), out.split(gather_sizes, gather_dim))


def _traffic(barriers: int) -> Traffic:
    return Traffic(scattered, memory=lambda ranks: 2, staging=lambda ranks: 2 - 2 / ranks, barriers=barriers)


OP = register(
    Op(
        f"{_NAME}(Tensor x, SymInt scatter_dim, SymInt gather_dim, SymInt[]? scatter_sizes, "
        "SymInt[]? gather_sizes, SymInt? rank) -> Tensor",
        function=all_to_all,
        infer=infer,
        reference=reference,
        backward=backward,
        algorithms={
            "one_shot": Algorithm(_one_shot, _traffic(2), cost_model.collective, _needs_equal_slices),
            # It takes one peer at a time, which costs about what a third barrier would.
            "pairwise": Algorithm(_pairwise, _traffic(3), cost_model.collective),
        },
        multinode=lambda *args, **options: [across_nodes(*args, **options)],
        in_place=(0,),
        samples=lambda ranks: [
            {"x": (2 * ranks, 24)},
            {"x": (ranks, 3, 7)},
            {"x": (2, 2 * ranks, 5, 8), "scatter_dim": 1, "gather_dim": 2},
        ],
    )
)
