"""A rank under Triton's interpreter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewire import interpreter
from tilewire.runtime.control.fd_passing import share_memory
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shared_memory import SharedMemory
from tilewire.runtime.device.base import Device, Hardware, Stream
from tilewire.runtime.regions import Regions
from tilewire.runtime.settings import Settings
from tilewire.runtime.steps import Action, Launch, resolve

# Two programs are the fewest that can disagree with each other.
INTERPRETER = Hardware("CPU (Triton interpreter)", "cpu", sms=2, shared_memory=1 << 30)


def _on_stream(function: Callable[..., object], args: Sequence[Any], stream: int) -> Action:
    def queue(tensors: Sequence[torch.Tensor], streams: Sequence[Stream]) -> None:
        resolved = [resolve(arg, tensors) for arg in args]
        with streams[stream]:
            function(*resolved)

    return queue


class CpuDevice(Device):
    compiles = False

    def __init__(self, settings: Settings, control: Control, regions: Regions) -> None:
        self.torch_device = torch.device("cpu")
        self.hardware, self.store_address = INTERPRETER, control.shm.memory.address
        # The host link stands in for PCIe, so that a laptop refuses what such a machine would.
        self.has_atomics = settings.link == "device"
        self._settings, self._control, self._regions = settings, control, regions
        self.heaps = self.map_heaps(regions.end)
        self._shadow = self._map_shadow() if settings.check else None
        interpreter.activate()

    def map_heaps(self, nbytes: int) -> list[torch.Tensor]:
        return [heap.tensor() for heap in share_memory(self._control, SharedMemory.create(nbytes))]

    def _map_shadow(self) -> SharedMemory:
        control, nbytes = self._control, interpreter.Heap.shadow_size(self._control.size)
        return share_memory(control, SharedMemory.create(nbytes))[0]

    def attach(self, peers: torch.Tensor) -> None:
        control, regions = self._control, self._regions
        self.memory = interpreter.Heap(
            control.rank,
            self.heaps,
            peers,
            control.shm.abort_flag,
            check=self._settings.check,
            shadow=self._shadow.buffer if self._shadow else None,
            shadow_fd=self._shadow.fd if self._shadow else None,
            on_fault=control.fail,
            shared_fd=control.shm.memory.fd,
        )
        self.allocated(0, regions.packets, "tilewire's flags")
        self.allocated(regions.packets, regions.workspace - regions.packets, "tilewire's LL buffers")
        self.allocated(regions.workspace, regions.tensors - regions.workspace, "tilewire's workspace")

    def allocated(self, offset: int, nbytes: int, label: str) -> None:
        self.memory.allocated(offset, nbytes, label)

    def freed(self, offset: int) -> None:
        self.memory.freed(offset)

    def depart(self) -> Any:
        return self.memory.depart()

    def arrive(self, tokens: list[Any]) -> None:
        self.memory.arrive(tokens)

    def current_stream(self) -> Stream:
        return interpreter.current_stream()

    def stream_handle(self) -> Any:
        return interpreter.current_stream()

    def new_stream(self, priority: int = 0) -> Stream:
        return interpreter.Stream()

    def synchronize(self) -> None:
        interpreter.synchronize()

    def settle(self) -> None:
        interpreter.current_stream().synchronize()

    def handle_of(self, stream: Stream) -> Any:
        return stream

    def load(self, launch: Launch, args: tuple[Any, ...]) -> None:
        """The interpreter loads nothing."""

    def bind_launch(self, kernel: None, launch: Launch, args: tuple[Any, ...]) -> Action:
        return _on_stream(partial(launch.kernel[(launch.programs,)], **launch.constants), args, launch.stream)

    def bind_copy(self, dst: Any, src: Any, stream: int) -> Action:
        return _on_stream(interpreter.copy, (dst, src), stream)

    def bind_wait(self, stream: int, other: int) -> Action:
        return lambda tensors, streams: streams[stream].wait_stream(streams[other])

    def bind_torch(self, function: Callable[..., object], args: Sequence[Any]) -> Action:
        compute = super().bind_torch(function, args)

        def in_stream_order(tensors: Sequence[torch.Tensor], streams: Sequence[Stream]) -> None:
            self.settle()
            compute(tensors, streams)

        return in_stream_order

    def bind_strided_copy(self, dst: Any, src: Any) -> Action:
        """torch's own would run at once, and so make the host wait for an asynchronous call."""
        return self.bind_copy(dst, src, 0)

    def load_user_kernel(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The interpreter loads nothing."""

    def is_capturing(self) -> bool:
        return False

    def close(self) -> None:
        self.memory.close()
        interpreter.deactivate()
