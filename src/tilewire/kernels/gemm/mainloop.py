"""The one persistent GEMM loop. Two small functions give it its role:

- `ROWS(call, schedule, a, unit, SPEC)` gives the descriptor and batch at which to read `a`, once that may be
  done, and whether all is well. It may wait only if the loop is not flattened, as that loads a tile early.
- `EPILOGUE(call, schedule, c, totals, unit, complete, timed)` takes the product where it belongs, and ends
  the span `timed` of the multiplication. `totals` is one block, or two side by side. With split-K they are a
  band of the tile's rows, and a unit that has no band is not `complete`.

`a` and `c` are whatever these two need.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.pacing import enter_wave
from tilewire.kernels.gemm.scales import block_scales, scaled
from tilewire.kernels.gemm.schedule import Unit, locate
from tilewire.kernels.gemm.split_k import sum_splits
from tilewire.language.blocks import block_extent, is_strided
from tilewire.language.spans import begin_reserved, reserve_spans
from tilewire.language.tiles import gemm_tiles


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
    two_blocks: bool = False  # side by side
    splits: int = 1
    block_scaled: bool = False


class Weights(NamedTuple):
    """What every role has. All but `b` may be None."""

    b: Any
    narrow_b: Any  # for a tile's second block, or else for the last wave's halves
    bias: Any
    partials: Any  # [tiles, splits, block_m, block_n] in fp32, for split-K
    scales: Any = tl.constexpr(None)


@triton.jit
def _unit(call, schedule, a, bs, weights, c, unit, spans, SPEC, ROWS, EPILOGUE):
    rows, batch, ok = ROWS(call, schedule, a, unit, SPEC)
    timed = begin_reserved(call.peers, spans, unit.index // schedule.programs)
    k_start, k, complete = 0, schedule.k, True
    if SPEC.splits > 1:
        k_start = unit.index % SPEC.splits * schedule.k_per_split
        k = tl.minimum(k - k_start, schedule.k_per_split)
    A_T: tl.constexpr = SPEC.a_transposed
    B_T: tl.constexpr = SPEC.b_transposed
    PRECISION: tl.constexpr = SPEC.precision
    columns = (unit.column, unit.column if SPEC.gated else unit.column + block_extent(bs[0], 1, B_T))
    scales = ()
    if SPEC.block_scaled:
        scales = block_scales(schedule, weights.scales, unit, batch, columns, len(bs), SPEC)
    products = gemm_tiles(rows, bs, unit.row, columns, k, A_T, B_T, PRECISION, batch, k_start, scales)
    if SPEC.splits > 1:
        products, unit, complete, met = sum_splits(call, schedule, weights.partials, products, unit, SPEC)
        ok &= met
    totals = ()
    for i in tl.static_range(len(products)):
        total = tl.where(ok, products[i], float("nan"))
        if weights.scales is not None and not SPEC.block_scaled:
            total = scaled(schedule, weights.scales, total, unit, columns[i])
        if weights.bias is not None:
            at = columns[i] + tl.arange(0, total.shape[1])
            total += tl.load(weights.bias + at, mask=at < schedule.n).to(tl.float32)[None, :]
        totals += (total,)
    EPILOGUE(call, schedule, c, totals, unit, complete, timed)


@triton.jit
def start_multiplying(call, schedule):
    """It gives the `spans` that the next two take."""
    spans = reserve_spans(call.peers, tl.cdiv(schedule.units - call.program, schedule.programs))
    enter_wave(call, 1, schedule.paced)
    return spans


@triton.jit
def multiply_units(call, schedule, a, weights, c, first, stop, spans, SPEC, ROWS, EPILOGUE, FLATTEN):
    """This program's full-width units, from its unit `first` and below `stop`."""
    TWO_BLOCKS: tl.constexpr = SPEC.gated or SPEC.two_blocks
    # In a flattened loop, ptxas would serialise the instructions of two blocks.
    FLAT: tl.constexpr = FLATTEN and SPEC.splits == 1 and not TWO_BLOCKS and not is_strided(weights.b)
    bs = (weights.b, weights.narrow_b) if TWO_BLOCKS else (weights.b,)
    for index in tl.range(first, stop, schedule.programs, flatten=FLAT):
        unit = locate(schedule, index, index // SPEC.splits, SPEC.block_m, SPEC.block_n)
        _unit(call, schedule, a, bs, weights, c, unit, spans, SPEC, ROWS, EPILOGUE)
        is_last = index + schedule.programs >= schedule.full_width_units
        enter_wave(call, tl.where(is_last, 0, index // schedule.programs + 2), schedule.paced)


@triton.jit
def multiply_half(call, schedule, a, weights, c, spans, SPEC, ROWS, EPILOGUE):
    """This program's half of a tile of the last wave, if it has one."""
    if weights.narrow_b is not None and not (SPEC.gated or SPEC.two_blocks):
        index, tile = schedule.full_width_units + call.program, schedule.full_width_units + call.program // 2
        if index < schedule.units:
            whole = locate(schedule, index, tile, SPEC.block_m, SPEC.block_n)
            column = whole.column + call.program % 2 * (SPEC.block_n // 2)
            half = Unit(index, tile, whole.segment, whole.row, column)
            _unit(call, schedule, a, (weights.narrow_b,), weights, c, half, spans, SPEC, ROWS, EPILOGUE)


@triton.jit
def multiply(call, schedule, a, weights, c, SPEC, ROWS, EPILOGUE, FLATTEN):
    spans, stop = start_multiplying(call, schedule), schedule.full_width_units
    multiply_units(call, schedule, a, weights, c, call.program, stop, spans, SPEC, ROWS, EPILOGUE, FLATTEN)
    multiply_half(call, schedule, a, weights, c, spans, SPEC, ROWS, EPILOGUE)
