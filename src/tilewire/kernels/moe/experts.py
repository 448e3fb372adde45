"""The grouped GEMM: each tile's rows belong to one expert, as the experts' rows are aligned to tiles."""

import triton
import triton.language as tl

from tilewire.kernels.gemm.mainloop import Weights, multiply
from tilewire.kernels.gemm.schedule import with_rows
from tilewire.kernels.gemm.variants import Product, store
from tilewire.kernels.protocol import kernel, on_its_own

SEARCH_STEPS = tl.constexpr(10)


@triton.jit
def _with_its_expert(call, schedule, a, unit, SPEC):
    """A binary search with no loop or reduction, either of which would stop the loop from being flattened."""
    rows, offsets, experts = a
    expert = 0
    for step in tl.static_range(SEARCH_STEPS):
        later = expert + 2 ** (SEARCH_STEPS - 1 - step)
        start = tl.load(offsets + later - 1, mask=later < experts, other=2**31 - 1)
        expert = tl.where(start <= unit.row, later, expert)
    return rows, expert, True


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
def _gate_and_store(call, schedule, c, totals, unit, complete, timed):
    """`c` is the product and the activation's name."""
    store(call, schedule, c[0], (_activate(totals[0], c[1]) * totals[1],), unit, complete, timed)


@kernel
def tilewire_grouped_gemm(
    a,
    b,
    up,
    c,
    offsets,
    experts: tl.int32,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """`a @ b[expert]`, or with `up` the activation of that times `a @ up[expert]`."""
    schedule = with_rows(schedule, tl.minimum(tl.load(offsets + experts - 1), schedule.m))
    call, rows = on_its_own(peers), (a, offsets, experts)
    weights, product = Weights(b, up, None, None), Product(c, 0)
    if up is None:
        multiply(call, schedule, rows, weights, product, SPEC, _with_its_expert, store, True)
    else:
        multiply(
            call,
            schedule,
            rows,
            weights,
            (product, ACTIVATION),
            SPEC,
            _with_its_expert,
            _gate_and_store,
            True,
        )
