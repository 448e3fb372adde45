"""A rank on a GPU, or on a partition of one."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.errors import TilewireError
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shm_store import DEVICE_PART_BYTES
from tilewire.runtime.device import cuda_driver, mapping
from tilewire.runtime.device.base import COLD_CAPTURE, Device, Hardware, Stream
from tilewire.runtime.regions import Regions
from tilewire.runtime.settings import Settings
from tilewire.runtime.steps import Launch

# Ranks that share a process would otherwise each compile the same kernel, taking turns at the GIL.
_loading = threading.Lock()


def prepare_compiler(hardware: Hardware) -> None:
    """On AMD, Triton takes a pointer to stay within 2 GiB of a small tensor, and `tw.remote` leaves it."""
    if hardware.arch.startswith("gfx"):
        triton.knobs.amd.use_buffer_ops = False


def compile_options(launch: Launch, hardware: Hardware) -> dict[str, Any]:
    options = {"enable_fp_fusion": True, **launch.constants}
    if not hardware.arch.startswith("sm_"):
        options.pop("maxnreg", None)
    if launch.dependent and hardware.supports_pdl:
        options["launch_pdl"] = True
    return options


def _specialisation(arg: Any) -> Any:
    """What Triton compiles into a kernel of ours, whose integers all have a type and are not specialised."""
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.data_ptr() % 16 == 0
    if isinstance(arg, TensorDescriptor):
        return arg.base.dtype, *arg.block_shape
    return arg is None


def kernel_key(launch: Launch, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton's own look-up of a compiled kernel costs more than its launch."""
    return (
        launch.kernel.fn,
        launch.dependent,
        launch.beside_gemm,
        *map(_specialisation, args),
        *launch.constants.values(),
    )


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
        self._partition = partition
        self._kernels: dict[Any, tuple[Any, tuple[Any, ...]]] = {}
        # A kernel that makes descriptors needs scratch memory. The user's own allocator stays as it is.
        self._with_scratch = Context()
        self._with_scratch.run(triton.set_allocator, self._allocate_scratch)
        self._pinned_board = mapping.pin(control.shm.memory, DEVICE_PART_BYTES)

        card = torch.cuda.get_device_properties(self._index)
        cards = control.exchange("start-up", (str(card.uuid), card.multi_processor_count, card.name))
        uuids = [uuid for uuid, _, _ in cards]
        self.hardware = Hardware(
            name=cards[0][2],
            arch=card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}",
            sms=partition.sms if partition else min(sms for _, sms, _ in cards),
            shared_memory=getattr(card, "shared_memory_per_block_optin", 1 << 16),
            ranks_per_card=max(map(uuids.count, uuids)),
        )
        prepare_compiler(self.hardware)
        if settings.mode == "split":
            self.heaps = mapping.map_threads(control, regions.end, settings.link)
        else:
            shared_cards = self.hardware.ranks_per_card > 1
            self.heaps = mapping.map_processes(control, regions.end, settings.link, shared_cards)
        self.heaps[control.rank][: regions.workspace].zero_()
        self.has_atomics = all(control.exchange("start-up", self._reaches_with_atomics(settings.link, uuids)))

    def _reaches_with_atomics(self, link: str, uuids: list[str]) -> bool:
        if torch.version.hip:
            return link == "device"
        if link == "host":
            return cuda_driver.has_host_atomics(self._index)
        visible = {str(torch.cuda.get_device_properties(i).uuid): i for i in range(torch.cuda.device_count())}
        others = {visible.get(uuid) for uuid in uuids} - {self._index}
        return all(peer is not None and cuda_driver.has_peer_atomics(self._index, peer) for peer in others)

    def _allocate_scratch(self, nbytes: int, alignment: int, stream: int | None) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self._index)

    def stream_identity(self) -> Any:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def new_stream(self) -> Stream:
        return self._partition.new_stream() if self._partition else torch.cuda.Stream(self._index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def copy(self, dst: torch.Tensor, src: torch.Tensor, stream: Stream) -> None:
        if torch.version.hip:
            with stream:
                dst.copy_(src, non_blocking=True)
        else:
            cuda_driver.copy_rows(dst, src, stream.cuda_stream)

    def load(self, launch: Launch, args: tuple[Any, ...]) -> Callable[..., Any]:
        key = kernel_key(launch, args)
        compiled, constexprs = self._kernels.get(key) or self._kernels.setdefault(
            key, self._compile(launch, args)
        )
        with_hooks, launcher, hooks = compiled[launch.programs, 1, 1], compiled.run, triton.knobs.runtime
        grid, kernel = (launch.programs, 1, 1), (compiled.function, compiled.packed_metadata)

        def start(*args: Any, stream: Stream | None = None) -> None:
            handle = self.stream_identity() if stream is None else stream.cuda_stream
            if getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):  # a profiler's
                with_hooks(*args, *constexprs, stream=handle)
            else:
                launcher(*grid, handle, *kernel, None, None, None, *args, *constexprs)

        needs_scratch = getattr(compiled.metadata, "global_scratch_size", 0)
        return partial(self._with_scratch.run, start) if needs_scratch else start

    def address(self, tensor: torch.Tensor) -> Any:
        return tensor.data_ptr()

    def _compile(self, launch: Launch, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        if self.is_capturing():
            raise TilewireError(f"the kernel {launch.kernel.__name__} {COLD_CAPTURE}")
        with _loading, torch.cuda.device(self._index):
            compiled = launch.kernel.run(
                *args, grid=(1,), warmup=True, **compile_options(launch, self.hardware)
            )
            compiled[1, 1, 1]  # loads it
            if launch.beside_gemm and self.hardware.supports_pdl:
                cuda_driver.prefer_shared_memory(compiled.function)
        return compiled, tuple(launch.constants[name] for name in launch.kernel.arg_names[len(args) :])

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
        self.heaps = []
