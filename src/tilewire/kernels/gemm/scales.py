"""The scales of fp8 operands. Those of rows and columns multiply the product; those of blocks, its terms."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.language.tiles import SCALE_GROUP


class Scales(NamedTuple):
    """`a` is [segments, m, groups along K], and `b` is [batches, groups along K, columns or their blocks].

    A stride is 0 where one scale serves a whole dimension.
    """

    a: Any
    b: Any
    segment_stride: tl.int64
    row_stride: tl.int64
    a_group_stride: tl.int32
    batch_stride: tl.int64
    b_group_stride: tl.int32
    column_stride: tl.int32


@triton.jit
def _of_rows(schedule, scales, unit, ROWS: tl.constexpr):
    rows = tl.minimum(unit.row + tl.arange(0, ROWS), schedule.m - 1)
    return scales.a + unit.segment * scales.segment_stride + rows * scales.row_stride


@triton.jit
def block_scales(schedule, scales, unit, batch, columns, BLOCKS: tl.constexpr, SPEC):
    """As `gemm_tiles` takes them. No block of a tile straddles two blocks of scales."""
    of_b, of_bs = scales.b + batch * scales.batch_stride, ()
    for i in tl.static_range(BLOCKS):
        column = tl.minimum(columns[i], schedule.n - 1) + (i * schedule.n if SPEC.gated else 0)
        of_bs += (of_b + column // SCALE_GROUP * scales.column_stride,)
    return _of_rows(schedule, scales, unit, SPEC.block_m), scales.a_group_stride, of_bs, scales.b_group_stride


@triton.jit
def scaled(schedule, scales, total, unit, column):
    columns = tl.minimum(column + tl.arange(0, total.shape[1]), schedule.n - 1)
    by_row = tl.load(_of_rows(schedule, scales, unit, total.shape[0]))
    return total * by_row[:, None] * tl.load(scales.b + columns * scales.column_stride)[None, :]
