"""Checking an operation's arguments, and bringing its tensors into the form that kernels take."""

from typing import Any

import torch

from tilewire.runtime import Launcher

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
REDUCIBLE = (*FLOATS, torch.int32, torch.int64)
REDUCTIONS = ("sum", "avg", "min", "max")


def enter(operation: str, world: Any, **tensors: Any) -> Launcher:
    """The launcher of `world`, ready for a call on the current stream with these tensors."""
    launcher = world if type(world) is Launcher else getattr(world, "_launcher", None)
    if launcher is None:
        raise TypeError(f"{operation}: world must be a tw.World, from tw.spawn or tw.init; got {type(world)}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor; got {type(tensor)}")
        if tensor.device != launcher.device.torch_device and not launcher.rehearsing:
            raise ValueError(
                f"{operation}: {name} is on {tensor.device}, but this rank runs on "
                f"{launcher.device.torch_device}; use {name}.to(world.device)"
            )
    if not launcher.rehearsing:
        launcher.begin()
        launcher.device.settle()
    return launcher


def require_dtype(operation: str, name: str, tensor: torch.Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{operation}: {name} is {tensor.dtype}; use {' or '.join(map(str, allowed))}")


def require_reduction(operation: str, x: torch.Tensor, op: str) -> None:
    require_dtype(operation, "x", x, REDUCIBLE)
    if op not in REDUCTIONS:
        raise ValueError(f"{operation}: op must be one of {', '.join(map(repr, REDUCTIONS))}; got {op!r}")


def dimension(operation: str, dim: int, tensor: torch.Tensor, *, divisible_by: int = 1) -> int:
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


def resized(shape: tuple[int, ...], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not (tensor.is_conj() or tensor.is_neg())
    )


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and 16-byte aligned: the tensor itself, or a copy."""
    return tensor if _is_dense(tensor) else tensor.detach().clone(memory_format=torch.contiguous_format)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlaps(out: torch.Tensor, other: torch.Tensor) -> bool:
    if out.untyped_storage().data_ptr() != other.untyped_storage().data_ptr():
        return False
    (start, stop), (other_start, other_stop) = _extent(out), _extent(other)
    return start < other_stop and other_start < stop


class Output:
    """An operation's result. Kernels write `target`, which is `out` itself wherever that is safe.

    `out` may be the very tensor `in_place`; any other overlap with it or `inputs` goes through a copy.
    """

    __slots__ = ("_out", "target")

    def __init__(
        self,
        launcher: Launcher,
        operation: str,
        out: torch.Tensor | None,
        shape: tuple[int, ...],
        like: torch.Tensor,
        *inputs: torch.Tensor | None,
        in_place: torch.Tensor | None = None,
    ) -> None:
        self._out = out
        if out is not None:
            if not isinstance(out, torch.Tensor):
                raise TypeError(f"{operation}: out must be a tensor; got {type(out)}")
            if (out.shape, out.dtype, out.device) != (shape, like.dtype, like.device):
                raise (ValueError if out.dtype == like.dtype else TypeError)(
                    f"{operation}: out must be {tuple(shape)}, {like.dtype}, on {like.device}; "
                    f"got {tuple(out.shape)}, {out.dtype}, on {out.device}"
                )
            if in_place is not None and in_place.data_ptr() != out.data_ptr():
                inputs = (*inputs, in_place)
            if _is_dense(out) and not any(other is not None and overlaps(out, other) for other in inputs):
                self.target = out
                return
        self.target = launcher.empty(shape, like.dtype) if out is None else like.new_empty(shape)

    def result(self) -> torch.Tensor:
        """Call it on a stream that has waited for the kernels."""
        if self._out is None or self._out is self.target:
            return self.target
        self._out.detach().copy_(self.target)
        return self._out
