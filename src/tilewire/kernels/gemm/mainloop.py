"""The one persistent GEMM loop. Two small functions give it its role:

- `ROWS(call, schedule, a, unit, SPEC)` gives the descriptor and batch at which to read `a`, once that may be
  done, and whether all is well. It may wait only if the loop is not flattened, as that loads a tile early.
- `EPILOGUE(call, schedule, c, totals, unit, complete, timed)` takes the product where it belongs, and ends
  the span `timed` of the multiplication. `totals` is one block, or two side by side if the tile's width is no
  power of two. With split-K, they are `complete` in one of a tile's units only.

`a` and `c` are whatever these two need.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.pacing import enter_wave
from tilewire.kernels.gemm.schedule import Unit, locate
from tilewire.language import layout
from tilewire.language.memory import word
from tilewire.language.spans import begin_reserved, reserve_spans
from tilewire.language.target import threads
from tilewire.language.tiles import gemm_tiles

_PARTIAL_REGISTERS = tl.constexpr(64)  # for each thread, of partial tiles that are being loaded


@dataclass(frozen=True)
class GemmSpec:
    """What is compiled into a GEMM."""

    block_m: int
    block_n: int
    block_k: int
    a_transposed: bool
    b_transposed: bool
    precision: str
    gated: bool = False  # then the second block is the same columns of another matrix


class Weights(NamedTuple):
    """What every role has. All but `b` may be None."""

    b: Any
    narrow_b: (
        Any  # for the rest of a tile that is wider than `b`'s blocks, or else for the last wave's halves
    )
    bias: Any
    partials: Any  # [tiles, splits, block_m, block_n] in fp32, for split-K


@triton.jit
def _place_of_partial(schedule, partials, index, unit, totals, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Pointers to one of the blocks that unit `index` leaves, and their mask."""
    rows, columns = (
        tl.arange(0, totals[BLOCK].shape[0])[:, None],
        tl.arange(0, totals[BLOCK].shape[1])[None, :],
    )
    at = BLOCK * totals[0].shape[0] * totals[0].shape[1] + rows * totals[BLOCK].shape[1] + columns
    return partials + index * SIZE + at, rows < schedule.m - unit.row


@triton.jit
def _add_in_order(parts, mask, count, SIZE: tl.constexpr):
    UNROLL: tl.constexpr = min(max(_PARTIAL_REGISTERS * threads() // (parts.shape[0] * parts.shape[1]), 1), 8)
    total = tl.zeros(parts.shape, tl.float32)
    for first in range(0, count, UNROLL):
        for i in tl.static_range(UNROLL):
            total += tl.load(parts + (first + i) * SIZE, mask & (first + i < count), 0, cache_modifier=".cg")
    return total


@triton.jit
def _sum_splits(call, schedule, partials, totals, unit, SPEC):
    """Each unit leaves its part, and the last to come adds them all in order. So no unit ever waits."""
    SIZE: tl.constexpr = SPEC.block_m * SPEC.block_n
    for i in tl.static_range(len(totals)):
        own, mask = _place_of_partial(schedule, partials, unit.index, unit, totals, i, SIZE)
        tl.store(own, totals[i], mask)
    tl.debug_barrier()
    done = word(call.peers, layout.SPLITS_DONE) + unit.tile
    complete = tl.atomic_add(done, 1, sem="acq_rel", scope="gpu") == schedule.splits - 1
    tl.store(done, 0, complete)
    sums = ()
    for i in tl.static_range(len(totals)):
        parts, mask = _place_of_partial(
            schedule, partials, unit.tile * schedule.splits, unit, totals, i, SIZE
        )
        sums += (_add_in_order(parts, mask, tl.where(complete, schedule.splits, 0), SIZE),)
    return sums, complete


@triton.jit
def _unit(call, schedule, a, bs, weights, c, unit, spans, SPEC, ROWS, EPILOGUE):
    rows, batch, ok = ROWS(call, schedule, a, unit, SPEC)
    timed = begin_reserved(call.peers, spans, unit.index // schedule.programs)
    k_start, k, complete = 0, schedule.k, True
    if weights.partials is not None:
        k_start = unit.index % schedule.splits * schedule.k_per_split
        k = tl.minimum(k - k_start, schedule.k_per_split)
    A_T: tl.constexpr = SPEC.a_transposed
    B_T: tl.constexpr = SPEC.b_transposed
    PRECISION: tl.constexpr = SPEC.precision
    columns = (unit.column, unit.column if SPEC.gated else unit.column + bs[0].block_shape[0 if B_T else 1])
    products = gemm_tiles(rows, bs, unit.row, columns, k, A_T, B_T, PRECISION, batch, k_start)
    if weights.partials is not None:
        products, complete = _sum_splits(call, schedule, weights.partials, products, unit, SPEC)
    totals = ()
    for i in tl.static_range(len(products)):
        total = tl.where(ok, products[i], float("nan"))
        if weights.bias is not None:
            at = columns[i] + tl.arange(0, total.shape[1])
            total += tl.load(weights.bias + at, mask=at < schedule.n).to(tl.float32)[None, :]
        totals += (total,)
    EPILOGUE(call, schedule, c, totals, unit, complete, timed)


@triton.jit
def multiply(call, schedule, a, weights, c, SPEC, ROWS, EPILOGUE, FLATTEN):
    spans = reserve_spans(call.peers, tl.cdiv(schedule.units - call.program, schedule.programs))
    enter_wave(call, 1, schedule.paced)
    TWO_BLOCKS: tl.constexpr = SPEC.gated or SPEC.block_n & (SPEC.block_n - 1) != 0
    # In a flattened loop, ptxas would serialise the instructions of two blocks.
    FLAT: tl.constexpr = FLATTEN and weights.partials is None and not TWO_BLOCKS
    bs = (weights.b, weights.narrow_b) if TWO_BLOCKS else (weights.b,)
    for index in tl.range(call.program, schedule.full_width_units, schedule.programs, flatten=FLAT):
        tile = index if weights.partials is None else index // schedule.splits
        unit = locate(schedule, index, tile, SPEC.block_m, SPEC.block_n)
        _unit(call, schedule, a, bs, weights, c, unit, spans, SPEC, ROWS, EPILOGUE)
        is_last = index + schedule.programs >= schedule.full_width_units
        enter_wave(call, tl.where(is_last, 0, index // schedule.programs + 2), schedule.paced)
    if weights.narrow_b is not None and not TWO_BLOCKS:
        index, tile = schedule.full_width_units + call.program, schedule.full_width_units + call.program // 2
        if index < schedule.units:
            whole = locate(schedule, index, tile, SPEC.block_m, SPEC.block_n)
            column = whole.column + call.program % 2 * (SPEC.block_n // 2)
            half = Unit(index, tile, whole.segment, whole.row, column)
            _unit(call, schedule, a, (weights.narrow_b,), weights, c, half, spans, SPEC, ROWS, EPILOGUE)
