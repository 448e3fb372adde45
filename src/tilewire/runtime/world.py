"""One rank's handle on the group of ranks that share a symmetric heap."""

import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

import torch

from tilewire.errors import RankFailure
from tilewire.language import layout
from tilewire.runtime.control.node import CLOSE, Control, LeftFirst
from tilewire.runtime.control.shm_store import NO_TIMEOUT, ShmStore
from tilewire.runtime.control.watchdog import Watchdog, never_exit_cleanly
from tilewire.runtime.device.base import Device, Stream
from tilewire.runtime.device.cpu import CpuDevice
from tilewire.runtime.device.cuda_driver import Partition
from tilewire.runtime.device.gpu import GpuDevice
from tilewire.runtime.launch.graph import Graph
from tilewire.runtime.launch.launcher import Launcher
from tilewire.runtime.measure.link_probe import measure_speeds
from tilewire.runtime.measure.trace import record_trace
from tilewire.runtime.measure.tuning_cache import load_winners
from tilewire.runtime.memory import peer_table
from tilewire.runtime.memory.factories import Factories, Fill
from tilewire.runtime.memory.heap import SymmetricHeap
from tilewire.runtime.regions import Regions
from tilewire.runtime.registry import Registry
from tilewire.runtime.settings import DEFAULT_TIMEOUT, Settings
from tilewire.runtime.user_kernels import UserKernels

_T = TypeVar("_T")

_TIMEOUT_AT_EXIT = 0.5  # seconds, to which the store adds 1.5 as to any timeout

# Never destroyed: peers may still touch their heaps, and a group's destructor would wait for its transfers.
abandoned: list["World"] = []

registry = Registry["World"]()


def _failure_of(rank: int, error: BaseException) -> RankFailure:
    return RankFailure(f"rank {rank} raised {traceback.format_exception_only(error)[0].strip()}")


class World(Factories):
    """The ranks of one job, as one of them sees them. `tw.spawn` and `tw.init` make it.

    `rank` and `size` number the ranks; `device` is where this rank's tensors live; `mode` and `link` are
    as chosen at the start; `has_atomics` says whether read-modify-write is atomic across ranks.
    """

    def __init__(
        self,
        settings: Settings,
        shm: ShmStore,
        on_ignored_fault: Callable[[Exception], None],
        partition: Partition | None = None,
    ) -> None:
        self.rank, self.size, self.mode, self.link = shm.rank, shm.size, settings.mode, settings.link
        # Ranks start at different speeds, however short a timeout their waits are given.
        self._control = control = Control(shm, max(settings.timeout, DEFAULT_TIMEOUT))
        self._watchdog = Watchdog(control, on_ignored_fault)
        try:
            sides = control.exchange("start-up", settings)
            control.require_equal("ranks start with different options", sides)
            regions = Regions.plan(settings, self.size)
            with torch.inference_mode(False):  # or the heap could be written only in that mode
                self._device: Device = (
                    CpuDevice(settings, control, regions)
                    if settings.mode == "cpu"
                    else GpuDevice(settings, control, regions, partition)
                )
            peer_table.prove_peer_access(self._device, control, regions)
        except BaseException as error:
            control.fail(_failure_of(self.rank, error))
            self._watchdog.stop()
            raise
        self.device, self.has_atomics = self._device.torch_device, self._device.has_atomics
        with torch.inference_mode(False):
            self._table = peer_table.build_table(self._device, control)
        self._device.attach(self._table)
        self._launcher = Launcher(settings, control, self._device, regions, self._table)
        self._heap = SymmetricHeap(self._device, control, regions, self._sync_and_gather)
        self._user_kernels = UserKernels(self)
        self._name = registry.add(self, self.size, self.mode)
        self._launcher.speeds = measure_speeds(self)
        self._launcher.tuned = self._sync_and_gather(
            "start-up", load_winners(self._launcher) if self.rank == 0 else {}
        )[0]
        self._table[layout.TIMEOUT_NS.value] = int(settings.timeout * 1e9)
        self._sync_and_gather("start-up", None)
        control.timeout = settings.timeout

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, mode={self.mode!r}, link={self.link!r})"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a sharded model runs on the same ranks."""
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a tw.World cannot be pickled, and so nor can a sharded model; save or return its state_dict(), "
            "or tw.nn.full_state_dict(model)"
        )

    @property
    def peers(self) -> torch.Tensor:
        """The one opaque argument that a kernel needs."""
        return self._launcher.peers

    @property
    def node(self) -> "World":
        """The world of the ranks on this machine."""
        return self

    def barrier(self) -> None:
        """Wait for this rank's queued work and for all ranks; raise any fault that a kernel recorded."""
        self._sync_and_gather("barrier()", None)

    def raise_if_failed(self) -> None:
        """Raise any fault of any rank, without waiting for anything: for loops that replay a graph."""
        self._control.raise_if_failed()

    def launch(self, kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`kernel[grid](*args, **kwargs)`, for a kernel that all ranks launch together.

        It advances `tw.epoch` and the kernel's `tw.launch_count`, and so follows the world's earlier launches
        and operations on any stream. It also makes the loading of the kernel safe in `split` mode. An
        autotuned kernel is tuned by all ranks together, so they must agree on the values of its `key`.
        """
        if not hasattr(kernel, "__getitem__"):
            raise TypeError(f"kernel must be a @triton.jit function, without its grid; got {kernel!r}")
        if isinstance(grid, int):
            raise TypeError(f"grid must be a tuple, such as ({grid},), or a function; got {grid}")
        self._control.activity = f"launch({getattr(kernel, '__name__', kernel)})"
        return self._user_kernels.launch(kernel, grid, args, kwargs)

    def stream(self) -> Stream:
        """A new stream of this rank, with `torch.cuda.Stream`'s `with`, `wait_stream` and events.

        In `split` mode it keeps to the rank's SMs. In `cpu` mode its kernels run when the host waits.
        """
        self._launcher.check_usable()
        return self._device.new_stream()

    def capture(self, fn: Callable[[], Any]) -> Graph:
        """Capture `fn()` in a CUDA graph on every rank; `fn` must have run before, with the same shapes.

        In `gpu` mode `torch.cuda.graph` serves as well. In `split` mode ranks must take turns, as here.
        """
        if self.mode == "cpu":
            raise ValueError("CUDA graphs need mode='gpu' or mode='split'; this world's is 'cpu'")
        self.barrier()
        return Graph(self._launcher, fn)

    def trace(self, path: str | os.PathLike[str], *, capacity: int = 1 << 18) -> AbstractContextManager[None]:
        """Record the spans of every rank's kernels, ours and yours, into one Chrome trace at `path`.

        Collective. Read `world.peers` inside the block. Each rank keeps up to `capacity` spans.
        """
        return record_trace(self, path, capacity)

    def close(self) -> None:
        """Wait for every rank to finish, and release the world. Raises any fault of any rank."""
        self._close(NO_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abandon(error)

    def _close(self, timeout: float) -> None:
        if self._launcher.closed:
            return
        try:
            with suppress(LeftFirst):
                self._sync_and_gather(CLOSE, None, timeout=timeout)
        except BaseException as error:
            self._abandon(error)
            raise
        self._release()

    def _close_at_exit(self) -> None:
        """The exit's status is not known here. If it is a failure, the launcher must not be kept from it."""
        self._close(_TIMEOUT_AT_EXIT)

    def _launch_uncounted(self, kernel: Any, *args: Any) -> None:
        """One warp of a kernel of the runtime's own, which must not show in `tw.epoch`."""
        self._launcher.begin()
        if self.mode == "split":
            self._device.load_user_kernel(kernel, (1,), args, {"num_warps": 1})
        self._launcher.thread_barrier()
        kernel[(1,)](*args, num_warps=1)
        self._launcher.thread_barrier()

    def _abandon(self, error: BaseException) -> None:
        """End the world without waiting for the other ranks."""
        if self._launcher.closed:
            return
        if self._control.failed:
            fault = self._control.fault()
            # Ranks that each leave by an error of their own may all recover, whichever left first.
            if self._control.delivered or not isinstance(fault, RankFailure):
                never_exit_cleanly(fault)
        self._control.fail(_failure_of(self.rank, error))
        self._launcher.closed = True
        self._watchdog.stop()
        abandoned.append(self)

    def _release(self) -> None:
        self._watchdog.stop()
        self._launcher.close()
        self._device.close()

    def _exchange(self, topic: str, value: _T) -> list[_T]:
        """Every rank's `value`, without waiting for the device."""
        return self._control.exchange(topic, value)

    def _sync_and_gather(self, topic: str, value: _T, timeout: float | None = None) -> list[_T]:
        """Finish this rank's work, and then learn every rank's `value`."""
        self._launcher.check_usable()
        self._device.synchronize()
        self._control.raise_if_failed()
        progress = peer_table.progress(self._table)
        sides = self._control.exchange(
            topic, (value, progress, self._device.depart()), timeout=timeout, progress=progress
        )
        values, counts, tokens = zip(*sides, strict=True)
        self._control.require_equal(f"ranks come to {topic} after different work", counts)
        self._device.arrive(list(tokens))
        return list(values)

    def _allocate(self, name: str, like: torch.Tensor, fill: Fill | None) -> torch.Tensor:
        return self._heap.allocate(name, like, fill)


def world_named(name: str) -> World:
    return registry.find(name)


def require_world(world: object) -> None:
    if not isinstance(world, World):
        raise TypeError(f"world must be a tw.World, from tw.spawn or tw.init; got {type(world)}")
