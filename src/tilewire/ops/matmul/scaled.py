"""The fp8 form of a fused GEMM: the same algorithms, on operands that have scales."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.core import FLOATS, Shaped, register
from tilewire.ops.fp8 import FP8, GROUP, require_fp8_type
from tilewire.ops.matmul.operands import Scaled, allowed_scales, are_by_block
from tilewire.ops.op import Op, Problem, Spec, cdiv

_SCALED: dict[str, Op] = {}  # by the plain form's name


def scaled_call(
    plain: Op,
    inputs: Any,
    options: Any,
    a_scale: Any,
    b_scale: Any,
    out_dtype: Any,
    fast_accum: bool,
    out: Any,
) -> tuple[Op, Any, Any]:
    """The operation, inputs and options of a call that has scales or an `out_dtype`."""
    name, a, b, scales = plain.name, inputs[0], _as_list(inputs[1])[0], [a_scale, *_as_list(b_scale)]
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim and b.ndim):
        return plain, inputs, options  # which says what is wrong
    if a.dtype not in FP8:
        if any(scale is not None for scale in scales) or out_dtype != a.dtype:
            raise TypeError(f"{name}: scales and out_dtype are for fp8, but a is {a.dtype}; see tw.quantize")
        return plain, inputs, options
    if any(scale is None for scale in scales):
        raise ValueError(f"{name}: a scale is missing; {allowed_scales(a.shape, b.shape)}")
    out_dtype = out_dtype or (out.dtype if isinstance(out, Tensor) else torch.bfloat16)
    return _SCALED[name], (*inputs, a_scale, b_scale), (*options, out_dtype, bool(fast_accum))


def _as_list(value: Any) -> list[Any]:
    """All-gather + GEMM takes several weights."""
    return value if type(value) is list else [value]


def _like(value: Any, items: list[Any]) -> Any:
    return items if type(value) is list else items[0]


def _infer(
    plain: Op,
    ranks: int,
    a: Shaped,
    b: Any,
    bias: Any,
    a_scale: Shaped,
    b_scale: Any,
    *args: Any,
    **named: Any,
) -> Problem:
    name, op = plain.name, _SCALED[plain.name]
    options = dict(zip(op.option_names, args, strict=False)) | named
    out_dtype, fast_accum = options.pop("out_dtype"), options.pop("fast_accum")
    for weight in _as_list(b):
        require_fp8_type(name, "b", weight.dtype)
    if out_dtype not in FLOATS:
        raise TypeError(f"{name}: out_dtype is {out_dtype}; use {' or '.join(map(str, FLOATS))}")
    rows, *weights = (Spec(tuple(x.shape), out_dtype) for x in (a, *_as_list(b)))
    problem = plain.infer(ranks, rows, _like(b, weights), bias, **options)
    pairs = zip(weights, _as_list(b_scale), strict=True)
    by_block = True in [are_by_block(name, a.shape, weight.shape, a_scale, scale) for weight, scale in pairs]
    if plain.communicates_first:  # it is `a` that travels, and may be returned with its scales
        collective = problem.communication.op.infer(ranks, a, problem.option("dim"))
        (whole,), outputs = collective.outputs, problem.outputs[: len(weights)]
        scales = Spec((*whole.shape[:-1], _groups(a, by_block)), torch.float32)
        returned = (whole, scales) if len(outputs) < len(problem.outputs) else ()
        problem = problem._replace(collective=collective, outputs=(*outputs, *returned))
    types = ("b_dtypes", tuple(weight.dtype for weight in _as_list(b))), ("out_dtype", out_dtype)
    return problem._replace(
        op=op,
        dtype=a.dtype,
        options=(*problem.options, *types, ("fast_accum", fast_accum), ("by_block", by_block)),
    )


def _groups(a: Shaped, by_block: bool) -> int:
    return cdiv(a.shape[-1], GROUP) if by_block else 1


def _spread(scale: Tensor, *shape: int) -> Tensor:
    return (scale.view(()) if scale.numel() == 1 else scale).expand(shape)


def with_scales(
    name: str, a: Tensor, b: list[Tensor], a_scale: Tensor, b_scale: list[Tensor], fast_accum: bool
) -> tuple[Scaled, list[Scaled]]:
    weights = []
    for weight, scale in zip(b, b_scale, strict=True):
        by_block = are_by_block(name, a.shape, weight.shape, a_scale, scale)
        weights.append(
            Scaled(weight, scale if by_block else _spread(scale, 1, weight.shape[1]), by_block, fast_accum)
        )
    by_block = any(weight.by_block for weight in weights)
    return Scaled(a, _spread(a_scale, *a.shape[:-1], _groups(a, by_block)), by_block, fast_accum), weights


def _on_scaled_operands(
    name: str,
    steps: Callable[..., Any],
    where: Any,
    a: Tensor,
    b: Any,
    bias: Any,
    a_scale: Tensor,
    b_scale: Any,
    *outputs: Tensor,
    out_dtype: torch.dtype,
    fast_accum: bool,
    **options: Any,
) -> Any:
    """The plain form's `steps`. `where` is what they take first: a plan, or a cluster's levels."""
    rows, weights = with_scales(name, a, _as_list(b), a_scale, _as_list(b_scale), fast_accum)
    return steps(where, rows, _like(b, weights), bias, *outputs, **options)


def _inputs_like(problem: Problem, a: Tensor, inputs: Sequence[Any]) -> list[Any]:
    _, b, bias, _, b_scale = inputs
    return [
        a,
        b,
        bias,
        torch.empty(
            *a.shape[:-1], _groups(a, problem.option("by_block")), dtype=torch.float32, device="meta"
        ),
        b_scale,
    ]


def add_scaled_form(plain: Op) -> None:
    """It takes `a_scale` and `b_scale` after `plain`'s tensors, and `out_dtype` and `fast_accum` last."""
    assert plain.degenerate
    scales, wrapped = (
        f"Tensor a_scale, Tensor{'[]' * plain.takes_lists} b_scale",
        partial(partial, _on_scaled_operands, plain.name),
    )
    schema = plain.schema.replace(" bias", f" bias, {scales}")
    op = Op(
        "scaled_" + schema.replace(") ->", ", ScalarType out_dtype, bool fast_accum) ->"),
        infer=partial(_infer, plain),
        reference=plain.reference,
        algorithms={
            name: dataclasses.replace(algorithm, steps=wrapped(algorithm.steps))
            for name, algorithm in plain.algorithms.items()
        },
        degenerate=wrapped(plain.degenerate),
        multinode=plain.multinode and wrapped(plain.multinode),
        inputs_like=_inputs_like,
        communicates_first=plain.communicates_first,
        extra_result=plain.extra_result,
    )
    _SCALED[plain.name] = register(op)
