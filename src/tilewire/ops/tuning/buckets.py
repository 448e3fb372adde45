"""Token counts in buckets. Calls in one bucket run alike, so a few kernels serve every count."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewire.ops.op import Problem, cdiv

_STEP, _STEPS_PER_DOUBLING = 16, 16


def bucket(count: int) -> int:
    """The largest count in `count`'s bucket. Above 128, no bucket holds the edge of a tile until 2,048."""
    if count <= _STEP:
        return 1 << (count - 1).bit_length() if count else 0
    step = _STEP if count <= 128 else max(64, (1 << (count - 1).bit_length() - 1) // _STEPS_PER_DOUBLING)
    return cdiv(count, step) * step


def buckets(largest: int) -> Iterator[tuple[int, int]]:
    """The least and the largest count of each."""
    least = 1
    while least <= largest:
        yield least, bucket(least)
        least = bucket(least) + 1


def _token_dims(problem: Problem) -> slice:
    if problem.token_dim is None or not problem.shapes[0]:
        return slice(0, 0)
    return slice(problem.token_dim, max(len(problem.shapes[0]) - 1, 1))


def count_tokens(problem: Problem) -> int:
    return math.prod(problem.shapes[0][_token_dims(problem)]) // problem.token_multiple


def shape_for(problem: Problem, count: int) -> tuple[int, ...]:
    """That of the first input, with `count` in place of `count_tokens`."""
    shape, dims = problem.shapes[0], _token_dims(problem)
    if dims.stop == 0:
        return tuple(shape)
    ones = (1,) * (dims.stop - dims.start - 1)
    return *shape[: dims.start], count * problem.token_multiple, *ones, *shape[dims.stop :]


def family(problem: Problem) -> tuple[Any, ...]:
    """What all calls have in common that differ only in their token count."""
    return problem.op, problem.dtype, shape_for(problem, 0), problem.shapes[1:], problem.options


def inputs_for(problem: Problem, inputs: Sequence[Any], count: int) -> list[Any]:
    """`inputs`, with meta tensors of another token count."""
    shape, first = shape_for(problem, count), inputs[0]
    blank = torch.empty(shape, dtype=first.dtype, device="meta")
    if first.ndim > 1 and first.stride(-1) != 1:
        blank = blank.mT.contiguous().mT
    if problem.op.inputs_like:
        return problem.op.inputs_like(problem, blank, inputs)
    return [blank] * problem.op.token_inputs + [*inputs[problem.op.token_inputs :]]
