"""A rank on a GPU, or on a partition of one."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from tilewire.errors import TilewireError
from tilewire.language import layout
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shm_store import DEVICE_PART_BYTES
from tilewire.runtime.device import cuda_driver, mapping, packed
from tilewire.runtime.device.base import COLD_CAPTURE, NO_PEER_ACCESS, Device, Hardware, Stream
from tilewire.runtime.device.compiler import compile_launch, kernel_key, prepare_compiler
from tilewire.runtime.device.launch_order import LaunchOrder, slots_taken
from tilewire.runtime.regions import Regions
from tilewire.runtime.settings import Settings
from tilewire.runtime.steps import Action, Launch, resolve

# Ranks that share a process would otherwise each compile the same kernel, taking turns at the GIL.
_loading = threading.Lock()


class LoadedKernel(NamedTuple):
    compiled: Any
    parameter_types: list[str] | None  # if it can be launched on packed arguments
    scratch: torch.Tensor


class GpuDevice(Device):
    compiles = True

    def __init__(
        self,
        settings: Settings,
        control: Control,
        regions: Regions,
        partition: "cuda_driver.Partition | None",
    ) -> None:
        self._index = torch.cuda.current_device()
        self.torch_device = torch.device("cuda", self._index)
        self._settings, self._control, self._partition = settings, control, partition
        self._kernels: dict[Any, LoadedKernel] = {}
        self._deferred: dict[Any, tuple[Launch, tuple[Any, ...]]] | None = None
        self._event = self.current_stream().record_event()
        self._pinned_store = mapping.pin(control.shm.memory, DEVICE_PART_BYTES)
        self.store_address = self._pinned_store.data_ptr()

        card = torch.cuda.get_device_properties(self._index)
        cards = control.exchange("start-up", (str(card.uuid), card.multi_processor_count, card.name))
        uuids = [uuid for uuid, _, _ in cards]
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        # Grids and tiles follow from it, and a call's signature covers neither.
        control.require_equal(
            "the GPUs of a world must have one architecture", control.exchange("start-up", arch)
        )
        self.hardware = Hardware(
            name=cards[0][2],
            arch=arch,
            sms=partition.sms if partition else min(sms for _, sms, _ in cards),
            shared_memory=getattr(card, "shared_memory_per_block_optin", 1 << 16),
            ranks_per_card=max(map(uuids.count, uuids)),
        )
        prepare_compiler(self.hardware)
        peers = self._indices_of(uuids)
        if settings.link == "device":
            self._require_peer_access(peers)
        self.heaps = self.map_heaps(regions.end)
        self.heaps[control.rank][: regions.workspace].zero_()
        self.has_atomics = all(control.exchange("start-up", self._reaches_with_atomics(settings.link, peers)))
        waits_for_processes = settings.mode == "gpu" and control.size > 1
        self._order = (
            LaunchOrder(self._index, self.hardware, self._mark, self._follow) if waits_for_processes else None
        )

    def map_heaps(self, nbytes: int) -> list[torch.Tensor]:
        map_all = mapping.map_threads if self._settings.mode == "split" else mapping.map_processes
        return map_all(self._control, nbytes, self._settings.link)

    def _indices_of(self, uuids: list[str]) -> dict[int, int | None]:
        """By rank, those on other GPUs. None stands for a GPU that this process cannot see."""
        visible = {str(torch.cuda.get_device_properties(i).uuid): i for i in range(torch.cuda.device_count())}
        return {
            rank: visible.get(uuid) for rank, uuid in enumerate(uuids) if visible.get(uuid) != self._index
        }

    def _require_peer_access(self, peers: dict[int, int | None]) -> None:
        for rank, index in peers.items():
            if index is not None and not torch.cuda.can_device_access_peer(self._index, index):
                raise TilewireError(
                    f"rank {self._control.rank}'s GPU has no peer access to rank {rank}'s; {NO_PEER_ACCESS}"
                )

    def _reaches_with_atomics(self, link: str, peers: dict[int, int | None]) -> bool:
        if torch.version.hip:
            return link == "device"
        if link == "host":
            return cuda_driver.has_host_atomics(self._index)
        return all(i is not None and cuda_driver.has_peer_atomics(self._index, i) for i in peers.values())

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self._index)

    def stream_handle(self) -> Any:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def new_stream(self, priority: int = 0) -> Stream:
        return (
            self._partition.new_stream(priority)
            if self._partition
            else torch.cuda.Stream(self._index, priority)
        )

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def handle_of(self, stream: Stream) -> Any:
        return stream.cuda_stream

    def load(self, launch: Launch, args: tuple[Any, ...]) -> LoadedKernel | None:
        key = kernel_key(launch, args)
        if key not in self._kernels:
            if self._deferred is not None:
                self._deferred[key] = launch, args
                return None
            self._kernels[key] = self._compile(launch, args)
        return self._kernels[key]

    @contextmanager
    def loading_together(self) -> Iterator[None]:
        """Most of a compilation runs outside the GIL."""
        deferred = self._deferred = {}
        try:
            yield
        finally:
            self._deferred = None
        if len(deferred) > 1:
            with (
                _loading,
                ThreadPoolExecutor() as pool,
                triton.AsyncCompileMode(pool),
                torch.cuda.device(self._index),
            ):
                for launch, args in deferred.values():
                    compile_launch(launch, args, self.hardware)
        for launch, args in deferred.values():
            self.load(launch, args)

    def _compile(self, launch: Launch, args: tuple[Any, ...]) -> LoadedKernel:
        if self.is_capturing():
            raise TilewireError(f"the kernel {launch.kernel.__name__} {COLD_CAPTURE}")
        with _loading, torch.cuda.device(self._index):
            compiled = compile_launch(launch, args, self.hardware)
            compiled[1, 1, 1]  # loads it
            if launch.beside_gemm and self.hardware.supports_pdl:
                cuda_driver.prefer_shared_memory(compiled.function)
            types = None if torch.version.hip else packed.parameter_types(compiled, args)
        # Calls never overlap, so all of a kernel's launches share its scratch memory.
        nbytes = getattr(compiled.metadata, "global_scratch_size", 0) * layout.MAX_PROGRAMS.value
        return LoadedKernel(
            compiled, types, torch.empty(max(nbytes, 1), dtype=torch.uint8, device=self.torch_device)
        )

    def bind_launch(self, kernel: LoadedKernel, launch: Launch, args: tuple[Any, ...]) -> Action:
        action, compiled = self._bind_kernel(kernel, launch, args), kernel.compiled
        if self._order is None or (launch.stream and launch.programs == 1):  # that only paces copies
            return action
        size = compiled.metadata.num_warps, compiled.n_regs, compiled.metadata.shared
        begins_call = args[-1] % 2**32 != 0  # see `begin_as` for the launch's token
        return self._order.in_order(action, slots_taken(launch.programs, *size, self.hardware), begins_call)

    def _mark(self, stream: int) -> torch.cuda.Event | Stream:
        """An event would not outlive its capture, so there the stream stands for itself."""
        with (marked := self._stream_of(stream)):
            return marked if self.is_capturing() else marked.record_event()

    def _follow(self, stream: int, mark: torch.cuda.Event | Stream) -> None:
        """A capture starts from an idle device, so it follows nothing from outside."""
        if isinstance(mark, torch.cuda.Event):
            if not self.is_capturing():
                self._stream_of(stream).wait_event(mark)
        elif self.is_capturing() and mark.cuda_stream != stream:
            with mark:
                is_captured = self.is_capturing()
            if is_captured:
                self._stream_of(stream).wait_stream(mark)

    def _bind_kernel(self, kernel: LoadedKernel, launch: Launch, args: tuple[Any, ...]) -> Action:
        programs, stream = launch.programs, launch.stream
        constexprs = [launch.constants[name] for name in launch.kernel.arg_names[len(args) :]]

        def ordinary(tensors: Sequence[torch.Tensor], streams: Sequence[int]) -> None:
            resolved, context = [resolve(arg, tensors) for arg in args], Context()
            context.run(triton.set_allocator, lambda *_: kernel.scratch)  # the user's own stays as it is
            context.run(kernel.compiled[programs, 1, 1], *resolved, *constexprs, stream=streams[stream])

        if kernel.parameter_types is None:
            return ordinary
        scratch = kernel.scratch.data_ptr()
        return packed.PackedLaunch(
            kernel.compiled, kernel.parameter_types, args, programs, stream, scratch, ordinary
        )

    def bind_copy(self, dst: Any, src: Any, stream: int) -> Action:
        def by_torch(tensors: Sequence[torch.Tensor], streams: Sequence[int]) -> None:
            with self._stream_of(streams[stream]):
                resolve(dst, tensors).copy_(resolve(src, tensors), non_blocking=True)

        return by_torch if torch.version.hip else packed.packed_copy(dst, src, stream)

    def bind_wait(self, stream: int, other: int) -> Action:
        def by_torch(tensors: Sequence[torch.Tensor], streams: Sequence[int]) -> None:
            self._stream_of(streams[stream]).wait_stream(self._stream_of(streams[other]))

        return by_torch if torch.version.hip else packed.packed_wait(self._event.cuda_event, stream, other)

    def _stream_of(self, handle: int) -> Stream:
        return (
            torch.cuda.ExternalStream(handle, self._index)
            if handle
            else torch.cuda.default_stream(self._index)
        )

    def load_user_kernel(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with _loading:
            run = kernel.warmup if isinstance(kernel, Autotuner) else partial(kernel.run, warmup=True)
            compiled = run(*args, grid=grid, **kwargs)
            for variant in compiled if isinstance(compiled, list) else [compiled]:
                with suppress(OutOfResources):  # the autotuner passes over it, and a launch raises it
                    variant[1, 1, 1]

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def close(self) -> None:
        """Unmapping waits for the device. Left to the garbage collector, it could spoil a later capture."""
        self.heaps = []
        del self._pinned_store
        if self._order:
            self._order.close()
