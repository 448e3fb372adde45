"""Reducing one value from each rank: in fp32, in rank order.

`OP` is "sum", "avg", "min", "max" or "integer avg". The sum behind an integer average may overflow though the
average cannot, so that one adds up quotients and remainders apart.
"""

import triton
import triton.language as tl

from tilewire.language import remote


@triton.jit
def widen(x, OP: tl.constexpr, RANKS: tl.constexpr):
    if OP == "integer avg":
        x = (x // RANKS, x % RANKS)
    elif x.dtype.is_floating():
        x = x.to(tl.float32)
    return x


@triton.jit
def combine(total, x, OP: tl.constexpr):
    if OP == "min":
        total = tl.minimum(total, x, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "max":
        total = tl.maximum(total, x, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "integer avg":
        total = (total[0] + x[0], total[1] + x[1])
    else:
        total += x
    return total


@triton.jit
def conclude(total, OP: tl.constexpr, RANKS: tl.constexpr):
    if OP == "avg":
        total = tl.div_rn(total, tl.full((), RANKS, tl.float32))
    elif OP == "integer avg":  # it rounds towards zero
        quotient, remainder = total[0] + total[1] // RANKS, total[1] % RANKS
        total = quotient + ((quotient < 0) & (remainder > 0)) - ((quotient > 0) & (remainder < 0))
    return total


@triton.jit
def contributions(call, own, symmetric, RANKS: tl.constexpr):
    """Every rank's `symmetric`, but our `own`, which is read where it lies: the heap may be across PCIe.

    Call it outside a loop. `remote` reads a table, which streaming data pushes out of the L1 cache.
    """
    sources = ()
    for peer in tl.static_range(RANKS):
        sources += (own if call.me == peer else remote(symmetric, peer, call.peers),)
    return sources


@triton.jit
def reduce_ranks(call, sources, own_at, their_at, mask, OP: tl.constexpr, RANKS: tl.constexpr):
    """Reduce the `contributions`, ours at `own_at` and the others at `their_at`."""
    for peer in tl.static_range(RANKS):
        at = own_at if own_at is their_at else tl.where(call.me == peer, own_at, their_at)
        x = widen(tl.load(sources[peer] + at, mask=mask), OP, RANKS)
        total = x if peer == 0 else combine(total, x, OP)  # noqa: F821 (0 + -0.0 would lose the sign)
    return conclude(total, OP, RANKS).to(sources[0].dtype.element_ty)
