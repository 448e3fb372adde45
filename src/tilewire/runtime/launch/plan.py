"""Launch plans: all that a call queues, worked out once for each layout of its tensors.

An operation describes its work on placeholders, which are meta tensors that it may view and slice. The
builder notes which of the call's tensors each argument is a part of. A warm call only fills in addresses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.language import layout
from tilewire.runtime.launch.launcher import NOT_SYMMETRIC, Launcher
from tilewire.runtime.steps import Action, Copy, Launch, Step, View, Wait, describe, holds_tensors

_SEQUENCE_PER_CALL: int = 1 << layout.SEQUENCE_BITS.value


@dataclass(slots=True)
class LaunchPlan:
    """It keeps none of a call's tensors alive."""

    launcher: Launcher
    temporaries: list[tuple[tuple[int, ...], torch.dtype]]
    actions: list[Action]
    side_streams: int
    kernels: list[Any]  # as the device loaded them

    def allocate(self, tensors: list[Tensor]) -> list[Tensor]:
        """Add the plan's own tensors to the call's arguments."""
        device = self.launcher.device.torch_device
        for shape, dtype in self.temporaries:
            tensors.append(torch.empty(size=shape, dtype=dtype, device=device))  # by name parses faster
        return tensors

    def queue(self, tensors: Sequence[Tensor]) -> None:
        streams = self.launcher.stream_handles(self.side_streams)
        for action in self.actions:
            action(tensors, streams)

    def __call__(self) -> None:
        """Queue a plan that was built on real tensors, and so has no arguments."""
        self.queue(self.allocate([]))


class _Buffer(NamedTuple):
    """What a placeholder's storage stands for: a slot of the call, or else a rank's heap."""

    root: Tensor
    start: int  # of `root` in its storage, in bytes
    slot: int | None
    heap_offset: int | None = None  # of `root`
    rank: int = 0


def _storage(placeholder: Tensor) -> int:
    return int(placeholder.untyped_storage()._cdata)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _placeholder_like(tensor: Tensor) -> Tensor:
    shift = -(-(tensor.data_ptr() % 16) // tensor.element_size())
    if tensor.is_contiguous() and not shift:  # the stride of a dimension of length 1 is set right, too
        like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    else:
        last = sum(max(n - 1, 0) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
        like = torch.empty(shift + last + 1, dtype=tensor.dtype, device="meta")
        like = like.as_strided(tensor.shape, tensor.stride(), shift)
    like = like.conj() if tensor.is_conj() else like
    return torch._neg_view(like) if tensor.is_neg() else like


class PlanBuilder:
    """A `dry_run` loads the kernels and builds nothing. Ranks compare a call by its `signature`."""

    def __init__(self, launcher: Launcher, signature: int = 0, *, dry_run: bool = False) -> None:
        self.rank, self.size, self.mode, self.link = (
            launcher.rank,
            launcher.size,
            launcher.mode,
            launcher.link,
        )
        self.hardware, self.speeds, self.has_atomics = (
            launcher.hardware,
            launcher.speeds,
            launcher.has_atomics,
        )
        self.workspace_bytes = launcher.regions.workspace_size
        self._launcher, self._device, self._signature = launcher, launcher.device, signature
        self.dry_run = dry_run
        self._plan = LaunchPlan(launcher, [], [], 0, [])
        self._buffers: dict[int, _Buffer] = {}
        self._slots: list[Tensor] = []
        self._heaps: dict[int, Tensor] = {}

    def build(self) -> LaunchPlan:
        return self._plan

    def argument(self, tensor: Tensor) -> Tensor:
        """A placeholder for the call's next argument. All of these come before the first `empty`."""
        return self._add_slot(_placeholder_like(tensor), self._launcher.heap_offset(tensor))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A placeholder for a tensor that each call allocates."""
        self._plan.temporaries.append((tuple(shape), dtype))
        return self._add_slot(torch.empty(shape, dtype=dtype, device="meta"), None)

    def slot_of(self, placeholder: Tensor) -> int:
        slot = self._buffers[_storage(placeholder)].slot
        assert slot is not None
        return slot

    def workspace(self, dtype: torch.dtype) -> Tensor:
        """The whole workspace, as a vector. Every call finds it free on every rank, and must leave it so."""
        return self._region(self._launcher.regions.workspace, self.workspace_bytes, dtype)

    def packet_buffers(self) -> Tensor:
        regions = self._launcher.regions
        return self._region(regions.packets, regions.workspace - regions.packets, torch.int64)

    def on_peer(self, symmetric: Tensor, peer: int) -> Tensor:
        """The same part of `peer`'s heap, for a copy engine."""
        offset = self._heap_offset(symmetric)
        assert offset is not None
        heap = self._heap(peer).view(symmetric.dtype)
        return heap.as_strided(symmetric.shape, symmetric.stride(), offset // symmetric.element_size())

    def offset_of(self, placeholder: Tensor) -> int:
        """A number that is equal on two ranks if the tensors start at the same symmetric address."""
        offset, unit = self._heap_offset(placeholder), layout.OFFSET_UNIT.value
        return NOT_SYMMETRIC if offset is None or offset % unit or offset // unit >> 31 else offset // unit

    def in_host_memory(self, placeholder: Tensor) -> bool:
        return self.link == "host" and self._heap_offset(placeholder) is not None

    def same_start(self, first: Tensor, second: Tensor) -> bool:
        return _storage(first) == _storage(second) and _start(first) == _start(second)

    def copy(self, dst: Tensor, src: Tensor) -> None:
        """`dst.copy_(src)` on the current stream, between two calls."""
        self._add(self._device.bind_strided_copy, dst, src)

    def clone(self, x: Tensor) -> Tensor:
        """A placeholder for a dense copy of `x`."""
        self.copy(copy := self.empty(x.shape, x.dtype), x)
        return copy

    def compute(self, function: Callable[..., object], *args: Tensor | None) -> None:
        """A function of torch's operations, on the current stream, between two calls.

        Never within one: torch may load a kernel, which blocks all threads while a peer's kernel spins.
        """
        self._add(lambda *bound: self._device.bind_torch(function, bound), *args)

    def call(self, *steps: Step) -> None:
        """One numbered call of the world's protocol."""
        steps = tuple(map(self._on_its_stream, steps))
        launches = [step for step in steps if isinstance(step, Launch)]
        unclaimed = _SEQUENCE_PER_CALL - sum(launch.programs for launch in launches)
        unjoined = {step.stream for step in steps} - {0}
        self._plan.side_streams = max(self._plan.side_streams, *unjoined, 0)
        self._thread_barrier()
        for side in sorted(unjoined):
            self._wait(side, 0)
        for step in steps:
            if isinstance(step, Wait):
                self._wait(step.stream, step.other)
                unjoined -= {step.other} if step.stream == 0 else set()
            elif isinstance(step, Copy):
                self._add(self._device.bind_copy, step.dst, step.src, step.stream)
            else:
                if step.holds_back_copies:
                    # Threads share the hardware's queues: nothing may wait there ahead of its producer.
                    self._thread_barrier()
                self._launch(step, self._signature << 32 | unclaimed)
                unclaimed = 0
                if step.dependent and step.stream:
                    self._wait(0, step.stream)
                    unjoined.discard(step.stream)
        for side in sorted(unjoined):
            self._wait(0, side)
        self._thread_barrier()

    def _on_its_stream(self, step: Step) -> Step:
        without_pdl = isinstance(step, Launch) and step.dependent and not self.hardware.supports_pdl
        return replace(step, stream=1) if without_pdl else step

    def _launch(self, launch: Launch, launch_token: int) -> None:
        peers = self._launcher.peers
        kernel = self._device.load(launch, (*launch.args, peers, launch_token))
        if not self.dry_run:
            args = (*map(self._bound, launch.args), peers, launch_token)
            self._plan.kernels.append(kernel)
            self._plan.actions.append(self._device.bind_launch(kernel, launch, args))

    def _wait(self, stream: int, other: int) -> None:
        self._add(self._device.bind_wait, stream, other)

    def _thread_barrier(self) -> None:
        if self.mode == "split":
            launcher = self._launcher
            self._plan.actions.append(lambda tensors, streams: launcher.thread_barrier())

    def _add(self, bind: Callable[..., Action], *args: Any) -> None:
        if not self.dry_run:
            self._plan.actions.append(bind(*map(self._bound, args)))

    def _add_slot(self, root: Tensor, heap_offset: int | None) -> Tensor:
        self._buffers[_storage(root)] = _Buffer(root, _start(root), len(self._slots), heap_offset)
        self._slots.append(root)
        return root

    def _heap(self, rank: int) -> Tensor:
        if rank not in self._heaps:
            root = self._heaps[rank] = torch.empty(
                self._launcher.regions.end, dtype=torch.uint8, device="meta"
            )
            self._buffers[_storage(root)] = _Buffer(root, 0, None, 0, rank)
        return self._heaps[rank]

    def _region(self, start: int, nbytes: int, dtype: torch.dtype) -> Tensor:
        return (
            self._heap(self.rank)
            .view(dtype)
            .as_strided((nbytes // dtype.itemsize,), (1,), start // dtype.itemsize)
        )

    def _heap_offset(self, placeholder: Tensor) -> int | None:
        buffer = self._buffers[_storage(placeholder)]
        if buffer.heap_offset is None:
            return None
        return buffer.heap_offset + _start(placeholder) - buffer.start

    def _bound(self, arg: Any) -> Any:
        """`arg`, with a `View` for a part of the call's tensors, and a real tensor for a part of a heap."""
        if type(arg) is TensorDescriptor:
            return describe(self._bound(arg.base), arg.shape, arg.strides, arg.block_shape)
        if not isinstance(arg, Tensor):
            return arg._make(map(self._bound, arg)) if holds_tensors(arg) else arg
        buffer = self._buffers.get(_storage(arg))
        if buffer is None:
            assert arg.device == self._device.torch_device, "a placeholder was copied behind the plan's back"
            return arg
        root, offset, form = buffer.root, _start(arg) - buffer.start, (arg.shape, arg.stride(), arg.dtype)
        if buffer.slot is not None:
            is_whole = arg is root or (not offset and form == (root.shape, root.stride(), root.dtype))
            return View(buffer.slot, offset, *form, is_whole)
        part: Tensor | None = self._launcher.heap_parts.get(key := (buffer.rank, offset, form))
        if part is None:
            with torch.inference_mode(False):  # later calls may write it in any mode
                part = View(0, offset, *form, is_whole=False).of([self._device.heaps[buffer.rank]])
            self._launcher.heap_parts[key] = part
        return part


def plan_launch(launcher: Launcher, launch: Launch, signature: int = 0) -> LaunchPlan:
    """One kernel, on real tensors."""
    builder = PlanBuilder(launcher, signature)
    builder.call(launch)
    return builder.build()
