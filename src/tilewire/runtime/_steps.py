"""What an operation asks of the device, as data, so that all of it is loaded before any of it starts."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(slots=True)
class Launch:
    """`kernel[(programs,)](*args, peers, ticket, **constants)`.

    Stream 0 is the current one. Side streams start after the work queued before the operation, and the
    current stream waits for them at a `Join` and at the end.

    A `follower` runs beside the launch before it. On Hopper and later it starts once every program of that
    leader is resident, and takes the registers that the leader leaves on each SM. Elsewhere it is put on
    side stream 1. The leader must never wait for its follower.
    """

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    constants: dict[str, Any]
    stream: int = 0
    follower: bool = False
    leads_gemm: bool = False
    holds_back_copies: bool = False  # until its peers' copies are done

    @property
    def beside_gemm(self) -> bool:
        return self.follower or self.leads_gemm or self.stream != 0


@dataclass(slots=True)
class Copy:
    """A copy by a copy engine, of rows that are each contiguous."""

    dst: torch.Tensor
    src: torch.Tensor
    stream: int


class Join:
    """The current stream waits for the side streams."""


Step = Launch | Copy | Join
