"""How a collective walks through its data, and the copies and sums that it is made of.

The data is cut into spans, dealt to the programs in rounds. An input that peers cannot read where it lies
is staged, span by span, in a few slots of the workspace that each program uses in turn. So a message of any
size takes one launch and a bounded workspace, and staged data is read while still in the L2 cache.

Sizes are multiples of `VECTOR`, and saying so with `known_multiple` keeps masked accesses 128 bits wide.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.protocol import LAST_STEP, producer_ids, reported
from tilewire.language import remote
from tilewire.language.target import backend

# A round's slot is last read in the next round, and a twin's post of the round after that says so.
SLOTS = tl.constexpr(3)
LOADS_IN_FLIGHT = tl.constexpr(8)  # for each thread; a BLOCK is that many vectors of each


class Gate(NamedTuple):
    """How the GEMM that feeds a collective orders its tiles. There is none if `producers` is 0."""

    producers: Any
    band: Any  # elements in one row of tiles
    group_m: Any
    tiles_n: Any
    whole_tiles: Any  # the tiles after these are split in two, and reported only at the end


class Whole(NamedTuple):
    """Where a span of a shard [rows, run] lies in the whole [rows, ranks, run]."""

    start: Any
    gap: Any  # what the other ranks hold of each row
    period: Any  # element i of the span lies (i + phase) // period rows on
    phase: Any


@triton.jit
def span_in_whole(start, run, span, RANKS: tl.constexpr):
    """The 64-bit divisions are done here, once for a span."""
    gap = run * (RANKS - 1)
    period = tl.minimum(run, span).to(tl.int32)
    rest_of_row = tl.minimum(run - start % run, period).to(tl.int32)
    return Whole(start + start // run * gap, gap, period, period - rest_of_row)


@triton.jit
def known_multiple(x, VECTOR: tl.constexpr):
    return x // VECTOR * VECTOR


@triton.jit
def count_rounds(call, count, span):
    return tl.cdiv(count, tl.cast(span, tl.int64) * call.programs).to(tl.int32)


@triton.jit
def span_of(call, round, count, span):
    """Where this program's span of a round starts, and its length, which is 0 past the end."""
    start = (tl.cast(round, tl.int64) * call.programs + call.program) * span
    return start, tl.maximum(tl.minimum(count - start, span), 0).to(tl.int32)


@triton.jit
def slot_of(call, workspace, round, slot_size):
    return workspace + (round % SLOTS * call.programs + call.program) * slot_size


@triton.constexpr_function
def padded(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@triton.jit
def other_ranks(call, RANKS: tl.constexpr):
    """A column of the other ranks and its mask. The next comes first, so no rank is everyone's first."""
    distance = tl.arange(0, padded(RANKS - 1))[:, None] + 1
    return (call.me + distance) % RANKS, distance < RANKS


@triton.jit
def copy(dst, src, length, BLOCK: tl.constexpr):
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(dst + at, tl.load(src + at, mask=at < length), mask=at < length)


@triton.jit
def in_whole(whole, at, VECTOR: tl.constexpr):
    """Where elements `at` of a span of rank 0's shard lie in the whole tensor; `at` if that is None."""
    if whole is not None:
        rows_on = ((at + whole.phase).to(tl.uint32) // whole.period.to(tl.uint32)).to(tl.int64)
        rows_on = tl.max_constancy(rows_on, [1, VECTOR] if len(at.shape) == 2 else [VECTOR])
        at = whole.start + rows_on * whole.gap + at
    return at


@triton.jit
def copy_rows(dst, src, lengths, longest, VECTOR, BLOCK, dst_whole=None, src_whole=None):
    """`copy` for a column of pointers at once, so that the round trips to all peers overlap.

    Each load takes one vector for each thread, so a warp serves one peer and holds one pointer, not all.
    """
    DEPTH: tl.constexpr = 2 if backend() == "cpu" else LOADS_IN_FLIGHT
    COLUMNS: tl.constexpr = max(BLOCK // (DEPTH * lengths.shape[0]), VECTOR)
    lengths = tl.multiple_of(known_multiple(lengths, VECTOR), [VECTOR, VECTOR])
    for first in range(0, longest, DEPTH * COLUMNS):
        at = first + tl.arange(0, COLUMNS)[None, :]
        values = ()
        for i in tl.static_range(DEPTH):
            values += (
                tl.load(src + in_whole(src_whole, at + i * COLUMNS, VECTOR), mask=at + i * COLUMNS < lengths),
            )
        for i in tl.static_range(DEPTH):
            tl.store(
                dst + in_whole(dst_whole, at + i * COLUMNS, VECTOR),
                values[i],
                mask=at + i * COLUMNS < lengths,
            )


@triton.jit
def widen(x):
    return x.to(tl.float32) if x.dtype.is_floating() else x


@triton.jit
def combine(total, x, OP: tl.constexpr):
    if OP == "min":
        total = tl.minimum(total, x, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "max":
        total = tl.maximum(total, x, propagate_nan=tl.PropagateNan.ALL)
    else:
        total += x
    return total


@triton.jit
def conclude(total, OP: tl.constexpr, RANKS: tl.constexpr):
    if OP == "avg":
        total = (
            tl.div_rn(total, tl.full((), RANKS, tl.float32)) if total.dtype.is_floating() else total // RANKS
        )
    return total


@triton.jit
def contributions(call, own, shared, RANKS: tl.constexpr):
    """Every rank's `shared`, but our `own`, which is read where it lies: the heap may be across a slow link.

    Call it outside a loop. `remote` reads a table, which streaming data pushes out of the L1 cache.
    """
    sources = ()
    for peer in tl.static_range(RANKS):
        sources += (own if call.me == peer else remote(shared, peer, call.peers),)
    return sources


@triton.jit
def reduce_ranks(call, sources, own_at, shared_at, mask, OP: tl.constexpr, RANKS: tl.constexpr):
    """Reduce the `contributions`, ours at `own_at` and the others at `shared_at`: in fp32, in rank order."""
    for peer in tl.static_range(RANKS):
        at = own_at if own_at is shared_at else tl.where(call.me == peer, own_at, shared_at)
        x = widen(tl.load(sources[peer] + at, mask=mask))
        total = x if peer == 0 else combine(total, x, OP)  # noqa: F821 (0 + -0.0 would lose the sign)
    return conclude(total, OP, RANKS).to(sources[0].dtype.element_ty)


@triton.jit
def multiplied(call, gate, stop, segment, shards):
    """Wait until the GEMM has written the first `stop` elements of each shard; false after a fault.

    A shard is made of runs of `segment` elements, each tiled on its own. The GEMM takes the rows of tiles
    from the shards in turn, and deals its tiles to its programs in order.
    """
    done = tl.cast(True, tl.int1)
    if gate.producers != 0:
        last = stop - 1
        bands = last // segment * tl.cdiv(segment, gate.band) + last % segment // gate.band + 1
        tiles = tl.cdiv(bands.to(tl.int32) * shards, gate.group_m) * gate.group_m * gate.tiles_n
        producer = producer_ids()
        steps = tl.where(tiles > gate.whole_tiles, LAST_STEP, tl.cdiv(tiles - producer, gate.producers))
        done = reported(call, steps, (producer < gate.producers) & (steps > 0))
    return done
