"""All-reduce, residual add and RMSNorm."""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from tilewire.kernels.chunks import SLOTS
from tilewire.kernels.rms_norm import tilewire_fused_all_reduce_rms_norm
from tilewire.ops import _all_reduce as all_reduce
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import FLOATS, Output, dense, enter, require_dtype
from tilewire.ops._config import Config
from tilewire.ops._plan import Plan, plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import GREETING_ONLY, complete
from tilewire.runtime import NOT_SYMMETRIC, Launch, Launcher, World

_NAME = "all_reduce_rms_norm"
_LONGEST_ROW = 1 << 16  # a row is normalised in registers


def all_reduce_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    world: World,
    *,
    eps: float = 1e-6,
    out: tuple[torch.Tensor | None, torch.Tensor | None] | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """`(rms_norm(h) * weight, h)` for `h = all_reduce(x) + residual`, in one kernel.

    `x`, `residual` and both results are (..., H) and of one type; `weight` is (H,), of any float type. The
    norm is computed in fp32. `out` is a pair, and may be `(x, residual)`. The algorithms are "one_shot" and
    "two_shot". With `async_op` it returns a `Work`.
    """
    launcher = enter(_NAME, world, x=x, residual=residual, weight=weight)
    check(launcher, x, residual, weight, out)
    problem = Problem(_NAME, x.dtype, (x.shape,), (("weight", weight.dtype), ("eps", float(eps))))
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: all_reduce_rms_norm(y, y, weight, w, eps=eps, algorithm=algorithm, config=config),
    )
    x, residual, weight = dense(x), dense(residual), dense(weight)
    normed_out, residual_out = out or (None, None)
    normed = Output(launcher, _NAME, normed_out, x.shape, x, residual, weight, in_place=x)
    added = Output(launcher, _NAME, residual_out, x.shape, x, x, weight, normed.target, in_place=residual)
    tensors = (x, residual, weight, normed.target, added.target)
    work = [[_launch(launcher, plan, tensors, float(eps))]] if x.numel() else GREETING_ONLY
    return complete(launcher, plan, work, async_op, normed, added)


def reference(
    xs: Sequence[torch.Tensor], residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """What a rank gets, from all ranks' `x` and its own residual and weight."""
    added = all_reduce.reference(xs) + residual
    wide = added.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()
    return normed.to(added.dtype), added


def check(
    launcher: Launcher, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, out: Any
) -> None:
    require_dtype(_NAME, "x", x, FLOATS)
    require_dtype(_NAME, "residual", residual, (x.dtype,))
    require_dtype(_NAME, "weight", weight, FLOATS)
    if x.ndim == 0 or residual.shape != x.shape or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"{_NAME}: x and residual must be (..., H) and weight (H,); "
            f"got {tuple(x.shape)}, {tuple(residual.shape)} and {tuple(weight.shape)}"
        )
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"{_NAME}: out must be a pair (normed, new residual); got {type(out)}")
    longest = min(_LONGEST_ROW, rounds.slot_bytes(launcher) // SLOTS.value // x.element_size())
    if x.shape[-1] > longest:
        raise ValueError(
            f"{_NAME}: H is {x.shape[-1]:,}, and this world serves rows of up to {longest:,} (a larger "
            f"workspace_size raises that to {_LONGEST_ROW:,}); use tw.all_reduce and torch's rms_norm"
        )


def _launch(launcher: Launcher, plan: Plan, tensors: tuple[torch.Tensor, ...], eps: float) -> Launch:
    x, normed = tensors[0], tensors[3]
    hidden, one_shot = x.shape[-1], plan.algorithm == "one_shot"
    programs, span = rounds.deal(launcher, x.numel(), x.element_size(), plan.tuning.comm_sms, hidden)
    # Peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if x.data_ptr() == normed.data_ptr() else launcher.offset_of(x)
    args = (*tensors, launcher.workspace(x.dtype), x.numel(), hidden, span, x_offset, eps)
    constants = {"SHOTS": 1 if one_shot else 2, "RANKS": launcher.size, "ROW": triton.next_power_of_2(hidden)}
    constants |= rounds.constants(launcher, rounds.vector(x, hidden))
    return Launch(tilewire_fused_all_reduce_rms_norm, programs, args, constants)
