"""One rank's GEMM, with no communication: for clusters, for batch-invariant layers and for benchmarks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.config import Config
from tilewire.ops.core import Shaped
from tilewire.ops.core.eager import run
from tilewire.ops.matmul import common
from tilewire.ops.matmul.gemm import precision
from tilewire.ops.matmul.operands import Operand, Scaled, flatten_rows, values_of
from tilewire.ops.matmul.scaled import add_scaled_form, scaled_call
from tilewire.ops.op import LOCAL, GemmShape, Op, Problem, Spec
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.runtime import World


def local_matmul(
    a: Tensor,
    b: Tensor,
    world: World,
    *,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    out: Tensor | None = None,
    algorithm: str = "sequential",
    config: Config | None = None,
) -> Tensor:
    """`a @ b + bias`, by our GEMM. It records nothing for autograd. A node's ranks all call it."""
    op, inputs, options = OP, (a, b, bias), ()
    if a_scale is not None or b_scale is not None or out_dtype is not None:
        op, inputs, options = scaled_call(OP, inputs, options, a_scale, b_scale, out_dtype, fast_accum, out)
    result: Tensor = run(op, world.node, inputs, options, None if out is None else (out,), algorithm, config)
    return result


def infer(ranks: int, a: Shaped, b: Shaped, bias: Shaped | None) -> Problem:
    common.check_operands("matmul", a, b, bias)
    (k, n), options = b.shape, common.gemm_options(a, bias is not None)
    shape = GemmShape(1, math.prod(a.shape[:-1]), n, k)
    return Problem(OP, a.dtype, (a.shape, b.shape), options, (Spec((*a.shape[:-1], n), a.dtype),), gemm=shape)


def multiply_in_cluster(levels: Hierarchy, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    if out.numel() == 0:
        return
    result, invariant = (
        out if out.is_contiguous() else out.new_empty(out.shape),
        levels.config.batch_invariant,
    )
    a, product = flatten_rows(a), result.view(-1, b.shape[1])
    if not invariant and (call := common.by_vendor(levels.node._launcher.hardware.arch, a, b, bias, product)):
        call[0](*call[1:])
    else:
        how: dict[str, Any] = {"bias": bias, "out": product, "config": Config(batch_invariant=invariant)}
        if isinstance(a, Scaled) and isinstance(b, Scaled):
            how |= {"a_scale": a.scale, "b_scale": b.scale, "fast_accum": b.fast_accum}
        local_matmul(values_of(a), values_of(b), levels.node, **how)
    out.copy_(result)


def multiply_then(
    levels: Hierarchy,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    collective: Callable[[Tensor], Stages],
    like: Tensor,
) -> Stages:
    result = like.new_empty(*a.shape[:-1], b.shape[1])
    yield partial(multiply_in_cluster, levels, a, b, bias, result)
    yield from collective(result)


# It is not registered, as it is no torch operator and no collective.
OP = Op(
    "matmul(Tensor a, Tensor b, Tensor? bias) -> Tensor",
    function=local_matmul,
    infer=infer,
    reference=common.product,
    algorithms=common.in_turn(common.multiply, LOCAL),
    degenerate=common.multiply,
    settings=precision,
    samples=lambda ranks: [{"a": (70, 40), "b": (40, 72)}],
)
add_scaled_form(OP)
