"""Joining attention over several sets of keys, by each set's log-sum-exp (LSE): in fp32, in the order given.

A set with no keys has an LSE of -inf, and its output may hold anything. FlashAttention gives +inf instead,
but also after a NaN, so such a set has no weight and yet a NaN in its output is passed on.
"""

import math

import triton
import triton.language as tl

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def weigh(lses, sink, log2_base):
    """Each set's share of the softmax, and the LSE of all. `sink` is one more natural logit."""
    logs, top = (), sink * LOG2_E
    for i in tl.static_range(len(lses)):
        logs += (tl.where(lses[i] == INF, -INF, lses[i] * log2_base),)
        top = tl.maximum(top, logs[i])
    top = tl.where(top == -INF, 0.0, top)
    terms, total = (), tl.exp2(sink * LOG2_E - top)
    for i in tl.static_range(len(lses)):
        terms += (tl.exp2(logs[i] - top),)
        total += terms[i]
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    weights = ()
    for i in tl.static_range(len(lses)):
        weights += (terms[i] / total,)
    return weights, tl.where(empty, -INF, (top + tl.log2(total)) / log2_base)


@triton.jit
def blend(outputs, lses, weights):
    """Each output is a vector or a matrix, with an LSE for each index of its first dimension."""
    total = tl.zeros(outputs[0].shape, tl.float32)
    for i in tl.static_range(len(outputs)):
        weight, empty = weights[i], lses[i] == -INF
        if len(total.shape) == 2:
            weight, empty = weight[:, None], empty[:, None]
        total += weight * tl.where(empty, 0.0, outputs[i].to(tl.float32))
    return total
