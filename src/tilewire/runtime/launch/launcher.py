"""What an operation sees of a world: its streams, in the order that all ranks share, and its caches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tilewire.errors import TilewireError
from tilewire.runtime.control.node import Control
from tilewire.runtime.device.base import Device, Speeds, Stream
from tilewire.runtime.launch.cache import BoundedCache
from tilewire.runtime.regions import Regions
from tilewire.runtime.settings import Settings

NOT_SYMMETRIC = -1
_ASYNC_STREAM = -1
_HIGH_PRIORITY = -1  # or a transfer's small kernels would queue behind every block of a large GEMM
_MOST_BRANCHING_RANKS = 4  # with four streams and four branches each, in a process's 32 queues


class Launcher:
    def __init__(
        self, settings: Settings, control: Control, device: Device, regions: Regions, table: torch.Tensor
    ) -> None:
        self.rank, self.size, self.link, self.mode = control.rank, control.size, settings.link, settings.mode
        self.control, self.device, self.regions, self.table = control, device, regions, table
        self.peers = table  # its type tells kernels whether a trace is on
        self.hardware, self.has_atomics = device.hardware, device.has_atomics
        self.speeds = Speeds.nominal(self.hardware, self.link)
        self.heap_start, self.heap_bytes = device.heaps[self.rank].data_ptr(), regions.end
        self.compiles_ahead = settings.compile_ahead and device.compiles
        self.closed = False
        self.retained: list[torch.Tensor] | None = None  # while a graph is being captured

        # The operations keep these.
        self.tuned: dict[str, Any] = {}  # winners from the tuning cache, by call
        self.decisions = BoundedCache[Any, Any](1 << 15)  # the cost model's, by range of token counts
        self.warmed_up = BoundedCache[Any, None]()  # the families of calls whose kernels are all compiled
        self.choices = BoundedCache[Any, Any]()  # how each call runs
        self.plans = BoundedCache[Any, Any]()  # and what it queues, by the layout of its tensors
        self.heap_parts = BoundedCache[Any, Any]()  # views that plans share
        self.last_choice: Any = None

        self._streams: dict[int, tuple[Stream, Any]] = {}
        self._last_handle, self._last_stream = device.stream_handle(), device.current_stream()

    def heap_offset(self, tensor: torch.Tensor) -> int | None:
        offset = tensor.data_ptr() - self.heap_start
        return offset if 0 <= offset < self.heap_bytes and not tensor.is_meta else None

    def workspace(self, dtype: torch.dtype) -> torch.Tensor:
        heap = self.device.heaps[self.rank]
        return heap[self.regions.workspace : self.regions.tensors].view(dtype)

    def on_peer(self, symmetric: torch.Tensor, peer: int) -> torch.Tensor:
        heap = self.device.heaps[peer].view(symmetric.dtype)
        offset = (symmetric.data_ptr() - self.heap_start) // symmetric.element_size()
        return heap.as_strided(symmetric.shape, symmetric.stride(), heap.storage_offset() + offset)

    def close(self) -> None:
        """Let go of the heap, which then lives only as long as the user's tensors on it."""
        self.closed = True
        self.plans.clear()
        self.heap_parts.clear()

    def retain(self, tensor: torch.Tensor) -> None:
        """Let the graph that is being captured keep a symmetric tensor's memory from being used again."""
        if self.retained is not None and self.heap_offset(tensor) is not None:
            self.retained.append(tensor)

    def check_usable(self) -> None:
        self.control.raise_if_failed()
        if self.closed:
            raise TilewireError("this world is closed; make a new one with tw.init or tw.spawn")

    def begin(self) -> None:
        """Order what follows on the current stream after this world's last call, on whichever stream."""
        self.check_usable()
        handle = self.device.stream_handle()
        if handle != self._last_handle:
            stream = self.device.current_stream()
            with self._last_stream:
                last_is_capturing = self.device.is_capturing()
            if last_is_capturing == self.device.is_capturing():  # a capture starts from an idle device
                stream.wait_stream(self._last_stream)
            self._last_handle, self._last_stream = handle, stream

    def side_stream(self, index: int) -> Stream:
        return self._side(index)[0]

    def stream_handles(self, sides: int) -> Sequence[Any]:
        """Those of the current stream, and of side streams 1 to `sides`."""
        current = self.device.stream_handle()
        if not sides or self._keeps_to_one_stream():
            return (current,) * (1 + sides)
        return current, *(self._side(index)[1] for index in range(1, sides + 1))

    def _side(self, index: int) -> tuple[Stream, Any]:
        if index not in self._streams:
            stream = self.device.new_stream(_HIGH_PRIORITY)
            self._streams[index] = stream, self.device.handle_of(stream)
        return self._streams[index]

    @contextmanager
    def on_async_stream(self) -> Iterator[Stream | None]:
        """Begin a call on a stream of its own, after what the current stream holds. None if it stays.

        The current stream waits for nothing, so it also runs beside the asynchronous calls before this one.
        """
        self.check_usable()
        if self._keeps_to_one_stream():
            self.begin()
            yield None
            return
        stream = self.side_stream(_ASYNC_STREAM)
        stream.wait_stream(self.device.current_stream())
        with stream:
            self.begin()
            yield stream

    def thread_barrier(self, topic: str = "an operation") -> None:
        """In `split` mode, wait for the other ranks' threads.

        Loading a kernel blocks the whole process while any kernel spins. So no rank may launch until all
        have loaded, and none may go on to load something else until all have launched.
        """
        if self.mode == "split" and self.size > 1 and not self.device.is_capturing():
            self.control.exchange(topic, None, timeout=max(self.control.timeout, 60))

    def _keeps_to_one_stream(self) -> bool:
        """With branches, replays at 8 ranks can stall: probably ranks then share a hardware queue.

        A wait for an event of the same stream is a branch too.
        """
        return self.mode == "split" and self.size > _MOST_BRANCHING_RANKS and self.device.is_capturing()
