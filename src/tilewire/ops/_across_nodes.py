"""The operations in a world of several nodes. Each takes the arguments of its one-node namesake."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.ops import _all_reduce_rms_norm as rms_norm
from tilewire.ops._algorithms import ALGORITHMS, ONE_AFTER_THE_OTHER
from tilewire.ops._all_gather_matmul import one_for_each
from tilewire.ops._arguments import Output, dimension, enter, require_reduction, resized
from tilewire.ops._config import Config
from tilewire.ops._gemm import check_operands, given, row_dimension, vendor
from tilewire.ops._hierarchy import Hierarchy, Legs, by_rank, interleave
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import cdiv
from tilewire.ops._work import Work
from tilewire.runtime import Cluster, one_of, whole_number

HIERARCHICAL = "hierarchical"

_SMALLEST_CHUNK_BYTES = 4 << 20  # below this, a transfer's latency outweighs what overlap hides
_MOST_CHUNKS = 8


class _Call:
    """What all operations share: their common arguments, agreement between nodes, and `async_op`."""

    def __init__(
        self,
        operation: str,
        world: Cluster,
        inputs: dict[str, Any],
        *,
        algorithm: str = "auto",
        config: Config | None = None,
        async_op: bool = False,
    ) -> None:
        self._launcher = enter(operation, world, **inputs)
        one_of(f"{operation}: algorithm", algorithm, ("auto", HIERARCHICAL, *ALGORITHMS[operation]))
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"{operation}: config must be a tw.Config; got {config!r}")
        if async_op and "matmul" in operation:
            raise TypeError(f"{operation} takes no async_op; only collectives do")
        self._operation, self._world, self._inputs = operation, world, list(inputs.values())
        self._algorithm, self._config, self._async_op = algorithm, config, async_op
        self.levels = Hierarchy(world, algorithm, config)

    def output(self, out: Any, shape: Any, *, in_place: Tensor | None = None) -> Output:
        others = [x for x in self._inputs if x is not in_place]
        return Output(
            self._launcher, self._operation, out, tuple(shape), self._inputs[0], *others, in_place=in_place
        )

    def chunks(self, rows: int, message: Tensor) -> list[slice]:
        """The rows to multiply at a time, given all that the collective will hold."""
        config, count = self._config, min(max(1, message.nbytes // _SMALLEST_CHUNK_BYTES), _MOST_CHUNKS)
        if self._algorithm in ONE_AFTER_THE_OTHER or rows == 0:
            return [slice(rows)]
        if config and config.block_m:
            length = config.block_m * (config.group_m or 1)
        else:
            length = cdiv(rows, count * 16) * 16
        return [slice(start, start + length) for start in range(0, rows, length)]

    def run(self, chunks: Iterable[Legs], *outputs: Output, **options: Any) -> Any:
        launcher, inputs = self._launcher, self._inputs
        options |= given(config=self._config) | {"algorithm": self._algorithm}
        problem = Problem(
            self._operation, inputs[0].dtype, tuple(x.shape for x in inputs), (*options.items(),)
        )
        self._world._announce(str(problem))
        with launcher.aside() if self._async_op else nullcontext() as stream:
            interleave(self._world._network, chunks)
        algorithm = "unfused" if self._algorithm in ONE_AFTER_THE_OTHER else HIERARCHICAL
        launcher.last_plan = dataclasses.replace(launcher.last_plan, problem=problem, algorithm=algorithm)
        if stream is not None:
            return Work(launcher, stream.record_event(), outputs, inputs)
        results = tuple(output.result() for output in outputs)
        return results if len(results) > 1 else results[0]


def all_reduce(x: Tensor, world: Cluster, *, op: str = "sum", out: Any = None, **how: Any) -> Any:
    call = _Call("all_reduce", world, {"x": x}, **how)
    require_reduction("all_reduce", x, op)
    output = call.output(out, x.shape, in_place=x)
    return call.run([call.levels.all_reduce(x, output.target, op)], output, op=op)


def reduce_scatter(
    x: Tensor, world: Cluster, *, dim: int = 0, op: str = "sum", out: Any = None, **how: Any
) -> Any:
    call = _Call("reduce_scatter", world, {"x": x}, **how)
    require_reduction("reduce_scatter", x, op)
    dim = dimension("reduce_scatter", dim, x, divisible_by=world.size)
    slices = by_rank(x, dim, world.size)
    output = call.output(out, slices.shape[1:])
    return call.run([call.levels.reduce_scatter(slices, output.target, op)], output, dim=dim, op=op)


def all_gather(x: Tensor, world: Cluster, *, dim: int = 0, out: Any = None, **how: Any) -> Any:
    call = _Call("all_gather", world, {"x": x}, **how)
    x = torch.atleast_1d(x)
    dim = dimension("all_gather", dim, x)
    output = call.output(out, resized(x.shape, dim, x.shape[dim] * world.size))
    return call.run([call.levels.all_gather(x, by_rank(output.target, dim, world.size))], output, dim=dim)


def all_to_all(x: Tensor, world: Cluster, *, out: Any = None, **how: Any) -> Any:
    call = _Call("all_to_all", world, {"x": x}, **how)
    dimension("all_to_all", 0, x, divisible_by=world.size)
    output = call.output(out, x.shape, in_place=x)
    return call.run([call.levels.all_to_all(by_rank(x, 0, world.size), output.target)], output)


def broadcast(x: Tensor, world: Cluster, *, src: int = 0, out: Any = None, **how: Any) -> Any:
    call = _Call("broadcast", world, {"x": x}, **how)
    src = whole_number("broadcast: src", src, 0, world.size - 1)
    output = call.output(out, x.shape, in_place=x)
    return call.run([call.levels.broadcast(x, output.target, src)], output, src=src)


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    world: Cluster,
    *,
    eps: float = 1e-6,
    out: Any = None,
    **how: Any,
) -> Any:
    call = _Call("all_reduce_rms_norm", world, {"x": x, "residual": residual, "weight": weight}, **how)
    rms_norm.check(world._launcher, x, residual, weight, out)
    outputs = [call.output(given_out, x.shape) for given_out in out or (None, None)]

    def legs() -> Legs:
        total = x.new_empty(x.shape)
        yield from call.levels.all_reduce(x, total, "sum")
        for output, result in zip(outputs, rms_norm.reference([total], residual, weight, eps), strict=True):
            output.target.copy_(result)

    return call.run([legs()], *outputs, eps=float(eps))


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    product = out if out.is_contiguous() else out.new_empty(out.shape)
    vendor(a, b, bias, product)
    out.copy_(product)


def _multiply_then(a: Tensor, b: Tensor, bias: Tensor | None, collective: Callable[[Tensor], Legs]) -> Legs:
    product = a.new_empty(*a.shape[:-1], b.shape[1])
    yield partial(_multiply, a, b, bias, product)
    yield from collective(product)


def _rows(tensor: Tensor, dim: int, ranks: int) -> Tensor:
    """As [batches, ranks, rows, columns], for a tensor whose dimension `dim` is split among `ranks`."""
    batches, rows = math.prod(tensor.shape[:dim]), math.prod(tensor.shape[dim:-1]) // ranks
    return tensor.reshape(batches, ranks, rows, tensor.shape[-1])


def matmul_all_reduce(
    a: Tensor, b: Tensor, world: Cluster, *, bias: Any = None, out: Any = None, **how: Any
) -> Any:
    call = _Call("matmul_all_reduce", world, {"a": a, "b": b, **given(bias=bias)}, **how)
    check_operands("matmul_all_reduce", a, b, bias)
    output, bias = call.output(out, (*a.shape[:-1], b.shape[1])), bias if world.rank == 0 else None
    a, result = a.flatten(0, -2), output.target.flatten(0, -2)
    chunks = (
        _multiply_then(a[rows], b, bias, partial(call.levels.all_reduce, out=result[rows], op="sum"))
        for rows in call.chunks(len(a), result)
    )
    return call.run(chunks, output)


def matmul_reduce_scatter(
    a: Tensor, b: Tensor, world: Cluster, *, dim: int = -2, bias: Any = None, out: Any = None, **how: Any
) -> Any:
    call = _Call("matmul_reduce_scatter", world, {"a": a, "b": b, **given(bias=bias)}, **how)
    check_operands("matmul_reduce_scatter", a, b, bias)
    dim = row_dimension("matmul_reduce_scatter", dim, a, divisible_by=world.size)
    output = call.output(out, resized((*a.shape[:-1], b.shape[1]), dim, a.shape[dim] // world.size))
    slices, result = _rows(a, dim, world.size).movedim(1, 0), _rows(output.target, dim, 1)[:, 0]
    bias = bias if world.rank == 0 else None
    chunks = (
        _multiply_then(
            slices[:, :, rows], b, bias, partial(call.levels.reduce_scatter, out=result[:, rows], op="sum")
        )
        for rows in call.chunks(result.shape[1], result.expand(world.size, *result.shape))
    )
    return call.run(chunks, output, dim=dim)


def matmul_all_gather(
    a: Tensor, b: Tensor, world: Cluster, *, bias: Any = None, out: Any = None, **how: Any
) -> Any:
    call = _Call("matmul_all_gather", world, {"a": a, "b": b, **given(bias=bias)}, **how)
    check_operands("matmul_all_gather", a, b, bias, column_shards=world.size)
    if bias is not None and len(bias) != b.shape[1]:
        bias = by_rank(bias, 0, world.size)[world.rank]
    output = call.output(out, (*a.shape[:-1], world.size * b.shape[1]))
    a, slices = a.flatten(0, -2), by_rank(output.target.flatten(0, -2), 1, world.size)
    chunks = (
        _multiply_then(a[rows], b, bias, partial(call.levels.all_gather, slices=slices[:, rows]))
        for rows in call.chunks(len(a), slices)
    )
    return call.run(chunks, output)


def all_gather_matmul(
    a: Tensor,
    b: Any,
    world: Cluster,
    *,
    dim: int = -2,
    return_gathered: bool = False,
    bias: Any = None,
    out: Any = None,
    **how: Any,
) -> Any:
    weights, biases, outs = (one_for_each(b, *pair) for pair in (("b", b), ("bias", bias), ("out", out)))
    inputs = {"a": a} | {f"b[{i}]": weight for i, weight in enumerate(weights)}
    inputs |= given(**{f"bias[{i}]": offset for i, offset in enumerate(biases)})
    call = _Call("all_gather_matmul", world, inputs, **how)
    for weight, offset in zip(weights, biases, strict=True):
        check_operands("all_gather_matmul", a, weight, offset)
    dim = row_dimension("all_gather_matmul", dim, a)
    gathered = a.new_empty(resized(a.shape, dim, a.shape[dim] * world.size))
    outputs = [call.output(o, (*gathered.shape[:-1], w.shape[1])) for o, w in zip(outs, weights, strict=True)]
    own, whole = _rows(a, dim, 1)[:, 0], _rows(gathered, dim, world.size)

    def multiply(rows: slice) -> None:
        chunk = whole[:, :, rows].contiguous()
        for weight, offset, output in zip(weights, biases, outputs, strict=True):
            _multiply(chunk, weight, offset, _rows(output.target, dim, world.size)[:, :, rows])

    def legs(rows: slice) -> Legs:
        yield from call.levels.all_gather(own[:, rows], whole[:, :, rows].movedim(1, 0))
        yield partial(multiply, rows)

    result = call.run(map(legs, call.chunks(own.shape[1], whole)), *outputs, dim=dim)
    if isinstance(b, list | tuple):
        result = list(result) if len(outputs) > 1 else [result]
    return (result, gathered) if return_gathered else result
