"""How a collective walks through its data, and the copies that it is made of.

The data is cut into chunks, which the programs take in rounds. An input that peers cannot read where it lies
is staged, chunk by chunk, in a few slots of the workspace that each program uses in turn. So a message of any
size takes one launch and a bounded workspace, and staged data is read while still in the L2 cache.

Sizes are multiples of `VECTOR`, and saying so with `known_multiple` keeps masked accesses 128 bits wide.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.language.blocks import known_multiple
from tilewire.language.target import backend

# A round's slot is last read in the next round, and a peer's signal of the round after that says so.
SLOTS = tl.constexpr(3)
LOADS_IN_FLIGHT = tl.constexpr(8)  # for each thread; a BLOCK is that many vectors of each


class Message(NamedTuple):
    """How a collective's data is cut up. The host fills it in, and kernels read it through `vectorised`."""

    count: tl.int64  # elements in one rank's shard, or in the whole where there are no shards
    inner_size: tl.int64  # a shard is [rows, inner_size], and all shards together [rows, ranks, inner_size]
    chunk: tl.int32  # elements that a program takes in one round


class StridedChunk(NamedTuple):
    """Where a chunk lies in a tensor that has gaps between its rows."""

    start: Any
    gap: Any
    period: Any  # element i of the chunk lies (i + phase) // period rows on
    phase: Any


@triton.jit
def vectorised(message, VECTOR: tl.constexpr):
    return Message(
        known_multiple(tl.cast(message.count, tl.int64), VECTOR),
        known_multiple(tl.cast(message.inner_size, tl.int64), VECTOR),
        known_multiple(message.chunk, VECTOR),
    )


@triton.jit
def count_rounds(call, message):
    return tl.cdiv(message.count, tl.cast(message.chunk, tl.int64) * call.programs).to(tl.int32)


@triton.jit
def chunk_of(call, message, round):
    """Where this program's chunk of a round starts, and its length, which is 0 past the end."""
    start = (tl.cast(round, tl.int64) * call.programs + call.program) * message.chunk
    return start, tl.maximum(tl.minimum(message.count - start, message.chunk), 0).to(tl.int32)


@triton.jit
def slot_of(call, workspace, round, slot_size):
    return workspace + (round % SLOTS * call.programs + call.program) * slot_size


@triton.jit
def with_gaps(message, start, gap):
    """The chunk at `start`, where `gap` elements follow each row. It does the 64-bit divisions once."""
    period = tl.minimum(message.inner_size, message.chunk).to(tl.int32)
    rest_of_row = tl.minimum(message.inner_size - start % message.inner_size, period).to(tl.int32)
    return StridedChunk(start + start // message.inner_size * gap, gap, period, period - rest_of_row)


@triton.jit
def among_shards(message, start, RANKS: tl.constexpr):
    """The chunk at `start` of rank 0's shard, in the tensor that holds all shards."""
    return with_gaps(message, start, message.inner_size * (RANKS - 1))


@triton.jit
def offsets_in(strided, at, VECTOR: tl.constexpr):
    """Where elements `at` of a `StridedChunk` lie; `at` itself if that is None."""
    if strided is not None:
        rows_on = ((at + strided.phase).to(tl.uint32) // strided.period.to(tl.uint32)).to(tl.int64)
        rows_on = tl.max_constancy(rows_on, [1, VECTOR] if len(at.shape) == 2 else [VECTOR])
        at = strided.start + rows_on * strided.gap + at
    return at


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
def copy_rows(dst, src, lengths, longest, VECTOR, BLOCK, dst_strided=None, src_strided=None):
    """`copy` for a column of pointers at once, so that the round trips to all peers overlap.

    Each load takes one vector for each thread, so a warp serves one peer and holds one pointer, not all.
    """
    DEPTH: tl.constexpr = 2 if backend() == "cpu" else LOADS_IN_FLIGHT
    COLUMNS: tl.constexpr = max(BLOCK // (DEPTH * lengths.shape[0]), VECTOR)
    lengths = known_multiple(lengths, VECTOR)
    if lengths.shape[0] > 1:  # or the compiler may fold the hint onto a scalar, and fail
        lengths = tl.multiple_of(lengths, [VECTOR, VECTOR])
    for first in range(0, longest, DEPTH * COLUMNS):
        values = ()
        for i in tl.static_range(DEPTH):
            at = first + tl.arange(0, COLUMNS)[None, :] + i * COLUMNS
            values += (tl.load(src + offsets_in(src_strided, at, VECTOR), mask=at < lengths),)
        for i in tl.static_range(DEPTH):
            at = first + tl.arange(0, COLUMNS)[None, :] + i * COLUMNS
            tl.store(dst + offsets_in(dst_strided, at, VECTOR), values[i], mask=at < lengths)
