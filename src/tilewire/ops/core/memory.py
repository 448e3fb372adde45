"""How tensors lie in memory, and which of them kernels may write directly."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewire.ops.core.arguments import flatten
from tilewire.ops.op import Op

_APART, _SAME_START, _OVERLAPPING = range(3)


def is_dense(tensor: Tensor) -> bool:
    """Contiguous, 16-byte aligned, and with its values in memory as they are."""
    return (
        tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not (tensor.is_conj() or tensor.is_neg())
    )


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def aliasing(tensors: Sequence[Tensor], outs: int) -> tuple[int, ...]:
    """How each of the last `outs` tensors lies against each before it. Two storages may share one buffer."""
    extents, first_out = [_extent(tensor) for tensor in tensors], len(tensors) - outs
    return tuple(
        [
            _APART
            if start >= other_stop or other_start >= stop
            else _SAME_START
            if start == other_start
            else _OVERLAPPING
            for index, (start, stop) in enumerate(extents[first_out:], first_out)
            for other_start, other_stop in extents[:index]
        ]
    )


def is_in_place(op: Op, inputs: Sequence[Any], index: int, out: Tensor) -> bool:
    """Whether `out`, given for output `index`, is the very input that the kernels may overwrite with it."""
    if index >= len(op.in_place):
        return False
    x = inputs[op.in_place[index]]
    return is_dense(x) and x.data_ptr() == out.data_ptr() and x.shape == out.shape


def is_writable(op: Op, inputs: Sequence[Any], outs: Sequence[Tensor | None], index: int) -> bool:
    """Whether kernels may write `outs[index]` directly. Otherwise the result is copied there at the end."""
    out = outs[index]
    if out is None or not is_dense(out):
        return False
    overwritten = op.in_place[index] if is_in_place(op, inputs, index, out) else None
    others = [*(x for i, x in enumerate(flatten(op, inputs)) if i != overwritten), *outs[:index]]
    return not any(aliasing([*(x for x in others if x is not None), out], 1))
