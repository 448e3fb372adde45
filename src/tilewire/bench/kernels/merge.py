"""The local half of an unfused `merge_attention`."""

import triton.language as tl

from tilewire.kernels.chunks import padded
from tilewire.kernels.protocol import kernel
from tilewire.kernels.softmax import INF, LOG2_E, blend, weigh


@kernel
def tilewire_local_merge_gathered(
    out: tl.tensor,
    o: tl.tensor,
    lse: tl.tensor,
    rows: tl.int32,
    O_STRIDE: tl.constexpr,
    LSE_STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, padded(WIDTH))[None, :]
    at, mask = row[:, None] * WIDTH + columns, (row < rows)[:, None] & (columns < WIDTH)
    outputs, lses = (), ()
    for rank in tl.static_range(RANKS):
        outputs += (tl.load(o + rank * O_STRIDE + at, mask, other=0),)  # type: ignore[assignment]
        lses += (tl.load(lse + rank * LSE_STRIDE + row, row < rows, other=0),)  # type: ignore[assignment]
    weights, _ = weigh(lses, tl.full((ROWS,), -INF, tl.float32), LOG2_E)
    tl.store(out + at, blend(outputs, lses, weights), mask)
