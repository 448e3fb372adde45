"""One rank's GEMM, with no communication: for clusters, for batch-invariant layers and for benchmarks."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from tilewire.ops.config import Config
from tilewire.ops.core import Shaped
from tilewire.ops.core.eager import run
from tilewire.ops.matmul import common
from tilewire.ops.matmul.gemm import precision
from tilewire.ops.op import LOCAL, GemmShape, Op, Problem, Spec
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.runtime import World


def local_matmul(
    a: Tensor,
    b: Tensor,
    world: World,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    algorithm: str = "sequential",
    config: Config | None = None,
) -> Tensor:
    """`a @ b + bias`, by our GEMM. It records nothing for autograd. A node's ranks all call it."""
    result: Tensor = run(OP, world.node, (a, b, bias), (), None if out is None else (out,), algorithm, config)
    return result


def infer(ranks: int, a: Shaped, b: Shaped, bias: Shaped | None) -> Problem:
    common.check_operands("matmul", a, b, bias)
    (k, n), options = b.shape, common.gemm_options(a, bias is not None)
    shape = GemmShape(1, math.prod(a.shape[:-1]), n, k)
    return Problem(OP, a.dtype, (a.shape, b.shape), options, (Spec((*a.shape[:-1], n), a.dtype),), gemm=shape)


def multiply_in_cluster(levels: Hierarchy, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if levels.config.batch_invariant:
        local_matmul(a, b, levels.node, bias=bias, out=out, config=Config(batch_invariant=True))
    elif out.numel():
        result = out if out.is_contiguous() else out.new_empty(out.shape)
        common.vendor_gemm(a.flatten(0, -2), b, bias, result.view(-1, b.shape[1]))
        out.copy_(result)


def multiply_then(
    levels: Hierarchy, a: Tensor, b: Tensor, bias: Tensor | None, collective: Callable[[Tensor], Stages]
) -> Stages:
    result = a.new_empty(*a.shape[:-1], b.shape[1])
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
