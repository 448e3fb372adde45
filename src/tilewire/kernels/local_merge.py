"""Merging two partial results of attention that are both on this rank."""

import triton.language as tl

from tilewire.kernels.chunks import padded
from tilewire.kernels.protocol import kernel
from tilewire.kernels.softmax import INF, LOG2_E, blend, weigh


@kernel
def tilewire_local_merge(
    out,
    out_lse,
    first,
    first_lse,
    second,
    second_lse,
    rows: tl.int32,
    tokens: tl.int32,
    skipped: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """`out` and `first` are [heads, tokens, WIDTH]. `second` lacks each head's first `skipped` tokens."""
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, padded(WIDTH))[None, :]
    its_row = row - (row // tokens + 1) * skipped
    present = row < rows
    in_second = present & (row % tokens >= skipped)
    at, mask = row.to(tl.int64)[:, None] * WIDTH + columns, present[:, None] & (columns < WIDTH)
    its_at = its_row.to(tl.int64)[:, None] * WIDTH + columns
    outputs = tl.load(first + at, mask, other=0), tl.load(second + its_at, mask & in_second[:, None], other=0)
    lses = tl.load(first_lse + row, present, other=0), tl.load(second_lse + its_row, in_second, other=-INF)
    weights, total = weigh(lses, tl.full((ROWS,), -INF, tl.float32), LOG2_E)
    tl.store(out + at, blend(outputs, lses, weights), mask)
    tl.store(out_lse + row, total, present)
