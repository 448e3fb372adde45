"""The order of a GEMM's tiles, and its inverse: what to wait for, given the rows that are needed.

`a` is [segments, m, k] and the product is [segments, m, n]. The segments are [batches, shards]: a tile never
straddles two shards, so it depends on, or goes to, one rank. Shards take turns to give rows of tiles.

The programs take units of work in order, a wave at a time. A unit is a tile, one of a tile's `splits` parts
along K, or half the columns of a tile of the last wave, where whole ones would leave most SMs idle.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.protocol import producer_ids, progress_hint, wait_progress
from tilewire.language import tile_coords
from tilewire.language.blocks import known_multiple
from tilewire.language.target import fence_descriptor_loads


class TileSchedule(NamedTuple):
    """The host fills it in, and gives it to the GEMM and to the kernels that wait for its tiles."""

    m: tl.int32
    n: tl.int32
    k: tl.int32
    block_m: tl.int32
    tiles_m: tl.int32  # in one segment
    tiles_n: tl.int32
    group_m: tl.int32
    segments: tl.int32
    shards: tl.int32
    first_shard: tl.int32
    tile_rows_per_turn: tl.int32
    splits: tl.int32
    k_per_split: tl.int32
    programs: tl.int32
    full_width_units: tl.int32  # those after them are halves
    units: tl.int32
    paced: tl.int32  # 1 to keep the programs in step
    signals_at_once: tl.int32  # 1 to wait for each tile's store and signal it; 0 to signal it a tile later


class GatherProgress(NamedTuple):
    """The all-gather that feeds a GEMM: `programs` that each signal their progress after every round."""

    programs: tl.int32
    row_size: tl.int64
    round_size: tl.int64


class Unit(NamedTuple):
    """A unit of work, and the corner of its part of the product."""

    index: Any
    tile: Any
    segment: Any
    row: Any
    column: Any


@triton.jit
def with_vector_rows(schedule, VECTOR: tl.constexpr):
    """Tell the compiler that `n` is a multiple of `VECTOR`, which keeps stores by pointer 128 bits wide."""
    return TileSchedule(schedule.m, known_multiple(schedule.n, VECTOR), *schedule[2:])


@triton.jit
def locate(schedule, index, tile, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    position, column = tile_coords(
        tile, schedule.segments * schedule.tiles_m, schedule.tiles_n, schedule.group_m
    )
    turn = position // schedule.tile_rows_per_turn
    in_shard = turn // schedule.shards * schedule.tile_rows_per_turn + position % schedule.tile_rows_per_turn
    segment = in_shard // schedule.tiles_m * schedule.shards + (schedule.first_shard + turn) % schedule.shards
    return Unit(index, tile, segment, in_shard % schedule.tiles_m * BLOCK_M, column * BLOCK_N)


@triton.jit
def wait_tiles(call, schedule, stop, segment_size, shards):
    """Wait until the GEMM has written the first `stop` elements of each of `shards`; false after a fault.

    Each of its programs signals how many of its units are in memory. `schedule` is None if there is no GEMM.
    """
    ok = tl.cast(True, tl.int1)
    if schedule is not None:
        last, tile_row_size = stop - 1, tl.cast(schedule.n, tl.int64) * schedule.block_m
        tile_rows = last // segment_size * schedule.tiles_m + last % segment_size // tile_row_size + 1
        groups = tl.cdiv(tile_rows.to(tl.int32) * shards, schedule.group_m)
        units = groups * schedule.group_m * schedule.tiles_n * schedule.splits
        units = tl.minimum(units + tl.maximum(units - schedule.full_width_units, 0), schedule.units)
        producer = producer_ids()
        steps = tl.cdiv(units - producer, schedule.programs)
        ok = wait_progress(call, steps, (producer < schedule.programs) & (steps > 0))
    return ok


@triton.jit
def _gather_step(schedule, gather, units):
    """The step of the gather that brings the rows of the first `units`; 0 if all are our own."""
    groups = tl.cdiv(tl.cdiv(units, schedule.splits), schedule.group_m * schedule.tiles_n)
    last = tl.minimum(groups * schedule.group_m, schedule.segments * schedule.tiles_m) - 1
    turn, in_shard = last // schedule.tile_rows_per_turn, last % schedule.tile_rows_per_turn
    in_segment = tl.minimum((in_shard % schedule.tiles_m + 1) * schedule.block_m, schedule.m)
    rows = in_shard // schedule.tiles_m * schedule.m + in_segment
    row_size = tl.cast(gather.row_size, tl.int64)
    rounds = tl.cdiv(row_size * (schedule.segments // schedule.shards) * schedule.m, gather.round_size)
    return tl.where(turn > 0, turn * rounds + tl.cdiv(row_size * rows, gather.round_size), 0)


@triton.jit
def next_units(call, schedule, gather, index):
    """How far to go from unit `index` after one wait: through our own shard, to the end, or else one wave.

    Programs that start a wave together read the same operands at the same moment, and share them in L2.
    """
    group = schedule.group_m * schedule.tiles_n * schedule.splits
    own = schedule.tile_rows_per_turn // schedule.group_m * group // schedule.programs * schedule.programs
    stop = tl.maximum(own, (index // schedule.programs + 1) * schedule.programs)
    is_gathered = progress_hint(call, _gather_step(schedule, gather, schedule.units))
    return tl.where(is_gathered, schedule.full_width_units, tl.minimum(stop, schedule.full_width_units))


@triton.jit
def wait_rows(call, schedule, gather, units):
    """Wait for the rows of `a` that the first `units` need; false after a fault."""
    step = _gather_step(schedule, gather, units)
    ok = wait_progress(call, step, (producer_ids() < gather.programs) & (step > 0))
    fence_descriptor_loads()
    return ok
