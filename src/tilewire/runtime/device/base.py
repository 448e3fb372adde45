"""What the runtime needs from the place where a rank runs: a GPU, a part of one, or the interpreter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tilewire.runtime.steps import Action, Launch, View

COLD_CAPTURE = (
    "cannot be captured in a CUDA graph before it has run: call it once first, with the same shapes"
)
NO_PEER_ACCESS = 'use link="host" (--link host), which needs no peer access'

_FASTEST_PCIE = 7e10  # bytes a second; PCIe 5 carries at most 64e9

Stream = Any  # a torch.cuda.Stream, or the interpreter's stand-in for one


@dataclass(frozen=True)
class Hardware:
    """What one rank has. Ranks agree on it, because grids and algorithms are chosen from it."""

    name: str
    arch: str  # "sm_90", "gfx942" or "cpu"
    sms: int
    shared_memory: int  # bytes for one program
    ranks_per_card: int = 1

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def supports_pdl(self) -> bool:
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 90


@dataclass(frozen=True)
class Speeds:
    """One rank's share of the machine, with all ranks at work. The cost model chooses algorithms from it."""

    memory: float  # bytes a second, read plus written
    link: float  # bytes a second that kernels pass to all peers at once, while as many come back
    copies: float  # the same by copy engines, to one peer after another
    latency: float  # seconds for a barrier on the device
    # How many times faster kernels, and copy engines, read host memory while nothing is written there.
    link_one_way: float = 1
    copies_one_way: float = 1
    one_peer: float = 1  # the part of `link` that serves one peer at a time: all on a switch, less on a mesh

    @property
    def is_slow(self) -> bool:
        return self.link < _FASTEST_PCIE

    @classmethod
    def nominal(cls, hardware: Hardware, link: str) -> "Speeds":
        """For worlds in which a measurement would mean nothing: one rank, a CPU, or cards shared in turns."""
        rate = 4e10 if link == "host" else 3e9 * hardware.sms
        return cls(memory=2.5e10 * hardware.sms, link=rate, copies=rate, latency=3e-6)


class Device(ABC):
    torch_device: torch.device
    hardware: Hardware
    has_atomics: bool
    compiles: bool  # its kernels, which otherwise it interprets
    store_address: int  # where kernels find the hosts' shared memory
    heaps: list[torch.Tensor]  # every rank's, as bytes, where this rank can reach it

    @abstractmethod
    def map_heaps(self, nbytes: int) -> list[torch.Tensor]:
        """Collective. New memory of every rank's, on the world's link, which lives as long as its tensors."""

    @abstractmethod
    def current_stream(self) -> Stream: ...

    @abstractmethod
    def new_stream(self, priority: int = 0) -> Stream: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for this rank's work on every stream."""

    @abstractmethod
    def load(self, launch: Launch, args: tuple[Any, ...]) -> Any:
        """Compile and load the kernel for arguments like these."""

    def loading_together(self) -> AbstractContextManager[None]:
        """Within it, `load` may leave its work until the end, and its result is not to be used."""
        return nullcontext()

    # These turn steps into actions. Any tensor may be a `View`, and streams are numbered as in a `Launch`.

    @abstractmethod
    def bind_launch(self, kernel: Any, launch: Launch, args: tuple[Any, ...]) -> Action: ...

    @abstractmethod
    def bind_copy(self, dst: Any, src: Any, stream: int) -> Action:
        """By a copy engine, of a vector or of a matrix whose rows are contiguous."""

    @abstractmethod
    def bind_wait(self, stream: int, other: int) -> Action: ...

    def bind_strided_copy(self, dst: Any, src: Any) -> Action:
        return self.bind_torch(torch.Tensor.copy_, (dst, src))

    def bind_torch(self, function: Callable[..., object], args: Sequence[Any]) -> Action:
        fixed, views = [*args], [(index, arg.of) for index, arg in enumerate(args) if type(arg) is View]

        def compute(tensors: Sequence[torch.Tensor], streams: object) -> None:
            resolved = fixed.copy()
            for index, of in views:
                resolved[index] = of(tensors)
            function(*resolved)

        return compute

    def copy(self, dst: torch.Tensor, src: torch.Tensor, stream: Stream) -> None:
        self.bind_copy(dst, src, 0)((), [self.handle_of(stream)])

    @abstractmethod
    def load_user_kernel(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None: ...

    @abstractmethod
    def stream_handle(self) -> Any:
        """That of the current stream, which is cheaper to get than the stream."""

    @abstractmethod
    def handle_of(self, stream: Stream) -> Any: ...

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def settle(self) -> None:  # noqa: B027
        """Make torch's operations and the current stream agree on their order, where they do not already."""

    # The interpreter follows these events; a GPU has no use for them.

    def attach(self, peers: torch.Tensor) -> None:  # noqa: B027
        """The table is complete."""

    def allocated(self, offset: int, nbytes: int, label: str) -> None:  # noqa: B027
        """A block of the heap is now live."""

    def freed(self, offset: int) -> None:  # noqa: B027
        """A block of the heap is no longer live."""

    def depart(self) -> Any:
        """A token for the other ranks, before a host barrier."""
        return None

    def arrive(self, tokens: list[Any]) -> None:  # noqa: B027
        """Every rank's token, after a host barrier."""
