"""Checks that all operations share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.op import Op, Problem, Spec

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

Shaped = Tensor | Spec
Outs = Sequence[Tensor | None] | None  # the tensors that the user gave for the outputs


def require_dtype(operation: str, name: str, tensor: Shaped, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{operation}: {name} is {tensor.dtype}; use {' or '.join(map(str, allowed))}")


def dimension(operation: str, dim: int, tensor: Shaped, *, divisible_by: int = 1) -> int:
    """`dim`, counted from the front."""
    if not isinstance(dim, int):
        raise TypeError(f"{operation}: dim must be an integer; got {dim!r}")
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"{operation}: a tensor of shape {tuple(tensor.shape)} has no dimension {dim}")
    if tensor.shape[dim] % divisible_by:
        raise ValueError(
            f"{operation}: dimension {dim} of shape {tuple(tensor.shape)} does not divide among "
            f"{divisible_by} ranks; pad it to a multiple of {divisible_by}"
        )
    return dim % tensor.ndim


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def same_as(tensor: Shaped) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype)


def flatten(op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
    if not op.takes_lists:
        return inputs
    return [item for value in inputs for item in (value if type(value) is list else [value])]


def map_inputs(op: Op, function: Callable[[Tensor], Any], inputs: Sequence[Any]) -> list[Any]:
    def one(value: Any) -> Any:
        return function(value) if isinstance(value, Tensor) else value

    return [[*map(one, value)] if op.takes_lists and type(value) is list else one(value) for value in inputs]


def _named(op: Op, inputs: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for name, value in zip(op.input_names, inputs, strict=True):
        if name in op.list_names:
            yield from ((name, item) for item in value)
        elif value is not None or name not in op.optional:
            yield name, value


def require_tensors(op: Op, inputs: Sequence[Any], device: torch.device | None = None) -> None:
    for name, tensor in _named(op, inputs):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op.name}: {name} must be a tensor; got {type(tensor)}")
        if device is not None and tensor.device != device:
            raise ValueError(
                f"{op.name}: {name} is on {tensor.device}, but this rank runs on {device}; "
                f"use {name}.to(world.device)"
            )
        if tensor.layout is not torch.strided:
            raise TypeError(f"{op.name}: {name} has layout {tensor.layout}; use {name}.to_dense()")


def require_out(operation: str, out: Any, spec: Shaped, device: torch.device) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"{operation}: out must be a tensor; got {type(out)}")
    if (out.shape, out.dtype, out.device) != (spec.shape, spec.dtype, device):
        raise (ValueError if out.dtype == spec.dtype else TypeError)(
            f"{operation}: out must be {tuple(spec.shape)}, {spec.dtype}, on {device}; "
            f"got {tuple(out.shape)}, {out.dtype}, on {out.device}"
        )
    if (
        any(stride == 0 and length > 1 for length, stride in zip(out.shape, out.stride(), strict=True))
        and out.numel()
    ):
        raise ValueError(
            f"{operation}: out is an expanded tensor, whose elements share memory; use out.contiguous()"
        )


def require_outs(problem: Problem, outs: Outs, device: torch.device) -> list[Tensor | None]:
    """One for each output."""
    checked = [*(outs or [None] * len(problem.outputs))]
    for out, spec in zip(checked, problem.outputs, strict=True):
        if out is not None:
            require_out(problem.op.name, out, spec, device)
    starts = [out.data_ptr() for out in checked if out is not None and out.numel()]
    if len(set(starts)) < len(starts):
        raise ValueError(
            f"{problem.op.name}: two tensors of out are the same memory; give each result its own"
        )
    return checked
