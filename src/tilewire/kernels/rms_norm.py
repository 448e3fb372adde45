"""All-reduce, residual add and RMSNorm in one kernel."""

import triton
import triton.language as tl

from tilewire.kernels.all_reduce import one_shot, two_shot
from tilewire.kernels.chunks import Gate, count_rounds, known_multiple, span_of
from tilewire.kernels.protocol import LAST_STEP, begin, handshake, heard, kernel, poison, post
from tilewire.language import span_begin, span_end
from tilewire.language.faults import healthy
from tilewire.language.target import uniform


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
    count: tl.int64,
    hidden: tl.int32,
    span: tl.int32,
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
    """A span is whole rows, so each program normalises what it has just reduced."""
    call, no_gate = begin(peers, launch_token), Gate(tl.cast(0, tl.int32), 1, 1, 1, 0)
    count, span = known_multiple(count, VECTOR), known_multiple(span, VECTOR)
    hidden = known_multiple(hidden, VECTOR)
    agreed, shared_input, shared_output = handshake(call, x_offset, -1)
    if agreed:
        if SHOTS == 1:
            one_shot(call, x, normed, workspace, count, span, no_gate, shared_input, "sum", RANKS, BLOCK)
        else:
            two_shot(
                call,
                x,
                normed,
                workspace,
                count,
                span,
                no_gate,
                shared_input,
                shared_output,
                "sum",
                RANKS,
                VECTOR,
                BLOCK,
            )
    # The closing barrier is split round the local work, which hides its latency.
    post(call, LAST_STEP)
    timed = span_begin(peers)
    for round in range(count_rounds(call, count, span)):
        start, length = span_of(call, round, count, span)
        for row in range(start, start + length, hidden):
            _add_and_normalise(normed + row, residual + row, new_residual + row, weight, hidden, eps, ROW)
    span_end(timed, peers, "compute", "normalise")
    if not (heard(call, LAST_STEP) & uniform(healthy(peers))):
        poison(normed, count)
        poison(new_residual, count)
