"""All-reduce, residual add and RMSNorm in one kernel."""

import triton
import triton.language as tl

from tilewire.kernels.all_reduce import Buffers, one_shot, two_shot
from tilewire.kernels.chunks import chunk_of, count_rounds, vectorised
from tilewire.kernels.protocol import (
    LAST_STEP,
    NOT_SYMMETRIC,
    begin,
    handshake,
    kernel,
    poison,
    signal_peers,
    wait_last_step,
)
from tilewire.language import span_begin, span_end


@triton.jit
def _add_and_normalise(normed, residual, new_residual, weight, hidden, eps, ROW: tl.constexpr):
    """One row. `normed` holds the all-reduced input, and is overwritten."""
    at = tl.arange(0, ROW)
    mask = at < hidden
    summed = tl.load(normed + at, mask=mask, other=0).to(tl.float32)
    added = (summed + tl.load(residual + at, mask=mask, other=0).to(tl.float32)).to(normed.dtype.element_ty)
    gain = tl.load(weight + at, mask=mask).to(tl.float32)
    tl.store(new_residual + at, added, mask=mask)
    x = added.to(tl.float32)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / hidden + eps) * gain, mask=mask)


@kernel
def tilewire_fused_all_reduce_rms_norm(
    x,
    residual,
    weight,
    normed,
    new_residual,
    workspace,
    message,
    x_offset: tl.int32,
    eps,
    peers,
    launch_token: tl.int64,
    SHOTS: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW: tl.constexpr,
):
    """A chunk is whole rows, so each program normalises what it has just reduced."""
    call, message = begin(peers, launch_token), vectorised(message, VECTOR)
    agreed, symmetric_input, symmetric_output = handshake(call, x_offset, NOT_SYMMETRIC)
    buffers = Buffers(x, normed, workspace, symmetric_input, symmetric_output)
    if agreed:
        if SHOTS == 1:
            one_shot(call, buffers, message, None, "sum", RANKS, VECTOR, BLOCK)
        else:
            two_shot(call, buffers, message, None, "sum", RANKS, VECTOR, BLOCK)
    # The closing barrier is split round the local work, which hides its latency.
    signal_peers(call, LAST_STEP)
    timed, hidden = span_begin(peers), message.inner_size.to(tl.int32)
    for round in range(count_rounds(call, message)):
        start, length = chunk_of(call, message, round)
        for row in range(start, start + length, hidden):
            _add_and_normalise(normed + row, residual + row, new_residual + row, weight, hidden, eps, ROW)
    span_end(timed, peers, "compute", "normalise")
    if not wait_last_step(call, normed, message.count):
        poison(new_residual, message.count)
