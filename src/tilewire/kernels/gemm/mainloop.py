"""The one persistent GEMM loop. Two small functions give it its role:

- `ROWS(call, schedule, a, unit, SPEC)` gives the descriptor to read `a` through, once that may be done, and
  whether all is well. It may wait only if the loop is not flattened, as that loads a tile early.
- `EPILOGUE(call, schedule, c, total, unit, complete, timed)` takes the product where it belongs, and ends the
  span `timed` of the multiplication. With split-K, `total` is `complete` in one of a tile's units only.

`a` and `c` are whatever these two need.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.pacing import enter_wave
from tilewire.kernels.gemm.schedule import Unit, locate
from tilewire.language import gemm_tile, layout
from tilewire.language.memory import word
from tilewire.language.spans import begin_reserved, reserve_spans
from tilewire.language.target import threads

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


class Weights(NamedTuple):
    """What every role has. All but `b` may be None."""

    b: Any
    half_b: Any  # with blocks of half the width, for the last wave
    bias: Any
    partials: Any  # [tiles, splits, block_m, block_n] in fp32, for split-K


@triton.jit
def _sum_splits(call, schedule, partials, total, unit):
    """Each unit leaves its part, and the last to come adds them all in order. So no unit ever waits."""
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    rows = tl.arange(0, total.shape[0])[:, None]
    at, inside = rows * total.shape[1] + tl.arange(0, total.shape[1])[None, :], rows < schedule.m - unit.row
    tl.store(partials + unit.index * SIZE + at, total, mask=inside)
    tl.debug_barrier()
    done = word(call.peers, layout.SPLITS_DONE) + unit.tile
    complete = tl.atomic_add(done, 1, sem="acq_rel", scope="gpu") == schedule.splits - 1
    if complete:
        tl.store(done, 0)
        UNROLL: tl.constexpr = min(max(_PARTIAL_REGISTERS * threads() // SIZE, 1), 8)
        parts, total = partials + unit.tile * schedule.splits * SIZE + at, tl.zeros_like(total)
        for first in range(0, schedule.splits, UNROLL):
            for i in tl.static_range(UNROLL):
                mask = inside & (first + i < schedule.splits)
                total += tl.load(parts + (first + i) * SIZE, mask=mask, other=0, cache_modifier=".cg")
    return total, complete


@triton.jit
def _unit(call, schedule, a, b, weights, c, unit, spans, SPEC, ROWS, EPILOGUE):
    rows, ok = ROWS(call, schedule, a, unit, SPEC)
    timed = begin_reserved(call.peers, spans, unit.index // schedule.programs)
    k_start, k = 0, schedule.k
    if weights.partials is not None:
        k_start = unit.index % schedule.splits * schedule.k_per_split
        k = tl.minimum(k - k_start, schedule.k_per_split)
    A_T: tl.constexpr = SPEC.a_transposed
    B_T: tl.constexpr = SPEC.b_transposed
    PRECISION: tl.constexpr = SPEC.precision
    total = gemm_tile(rows, b, unit.row, unit.column, k, A_T, B_T, PRECISION, unit.segment, k_start)
    total, complete = tl.where(ok, total, float("nan")), True
    if weights.partials is not None:
        total, complete = _sum_splits(call, schedule, weights.partials, total, unit)
    if weights.bias is not None:
        columns = unit.column + tl.arange(0, total.shape[1])
        total += tl.load(weights.bias + columns, mask=columns < schedule.n).to(tl.float32)[None, :]
    EPILOGUE(call, schedule, c, total, unit, complete, timed)


@triton.jit
def multiply(call, schedule, a, weights, c, SPEC, ROWS, EPILOGUE, FLATTEN):
    spans = reserve_spans(call.peers, tl.cdiv(schedule.units - call.program, schedule.programs))
    enter_wave(call, 1, schedule.paced)
    FLAT: tl.constexpr = FLATTEN and weights.partials is None
    for index in tl.range(call.program, schedule.full_width_units, schedule.programs, flatten=FLAT):
        tile = index if weights.partials is None else index // schedule.splits
        unit = locate(schedule, index, tile, SPEC.block_m, SPEC.block_n)
        _unit(call, schedule, a, weights.b, weights, c, unit, spans, SPEC, ROWS, EPILOGUE)
        is_last = index + schedule.programs >= schedule.full_width_units
        enter_wave(call, tl.where(is_last, 0, index // schedule.programs + 2), schedule.paced)
    if weights.half_b is not None:
        index, tile = schedule.full_width_units + call.program, schedule.full_width_units + call.program // 2
        if index < schedule.units:
            whole = locate(schedule, index, tile, SPEC.block_m, SPEC.block_n)
            column = whole.column + call.program % 2 * (SPEC.block_n // 2)
            half = Unit(index, tile, whole.segment, whole.row, column)
            _unit(call, schedule, a, weights.half_b, weights, c, half, spans, SPEC, ROWS, EPILOGUE)
