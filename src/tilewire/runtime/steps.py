"""What an operation asks of the device, as data, so that all of it is loaded before any of it starts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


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


class Action(NamedTuple):
    """Something that the host did. A kernel takes only the address and type of each tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    is_kernel: bool = False


@dataclass
class Tape:
    """What the host did for one operation, and the blank tensors that it made."""

    actions: list[Action] = field(default_factory=list)
    made: list[torch.Tensor] = field(default_factory=list)
