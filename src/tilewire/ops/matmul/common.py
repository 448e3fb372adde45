"""What the fused GEMMs share: checks, the GEMM on its own, and the gradients of its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.ops.core import FLOATS, Plan, Shaped, dimension, require_dtype
from tilewire.ops.fp8 import FP8
from tilewire.ops.matmul import scaled_mm
from tilewire.ops.matmul.gemm import Gemm, precision
from tilewire.ops.matmul.operands import Operand, Scaled, allowed_scales, as_matrix
from tilewire.ops.op import Algorithm, Machine, Problem, Traffic
from tilewire.ops.transport.copy_engine import capacity
from tilewire.ops.tuning import cost_model

_FEWEST_VENDOR_SMS = 8  # cuBLAS launches clusters of this many programs


def check_operands(operation: str, a: Shaped, b: Shaped, bias: Shaped | None, column_shards: int = 1) -> None:
    if a.dtype in FP8 and a.ndim and b.ndim:
        raise ValueError(f"{operation}: the scales are missing; {allowed_scales(a.shape, b.shape)}")
    require_dtype(operation, "a", a, FLOATS)
    require_dtype(operation, "b", b, (a.dtype,))
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"{operation}: a must be (..., M, K) and b (K, N); got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if bias is not None:
        require_dtype(operation, "bias", bias, (a.dtype,))
        own, whole = (b.shape[1],), (b.shape[1] * column_shards,)
        if bias.shape not in (own, whole):
            raise ValueError(
                f"{operation}: bias must have one value for each output column, "
                f"{own if own == whole else f'{whole} or {own}'}; got {tuple(bias.shape)}"
            )


def row_dimension(operation: str, dim: int, a: Shaped, *, divisible_by: int = 1) -> int:
    if dim in (-1, a.ndim - 1):
        raise ValueError(f"{operation}: dim={dim} is K, of a with shape {tuple(a.shape)}; use an earlier one")
    return dimension(operation, dim, a, divisible_by=divisible_by)


def gemm_options(a: Shaped, has_bias: bool) -> tuple[tuple[str, Any], ...]:
    """A `Spec` stands for fp8 values, whatever type it has for their product."""
    is_fp32 = isinstance(a, Tensor) and a.dtype == torch.float32
    return (("bias", has_bias), ("precision", precision(a))) if is_fp32 else (("bias", has_bias),)


def product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """The reference for one rank's GEMM: in fp32, rounded once."""
    total = a.float() @ b.float()
    return (total if bias is None else total + bias).to(a.dtype)


def partial_products(a: Sequence[Tensor], b: Sequence[Tensor], bias: Tensor | None) -> list[Tensor]:
    return [product(*pair, bias if rank == 0 else None) for rank, pair in enumerate(zip(a, b, strict=True))]


def vendor_gemm(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)


def _only_bias(bias: Tensor | None, out: Tensor) -> None:
    out.zero_() if bias is None else out.copy_(bias)


def by_vendor(arch: str, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> tuple[Any, ...] | None:
    """A function of torch's and its tensors, if it has one for these matrices."""
    if len(b) == 0:
        return _only_bias, bias, out
    if isinstance(a, Scaled) and isinstance(b, Scaled):
        return scaled_mm.call(a, b, bias, out) if scaled_mm.takes(arch, a, b, bias, out) else None
    return vendor_gemm, a, b, bias, out


def rows_in_workspace(plan: Plan, row_size: int, like: Tensor) -> int:
    """How many one call can pass through it, which may be 0. A multiple of 16 keeps each piece aligned."""
    return capacity(plan, like) // row_size // 16 * 16


def multiply(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    """`a @ b + bias` into the dense `out`, with no communication beside it."""
    if out.numel() == 0:
        return
    a, out = as_matrix(plan, a), out.view(-1, b.shape[1])
    if (plan.algorithm.vendor_gemm or len(b) == 0) and (
        call := by_vendor(plan.hardware.arch, a, b, bias, out)
    ):
        plan.compute(*call)
    else:
        plan.call(Gemm(plan, plan.config, a[None], b, bias).alone(out[None]))


def multiply_and_communicate(plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    if plan.size == 1:
        return multiply(plan, a, b, bias, out)
    shape, traffic = plan.problem.communication.shapes[0], plan.collective.traffic
    if traffic.leaves_at_once:  # then peers may write the workspace early; and a new tensor takes time
        result = plan.empty(shape, out.dtype) if plan.in_host_memory(out) else out
    else:
        result = plan.scratch(shape, out.dtype, in_workspace=not (traffic.copies or traffic.shard_by_shard))
    multiply(plan, a, b, bias, result)
    return plan.communicate(result, out)


def vendor_can_run(machine: Machine) -> bool:
    return machine.mode != "split" or machine.hardware.sms >= _FEWEST_VENDOR_SMS


def _needs_room_for_vendor(problem: Problem, machine: Machine) -> str | None:
    if vendor_can_run(machine):
        return None
    return f"needs {_FEWEST_VENDOR_SMS} SMs for the vendor's GEMM, and a rank has {machine.hardware.sms}"


def in_turn(steps: Callable[..., None], traffic: Traffic) -> dict[str, Algorithm]:
    """A whole GEMM and a whole collective, one after the other: with the vendor's GEMM, or with ours."""
    return {
        "unfused": Algorithm(steps, traffic, cost_model.in_turn, _needs_room_for_vendor, vendor_gemm=True),
        "sequential": Algorithm(steps, traffic, cost_model.in_turn),
    }


def weight_grad(a: Tensor, grad: Tensor, matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul) -> Tensor:
    """That of `b` in `a @ b`, laid out as the transpose of a `Linear`'s weight so that no copy follows."""
    return matmul(grad.flatten(0, -2).T, a.flatten(0, -2)).T


def bias_grad(grad: Tensor) -> Tensor:
    return grad.flatten(0, -2).sum(0)
