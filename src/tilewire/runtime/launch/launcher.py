"""The one launch path: what an operation sees of a world."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tilewire.errors import TilewireError
from tilewire.language import layout
from tilewire.runtime.control.node import Control
from tilewire.runtime.device.base import Device, Speeds, Stream
from tilewire.runtime.regions import Regions
from tilewire.runtime.settings import Settings
from tilewire.runtime.steps import Action, Copy, Launch, Step, Tape, Wait

NOT_SYMMETRIC = -1
_OFFSET_UNIT: int = layout.OFFSET_UNIT.value
_ASYNC_STREAM = -1
_MOST_BRANCHING_RANKS = 4  # with four streams and four branches each, in a process's 32 queues
_TICKETS_PER_CALL: int = 1 << layout.SEQUENCE_BITS.value


class Launcher:
    def __init__(
        self, settings: Settings, control: Control, device: Device, regions: Regions, table: torch.Tensor
    ) -> None:
        self.rank, self.size, self.link, self.mode = control.rank, control.size, settings.link, settings.mode
        self.control, self.device, self.table = control, device, table
        self.peers = table  # its type tells kernels whether a trace is on
        self.hardware, self.has_atomics = device.hardware, device.has_atomics
        self.plans: dict[Any, Any] = {}  # the operations' decisions, by call
        self.recordings: dict[Any, Any] = {}  # and what they then did, by the layout of its tensors
        self.speeds = Speeds.nominal(self.hardware, self.link)
        self.tuned: dict[str, Any] = {}  # winners from the tuning cache, by call
        self.last_plan: Any = None
        self.rehearsed: set[Any] = set()
        self.closed = self.rehearsing = False

        heap = device.heaps[self.rank]
        self._heap_start, self._heap_bytes = heap.data_ptr(), regions.end
        self.packets = heap[regions.packets : regions.workspace].view(torch.int64)
        # It never moves or grows, so a captured graph can rely on it.
        self._workspace = {torch.uint8: heap[regions.workspace : regions.tensors]}
        self.retained: list[torch.Tensor] | None = None  # while a graph is being captured
        self._tape: Tape | None = None
        self._streams: dict[int, Stream] = {}
        self._last_identity, self._last_stream = device.stream_identity(), device.current_stream()

    @property
    def workspace_bytes(self) -> int:
        return self._workspace[torch.uint8].numel()

    def workspace(self, dtype: torch.dtype) -> torch.Tensor:
        """The whole workspace, as a vector. Every call finds it free on every rank, and must leave it so."""
        if dtype not in self._workspace:
            self._workspace[dtype] = self._workspace[torch.uint8].view(dtype)
        return self._workspace[dtype]

    def offset_of(self, tensor: torch.Tensor) -> int:
        """A number that is equal on two ranks if the tensors start at the same symmetric address."""
        offset = tensor.data_ptr() - self._heap_start
        if 0 <= offset < min(self._heap_bytes, _OFFSET_UNIT << 31) and offset % _OFFSET_UNIT == 0:
            return offset // _OFFSET_UNIT
        return NOT_SYMMETRIC

    def in_host_memory(self, tensor: torch.Tensor) -> bool:
        if self.link != "host" or tensor.is_meta:
            return False
        return any(0 <= tensor.data_ptr() - heap.data_ptr() < self._heap_bytes for heap in self.device.heaps)

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether it is the launcher's own, which every call finds in the same place."""
        end = self._workspace[torch.uint8].data_ptr() + self.workspace_bytes
        return tensor is self.peers or self.packets.data_ptr() <= tensor.data_ptr() < end

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A new tensor, which only `run` and `perform` may write: a tape knows of nothing else."""
        tensor = torch.empty(
            shape, dtype=dtype, device="meta" if self.rehearsing else self.device.torch_device
        )
        if self._tape:
            self._tape.made.append(tensor)
        return tensor

    def on_peer(self, tensor: torch.Tensor, peer: int) -> torch.Tensor:
        """The symmetric `tensor` as it lies on `peer`, for a copy engine."""
        if self.rehearsing or tensor.numel() == 0:
            return tensor
        heap = self.device.heaps[peer].view(tensor.dtype)
        offset = (tensor.data_ptr() - self._heap_start) // tensor.element_size()
        return heap.as_strided(tensor.shape, tensor.stride(), heap.storage_offset() + offset)

    def rehearsal(self) -> "Launcher":
        """An launcher that takes meta tensors, and loads their kernels without running anything."""
        twin = copy.copy(self)
        twin.rehearsing, twin.plans, twin.rehearsed, twin._tape = True, {}, set(), None
        twin._workspace = {torch.uint8: torch.empty_like(self.workspace(torch.uint8), device="meta")}
        return twin

    def close(self) -> None:
        """Let go of the heap, which then lives only as long as the user's tensors on it."""
        self.closed = True
        self._workspace.clear()
        self.recordings.clear()
        self.packets = torch.empty(0)

    def retain(self, tensor: torch.Tensor) -> None:
        """Let the graph that is being captured keep a symmetric tensor's memory from being used again."""
        if self.retained is not None and 0 <= tensor.data_ptr() - self._heap_start < self._heap_bytes:
            self.retained.append(tensor)

    def check_usable(self) -> None:
        self.control.raise_if_failed()
        if self.closed:
            raise TilewireError("this world is closed; make a new one with tw.init or tw.spawn")

    def begin(self) -> None:
        """Order what follows on the current stream after this world's last call, on whichever stream."""
        self.check_usable()
        identity = self.device.stream_identity()
        if identity != self._last_identity:
            stream = self.device.current_stream()
            with self._last_stream:
                last_is_capturing = self.device.is_capturing()
            if last_is_capturing == self.device.is_capturing():  # a capture starts from an idle device
                stream.wait_stream(self._last_stream)
            self._last_identity, self._last_stream = identity, stream

    def side_stream(self, index: int) -> Stream:
        if index not in self._streams:
            self._streams[index] = self.device.new_stream()
        return self._streams[index]

    @contextmanager
    def aside(self) -> Iterator[Stream]:
        """Queue calls on a stream of their own, after what the current stream holds."""
        stream = self.side_stream(_ASYNC_STREAM)
        stream.wait_stream(self.device.current_stream())
        with stream:
            self.begin()
            yield stream

    def thread_barrier(self) -> None:
        """In `split` mode, wait for the other ranks' threads.

        Loading a kernel blocks the whole process while any kernel spins. So no rank may launch until all
        have loaded, and none may go on to load something else until all have launched.
        """
        if self.mode == "split" and self.size > 1 and not self.device.is_capturing():
            self.control.exchange("a launch", None, timeout=max(self.control.timeout, 60))

    @contextmanager
    def taping(self) -> Iterator[Tape]:
        self._tape = Tape()
        try:
            yield self._tape
        finally:
            self._tape = None

    def perform(self, function: Callable[..., Any], *args: Any, is_kernel: bool = False) -> None:
        if self._tape:
            self._tape.actions.append(Action(function, args, is_kernel))
        function(*args)

    def run(self, steps: Sequence[Step], signature: int) -> None:
        """Queue one call. Its programs draw tickets that add up to one call's worth, in any order."""
        device = self.device
        launches = [step for step in steps if type(step) is Launch]
        unclaimed = _TICKETS_PER_CALL - sum(launch.programs for launch in launches)
        ready = []
        for launch in launches:
            args = (*launch.args, self.peers, signature << 32 | unclaimed)
            ready.append((device.load(launch, args), args))
            unclaimed = 0
        if self.rehearsing:
            return
        self._meet_on_tape()
        if any(map(self._stream_index, steps)):
            self.perform(self._run_on_streams, steps, iter(ready))
        else:
            for start, args in ready:
                self.perform(start, *args, is_kernel=True)
        self._meet_on_tape()

    def _meet_on_tape(self) -> None:
        if self.mode == "split":
            self.perform(self.thread_barrier)

    def _run_on_streams(self, steps: Sequence[Step], ready: Iterator[tuple[Any, tuple[Any, ...]]]) -> None:
        indices = [self._stream_index(step) for step in steps]
        if self._keeps_to_one_stream():
            steps = [step for step in steps if not isinstance(step, Wait)]
            indices = [0] * len(steps)
        current = self.device.current_stream()
        sides = {index: self.side_stream(index) for index in indices if index}
        streams, unjoined = {0: current, **sides}, set(sides)
        for side in sides.values():
            side.wait_stream(current)
        for step, index in zip(steps, indices, strict=True):
            if isinstance(step, Wait):
                streams[index].wait_stream(streams[step.other])
                if index == 0:
                    unjoined.discard(step.other)
            elif isinstance(step, Copy):
                self.device.copy(step.dst, step.src, streams[index])
            else:
                if step.holds_back_copies:
                    # Threads share the hardware's queues: nothing may wait there ahead of its producer.
                    self.thread_barrier()
                start, args = next(ready)
                start(*args, stream=sides.get(index))
                if step.dependent and index:
                    current.wait_stream(sides[index])
                    unjoined.discard(index)
        for index in unjoined:
            current.wait_stream(sides[index])

    def _keeps_to_one_stream(self) -> bool:
        """With branches, replays at 8 ranks can stall: probably ranks then share a hardware queue."""
        return self.mode == "split" and self.size > _MOST_BRANCHING_RANKS and self.device.is_capturing()

    def _stream_index(self, step: Step) -> int:
        if isinstance(step, Launch) and step.dependent and not self.hardware.supports_pdl:
            return 1
        return step.stream
