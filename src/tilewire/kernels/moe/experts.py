"""The grouped GEMM: each tile's rows belong to one expert, as the experts' rows are aligned to tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.mainloop import Weights, multiply
from tilewire.kernels.gemm.schedule import with_rows
from tilewire.kernels.gemm.variants import Product, store
from tilewire.kernels.protocol import kernel, on_its_own

SEARCH_STEPS = tl.constexpr(10)


class Experts(NamedTuple):
    offsets: Any
    count: Any
    bias: Any  # [count, n], or twice as wide with a gate; or None


@triton.jit
def _expert_of(experts, row):
    """A binary search with no loop or reduction, either of which would stop the loop from being flattened."""
    expert = 0
    for step in tl.static_range(SEARCH_STEPS):
        later = expert + 2 ** (SEARCH_STEPS - 1 - step)
        start = tl.load(experts.offsets + later - 1, mask=later < experts.count, other=2**31 - 1)
        expert = tl.where(start <= row, later, expert)
    return expert


@triton.jit
def _with_its_expert(call, schedule, a, unit, SPEC):
    rows, experts = a
    return rows, _expert_of(experts, unit.row), True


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
            bias = experts.bias + (_expert_of(experts, unit.row) * len(totals) + i) * schedule.n
            at = unit.column + tl.arange(0, total.shape[1])
            total += tl.load(bias + at, mask=at < schedule.n).to(tl.float32)[None, :]
        biased += (total,)
    return (_activate(biased[0], ACTIVATION) * biased[1],) if len(totals) == 2 else biased


@triton.jit
def _store(call, schedule, c, totals, unit, complete, timed):
    """`c` is the product, the experts and the activation's name."""
    store(call, schedule, c[0], _conclude(schedule, c[1], totals, unit, c[2]), unit, complete, timed)


@kernel
def tilewire_grouped_gemm(
    a,
    b,
    up,
    bias,
    c,
    offsets,
    count: tl.int32,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """`a @ b[expert]`, or with `up` the activation of that times `a @ up[expert]`."""
    schedule = with_rows(schedule, tl.minimum(tl.load(offsets + count - 1), schedule.m))
    call, experts, weights = on_its_own(peers), Experts(offsets, count, bias), Weights(b, up, None, None)
    product = Product(c, 0)
    multiply(
        call,
        schedule,
        (a, experts),
        weights,
        (product, experts, ACTIVATION),
        SPEC,
        _with_its_expert,
        _store,
        True,
    )
