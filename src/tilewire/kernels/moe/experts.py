"""The grouped GEMM: each tile's rows belong to one expert, as the experts' rows are aligned to tiles.

The product's columns may be cut into panels, which are the schedule's segments and are made one after the
other. Each panel of each expert is then a matrix of its own in `b`, and a row of the bias.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.mainloop import Weights, multiply
from tilewire.kernels.gemm.schedule import TileSchedule
from tilewire.kernels.gemm.variants import store, store_and_signal
from tilewire.kernels.protocol import begin, kernel, on_its_own, producer_ids, wait_progress
from tilewire.language.target import (
    fence_descriptor_loads,
    launch_dependents,
    python_builtin,
    wait_for_primary,
)

SEARCH_STEPS = tl.constexpr(10)


class Experts(NamedTuple):
    offsets: Any
    count: Any
    bias: Any  # [matrices, n], or twice as wide with a gate; or None


@python_builtin
def _fields_with(schedule: Any, _semantic: Any = None, **changed: Any) -> tuple[Any, ...]:
    """Triton's tuples have no `_replace`."""
    return tuple(changed.get(name, getattr(schedule, name)) for name in TileSchedule._fields)


@triton.jit
def for_routed_rows(schedule, end):
    """The host made the schedule for the most rows there could be, and `*end` says how many there are."""
    m = tl.minimum(tl.load(end), schedule.m)
    tiles_m = tl.cdiv(m, schedule.block_m)
    units = tiles_m * schedule.tiles_n * schedule.segments  # no tile is halved, and K is not split
    return TileSchedule(*_fields_with(schedule, m=m, tiles_m=tiles_m, full_width_units=units, units=units))


@triton.jit
def _matrix_of(schedule, experts, unit):
    """A binary search with no loop or reduction, either of which would stop the loop from being flattened."""
    expert = 0
    for step in tl.static_range(SEARCH_STEPS):
        later = expert + 2 ** (SEARCH_STEPS - 1 - step)
        start = tl.load(experts.offsets + later - 1, mask=later < experts.count, other=2**31 - 1)
        expert = tl.where(start <= unit.row, later, expert)
    return expert * schedule.segments + unit.segment


@triton.jit
def _as_given(call, schedule, a, unit, SPEC):
    rows, experts = a
    return rows, _matrix_of(schedule, experts, unit), True


@triton.jit
def _once_dispatched(call, schedule, a, unit, SPEC):
    rows, experts, senders = a
    matrix = _matrix_of(schedule, experts, unit)
    ok = wait_progress(call, unit.row // SPEC.block_m + 1, producer_ids() < senders)
    fence_descriptor_loads()
    return rows, matrix, ok


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x = tl.maximum(x, 0, propagate_nan=tl.PropagateNan.ALL)
    return x


@triton.jit
def _conclude(schedule, experts, totals, unit, ACTIVATION: tl.constexpr):
    """Two `totals` are the gate and the up projection."""
    biased = ()
    for i in tl.static_range(len(totals)):
        total = totals[i]
        if experts.bias is not None:
            bias = experts.bias + (_matrix_of(schedule, experts, unit) * len(totals) + i) * schedule.n
            at = unit.column + tl.arange(0, total.shape[1])
            total += tl.load(bias + at, mask=at < schedule.n).to(tl.float32)[None, :]
        biased += (total,)
    return (_activate(biased[0], ACTIVATION) * biased[1],) if len(totals) == 2 else biased


@triton.jit
def _store(call, schedule, c, totals, unit, complete, timed):
    """`c` is the product, the experts and the activation's name."""
    store(call, schedule, c[0], _conclude(schedule, c[1], totals, unit, c[2]), unit, complete, timed)


@triton.jit
def _store_and_signal(call, schedule, c, totals, unit, complete, timed):
    store_and_signal(
        call, schedule, c[0], _conclude(schedule, c[1], totals, unit, c[2]), unit, complete, timed
    )


@triton.jit
def _multiply(call, schedule, a, b, up, scales, c, SPEC, ACTIVATION, ROWS, EPILOGUE, FLATTEN):
    """`a @ b[expert]`, or with `up` the activation of that times `a @ up[expert]`."""
    experts, weights = a[1], Weights(b, up, None, None, scales)
    schedule = for_routed_rows(schedule, experts.offsets + experts.count - 1)
    multiply(call, schedule, a, weights, (c, experts, ACTIVATION), SPEC, ROWS, EPILOGUE, FLATTEN)


@kernel
def tilewire_gemm_grouped(
    a,
    b,
    up,
    bias,
    scales,
    c,
    offsets,
    count: tl.int32,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    rows = (a, Experts(offsets, count, bias))
    _multiply(on_its_own(peers), schedule, rows, b, up, scales, c, SPEC, ACTIVATION, _as_given, _store, True)


@kernel
def tilewire_gemm_producer_grouped(
    a,
    b,
    up,
    bias,
    scales,
    c,
    offsets,
    count: tl.int32,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    launch_dependents()
    call, rows = begin(peers, launch_token), (a, Experts(offsets, count, bias))
    _multiply(call, schedule, rows, b, up, scales, c, SPEC, ACTIVATION, _as_given, _store_and_signal, True)


@kernel
def tilewire_gemm_consumer_grouped(
    a,
    b,
    up,
    bias,
    scales,
    c,
    offsets,
    count: tl.int32,
    schedule,
    senders: tl.int32,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    call, rows = begin(peers, launch_token), (a, Experts(offsets, count, bias), senders)
    _multiply(call, schedule, rows, b, up, scales, c, SPEC, ACTIVATION, _once_dispatched, _store, False)
    wait_for_primary()
