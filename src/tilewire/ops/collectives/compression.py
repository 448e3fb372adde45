"""The form of all-reduce and reduce-scatter that sends fp8. It is lossy, so it runs only when asked for."""

import math
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.chunks import SLOTS, Message
from tilewire.kernels.compressed import tilewire_compressed_reduce
from tilewire.ops import fp8
from tilewire.ops.core import FLOATS, Plan, Shaped, register, require_dtype
from tilewire.ops.op import Algorithm, Op, Problem, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.transport.hierarchical import Hierarchy
from tilewire.ops.tuning import cost_model
from tilewire.runtime import Launch, Transfer, one_of

_GROUP_BYTES = fp8.GROUP + 4
_GROUPS_IN_BLOCK = 64

Transfers = Generator[Transfer, None, Tensor]


def _infer(plain: Op, form: Op, ranks: int, x: Shaped, *args: Any, **named: Any) -> Problem:
    options = dict(zip(form.option_names, args, strict=False)) | named
    dtype = options.pop("compress")
    fp8.require_fp8_type(plain.name, "compress", dtype)
    require_dtype(plain.name, "with compress, x", x, FLOATS)
    one_of(f"{plain.name}: with compress, op", options["op"], ("sum", "avg"))
    problem = plain.infer(ranks, x, **options)
    return problem._replace(op=form, options=(*problem.options, ("compress", dtype)))


def _steps(
    plan: Plan, x: Tensor, out: Tensor, op: str, compress: torch.dtype, dim: int | None = None
) -> None:
    """Without a `dim` it is an all-reduce."""
    fp8.require_fp8_type(plan.problem.op.name, "compress", compress, plan.hardware.arch)
    if plan.size == 1:
        return plan.copy(out, x)
    if dim is None:
        count = inner_size = cdiv(x.numel(), plan.size * fp8.GROUP) * fp8.GROUP
    else:
        count, inner_size = out.numel(), math.prod(out.shape[dim:])
    groups, group_bytes = cdiv(count, fp8.GROUP), plan.size * _GROUP_BYTES
    room = chunks.slot_bytes(plan.workspace_bytes) // SLOTS.value
    programs = max(1, min(plan.config.comm_sms, cdiv(groups, _GROUPS_IN_BLOCK), room // (4 * group_bytes)))
    longest = min(
        max(chunks.chunk_bytes(plan) // group_bytes, _GROUPS_IN_BLOCK), room // programs // group_bytes
    )
    if longest < 4:
        raise ValueError(
            f"compress: the workspace is too small for {plan.size} ranks; use a larger workspace_size"
        )
    unit = _GROUPS_IN_BLOCK if longest >= _GROUPS_IN_BLOCK else 4  # which keeps the scales aligned
    chunk = min(longest // unit, cdiv(groups, programs * unit)) * unit
    constants = chunks.constants(plan, chunks.vector(x, x.numel() if dim is None else inner_size))
    del constants["BLOCK"]
    # Without fused multiply-adds, a sum's owner and its peers make the same bits of it.
    constants |= {
        "GATHERS": dim is None,
        "OP": op,
        "RANKS": plan.size,
        "GROUPS": _GROUPS_IN_BLOCK,
        "enable_fp_fusion": False,
    }
    scratch, message = (
        plan.empty((programs, plan.size, chunk), torch.float32),
        Message(count, inner_size, chunk * fp8.GROUP),
    )
    args = (plan.dense(x), out, scratch, plan.workspace(compress), message, x.numel())
    return plan.call(Launch(tilewire_compressed_reduce, programs, args, constants))


class _Compressing(Hierarchy):
    """Only what passes between nodes is rounded."""

    def __init__(self, levels: Hierarchy, dtype: torch.dtype) -> None:
        vars(self).update(vars(levels))
        self._dtype = dtype

    def _through(self, transfer: Callable[[Tensor], Transfers], parts: Tensor) -> Transfers:
        values, scales = fp8.quantize(parts, group=fp8.GROUP, dtype=self._dtype)
        values = yield from transfer(values)
        return fp8.dequantize(values, (yield from transfer(scales)), fp8.GROUP).to(parts.dtype)

    def gather_from_nodes(self, x: Tensor) -> Transfers:
        return self._through(super().gather_from_nodes, x.view(1, x.numel()))

    def swap_with_nodes(self, x: Tensor) -> Transfers:
        return self._through(super().swap_with_nodes, x.view(self.nodes, x.numel() // self.nodes))


def _across_nodes(
    plain: Op, levels: Hierarchy, *tensors: Tensor, compress: torch.dtype, **options: Any
) -> Any:
    assert plain.multinode
    return plain.multinode(_Compressing(levels, compress), *tensors, **options)


def compressed_form(plain: Op, algorithm: str) -> Op:
    """It takes `compress` last, and has the one `algorithm`. Its gradient is not compressed."""
    only = Algorithm(_steps, plain.algorithms[algorithm].traffic, cost_model.collective, work_per_byte=2)
    op: Op = Op(
        "compressed_" + plain.schema.replace(") ->", ", ScalarType compress) ->"),
        infer=lambda *args, **named: _infer(plain, op, *args, **named),
        algorithms={algorithm: only},
        backward=plain.backward,
        multinode=partial(_across_nodes, plain),
        in_place=plain.in_place,
    )
    return register(op)
