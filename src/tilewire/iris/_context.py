"""The host's context: a `World`, under Iris's names."""

import logging
import os
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tilewire import ops
from tilewire.iris import hip
from tilewire.iris._device_context import TRACING_WORDS
from tilewire.iris._environment import get_device_id_for_rank, is_simulation_env
from tilewire.iris._factories import Factories
from tilewire.iris._heap import Heap
from tilewire.iris._lifetime import Worlds, open_world
from tilewire.iris._logging import logger
from tilewire.iris._namespaces import Collectives, FusedGemms
from tilewire.iris._tracing import Tracing
from tilewire.runtime import DEFAULT_HEAP_SIZE, World, one_of, require_world, whole_number


class Iris(Factories):
    """One rank's symmetric heap of `heap_size` bytes, on the default process group. Collective.

    `allocator_type` is "torch" or "vmem", and decides only whether `as_symmetric` copies. Beyond Iris's
    arguments, `options` are those of `tw.init` (`mode`, `link`, `timeout`, `check`), and `world` is one to
    use in place of a new one, as under `tw.spawn`. Either way, `ctx.world` serves the rest of tilewire.
    """

    comm = None

    def __init__(
        self,
        heap_size: int = DEFAULT_HEAP_SIZE,
        allocator_type: str = "torch",
        *,
        world: World | None = None,
        **options: Any,
    ) -> None:
        self._allocator_type = str(os.environ.get("IRIS_ALLOCATOR") or allocator_type).lower()
        one_of("allocator_type (or IRIS_ALLOCATOR)", self._allocator_type, ("torch", "vmem"))
        self._worlds = worlds = _start(heap_size, options) if world is None else _borrow(world, options)
        self.world = world = worlds.world
        if world.node.size != world.size:
            raise ValueError(
                f"an Iris heap spans one machine, which holds {world.node.size} of these {world.size} ranks; "
                "use world=tw.init().node, or tilewire's own operations"
            )
        self.cur_rank, self.num_ranks = world.rank, world.size
        self.device, self.gpu_id = str(world.device), world.device.index or 0
        self.heap = Heap(worlds)
        self.heap_size = heap_size if worlds.owns_world else world._heap._regions.heap_size
        self.heap_bases, self._device_context = (
            worlds.keep_open_for(torch.tensor(words, dtype=torch.int64, device=world.device))
            for words in (self.heap.bases, [world.rank, world.size, *self.heap.bases, *[0] * TRACING_WORDS])
        )
        self.tracing = Tracing(world, self._device_context[-TRACING_WORDS:])

    @property
    def ccl(self) -> Collectives:
        """The collectives of `iris.ccl`, as methods."""
        return Collectives(self)

    @property
    def ops(self) -> FusedGemms:
        """The fused GEMMs of `iris.ops`, as methods."""
        return FusedGemms(self)

    def get_rank(self) -> int:
        """This rank's number."""
        return self.cur_rank

    def get_num_ranks(self) -> int:
        """The number of ranks, W."""
        return self.num_ranks

    def get_device(self) -> torch.device:
        """Where this rank's tensors live."""
        return self.world.device

    def get_device_id(self) -> int:
        """The index of this rank's GPU; 0 on a CPU."""
        return self.gpu_id

    def get_cu_count(self) -> int:
        """The compute units, or SMs, that this rank has."""
        return self.world._launcher.hardware.sms

    def get_heap_bases(self) -> torch.Tensor:
        """The (W,) int64 tensor that the device functions take: each rank's heap, as mapped here."""
        return self.heap_bases

    def get_device_context(self) -> torch.Tensor:
        """The (W + 19,) int64 tensor that `Context.initialize` takes: the rank, W, the bases and more."""
        return self._device_context

    def barrier(self, stream: Any = None, group: Any = None) -> None:
        """Wait for this rank's queued work, or only for `stream`'s, and then for the ranks of `group`."""
        world = self._worlds.of(group)
        if stream is None:
            world.barrier()
            return
        stream.synchronize()
        world._launcher.check_usable()
        device = world._launcher.device
        device.arrive(world._exchange("barrier(stream)", device.depart()))

    def device_barrier(self, group: Any = None) -> None:
        """Hold the current stream until every rank of `group` has got this far. The host does not wait."""
        # Every operation begins with a handshake among all ranks, and one on no data does nothing else.
        ops.broadcast(self.heap_bases[:0], self._worlds.of(group))

    def broadcast(self, value: Any, src: int = 0) -> Any:
        """The `value` of rank `src`, on every host; the others may give None.

        Tensors, arrays, numbers and lists of numbers come back as numpy arrays of their shape, and
        anything else as it is.
        """
        src = whole_number("src", src, 0, self.num_ranks - 1)
        sent = _as_sent(value) if self.cur_rank == src else None
        value = self.world._sync_and_gather(f"broadcast(src={src})", sent)[src]
        if value is None:
            raise ValueError(f"broadcast: rank {src} is the source, and must give a value; got None")
        return value

    def is_symmetric(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, of any shape, lies on this rank's heap. An empty one always does."""
        return self.heap.is_symmetric(tensor)

    def as_symmetric(self, external_tensor: torch.Tensor) -> torch.Tensor:
        """A symmetric tensor with the shape and values of a contiguous one on this device. Collective.

        With the "torch" allocator it is a copy. With "vmem", `external_tensor` moves to the heap, so that
        the two share their memory; other views of it could not follow, so there must be none.
        """
        if external_tensor.device != self.world.device or not external_tensor.is_contiguous():
            raise RuntimeError(
                f"as_symmetric takes a contiguous tensor on {self.device}; got one on "
                f"{external_tensor.device} with strides {external_tensor.stride()}"
            )
        movers = _sole_owners(external_tensor) if self._allocator_type == "vmem" else []
        tensor = self.empty(external_tensor.shape, dtype=external_tensor.dtype)
        tensor.copy_(external_tensor.detach())
        self.world.barrier()
        for mover in movers:
            mover.data = tensor.view(mover.shape)
        return tensor

    def debug(self, message: object) -> None:
        """Log a line at level `DEBUG`, tagged with this rank."""
        self._log(logging.DEBUG, message)

    def info(self, message: object) -> None:
        """Log a line at level `INFO`, tagged with this rank."""
        self._log(logging.INFO, message)

    def warning(self, message: object) -> None:
        """Log a line at level `WARNING`, tagged with this rank."""
        self._log(logging.WARNING, message)

    def error(self, message: object) -> None:
        """Log a line at level `ERROR`, tagged with this rank."""
        self._log(logging.ERROR, message)

    def _log(self, level: int, message: object) -> None:
        logger.log(level, message, extra={"rank": f"{self.cur_rank}/{self.num_ranks}"}, stacklevel=3)


def iris(
    heap_size: int = DEFAULT_HEAP_SIZE,
    allocator_type: str = "torch",
    *,
    world: World | None = None,
    **options: Any,
) -> Iris:
    """A new `Iris`, with a symmetric heap of `heap_size` bytes on each rank. Collective."""
    return Iris(heap_size, allocator_type, world=world, **options)


def _start(heap_size: int, options: dict[str, Any]) -> Worlds:
    if not dist.is_initialized():
        raise RuntimeError(
            "iris.iris needs the default process group: call torch.distributed.init_process_group first, "
            "or under tw.spawn use iris.iris(world=world)"
        )
    options.setdefault("mode", "cpu" if is_simulation_env() else "auto")
    if options["mode"] != "cpu":
        hip.set_device(get_device_id_for_rank(dist.get_rank()))
    return open_world(heap_size, **options)


def _borrow(world: World, options: dict[str, Any]) -> Worlds:
    require_world(world)
    if options:
        raise TypeError(f"a world that exists takes no options; got {options!r}")
    return Worlds(world)


def _sole_owners(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`tensor`, and the tensor that it is a reshape of. Raises if any other shares its memory."""
    owners, base, storage = [tensor], tensor._base, tensor.untyped_storage()
    if (
        base is not None
        and base.is_contiguous()
        and (base.dtype, base.numel()) == (tensor.dtype, tensor.numel())
    ):
        owners.append(base)
    if torch._C._storage_Use_Count(storage._cdata) > len(owners) + 1:  # `storage` itself is a user
        raise RuntimeError(
            'as_symmetric: with the "vmem" allocator the tensor moves to the heap, and other views of its '
            "memory would be left behind; take them afterwards, or give a clone"
        )
    return owners


def _as_sent(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        narrow = value.is_floating_point() and value.dtype != torch.float16 and value.itemsize < 4
        return (value.float() if narrow else value).numpy(force=True)  # numpy has no bf16 or fp8
    if isinstance(value, bool) or not isinstance(value, Number | list | tuple):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # ragged, or holding what numpy cannot
        return value
    return array if array.dtype.kind in "biufc" else value
