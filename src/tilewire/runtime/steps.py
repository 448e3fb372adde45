"""What an operation asks of the device, as data, so that all of it is loaded before any of it starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(slots=True)
class Launch:
    """`kernel[(programs,)](*args, peers, launch_token, **constants)`.

    Stream 0 is the current one. Side streams start after the work queued before the operation, and the
    current stream waits for them at the end.

    A `dependent` launch runs beside the one before it, its primary. With programmatic dependent launch (PDL)
    it starts once every program of the primary is resident, and takes the registers left on each SM.
    Elsewhere it is put on side stream 1. Either way the next launch comes after both. The primary must never
    wait for its dependent.
    """

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    constants: dict[str, Any]
    stream: int = 0
    dependent: bool = False
    primary: bool = False
    holds_back_copies: bool = False  # until its peers' copies are done

    @property
    def beside_gemm(self) -> bool:
        return self.dependent or self.primary or self.stream != 0


@dataclass(slots=True)
class Copy:
    """A copy by a copy engine, of rows that are each contiguous."""

    dst: torch.Tensor
    src: torch.Tensor
    stream: int


@dataclass(slots=True)
class Wait:
    """`stream` waits for what the steps so far have put on stream `other`."""

    stream: int
    other: int


Step = Launch | Copy | Wait

# A step that is ready to queue, given a call's tensors and the handles of its streams.
Action = Callable[[Sequence[torch.Tensor], Sequence[Any]], None]


@dataclass(slots=True)
class View:
    """A part of the tensor in one `slot` of a call. It stands for that tensor in a launch plan."""

    slot: int
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_whole: bool

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        tensor = tensors[self.slot]
        if self.is_whole:
            return tensor
        if tensor.dtype is not self.dtype:  # only a dense tensor is viewed as another type
            tensor = tensor.as_strided((tensor.numel(),), (1,)).view(self.dtype)
        start = tensor.storage_offset() + self.offset // self.dtype.itemsize
        return tensor.as_strided(self.shape, self.strides, start)


def describe(
    base: Any, shape: Sequence[int], strides: Sequence[int], block: Sequence[int]
) -> TensorDescriptor:
    """Triton's constructor would repeat our checks, and takes no `View` for a base."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(base=base, shape=shape, strides=strides, block_shape=block)
    return descriptor


def holds_tensors(arg: Any) -> bool:
    """A kernel's argument may be a named tuple: of integers only, or else with a tensor first."""
    return isinstance(arg, tuple) and isinstance(arg[0], torch.Tensor | View)


def resolve(arg: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """A step's argument, with this call's tensor in place of any `View`."""
    if holds_tensors(arg):
        return arg._make(resolve(field, tensors) for field in arg)
    if type(arg) is TensorDescriptor:
        return describe(resolve(arg.base, tensors), arg.shape, arg.strides, arg.block_shape)
    return arg.of(tensors) if type(arg) is View else arg
