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
from tilewire.kernels.quantize import magnitude, scale_for, to_fp8
from tilewire.language import span_begin, span_end


@triton.jit
def _add_and_normalise(summed, residual, new_residual, gain, hidden, eps, ROW: tl.constexpr):
    """One row of the all-reduced input. `gain` is the weight and its offset."""
    at = tl.arange(0, ROW)
    mask = at < hidden
    total = tl.load(summed + at, mask=mask, other=0).to(tl.float32)
    added = (total + tl.load(residual + at, mask=mask, other=0).to(tl.float32)).to(summed.dtype.element_ty)
    factor = tl.load(gain[0] + at, mask=mask, other=0).to(tl.float32) + gain[1]
    tl.store(new_residual + at, added, mask=mask)
    x = added.to(tl.float32)
    return (x * tl.rsqrt(tl.sum(x * x) / hidden + eps) * factor).to(summed.dtype.element_ty)


@triton.jit
def _quantize(q, scales, values, hidden, GROUP: tl.constexpr):
    FP8: tl.constexpr = q.dtype.element_ty
    groups = tl.arange(0, values.numel // GROUP)
    at = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = values.to(tl.float32).reshape(at.shape)
    scale = scale_for(tl.max(magnitude(values), 1), FP8)
    tl.store(scales + groups, scale, mask=groups * GROUP < hidden)
    tl.store(q + at, to_fp8(values, scale[:, None], FP8), mask=at < hidden)


@kernel
def tilewire_fused_all_reduce_rms_norm(
    x,
    residual,
    weight,
    normed,
    new_residual,
    q,
    scales,
    workspace,
    message,
    x_offset: tl.int32,
    eps,
    weight_offset,
    peers,
    launch_token: tl.int64,
    SHOTS: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW: tl.constexpr,
    GROUP: tl.constexpr,
):
    """A chunk is whole rows, so each program normalises what it has just reduced.

    `normed` first holds the sums. With `q` the result goes there, with a scale for each `GROUP` of a row.
    """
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
    gain, columns = (weight, weight_offset), tl.arange(0, ROW)
    for round in range(count_rounds(call, message)):
        start, length = chunk_of(call, message, round)
        for row in range(start, start + length, hidden):
            values = _add_and_normalise(
                normed + row, residual + row, new_residual + row, gain, hidden, eps, ROW
            )
            if q is None:
                tl.store(normed + row + columns, values, mask=columns < hidden)
            else:
                _quantize(q + row, scales + row // hidden * tl.cdiv(hidden, GROUP), values, hidden, GROUP)
    span_end(timed, peers, "compute", "normalise")
    if not wait_last_step(call, normed, message.count):
        poison(new_residual, message.count)
        if q is not None:
            poison(q, message.count)
            poison(scales, message.count // hidden * tl.cdiv(hidden, GROUP))
