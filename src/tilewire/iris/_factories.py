"""Iris's tensor factories: its arguments, defaults and errors, over the world's."""

from typing import Any

import torch

from tilewire.iris._heap import Heap
from tilewire.runtime import World

_DIMENSIONS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def _shape(size: Any) -> tuple[int, ...]:
    while isinstance(size, tuple | list) and len(size) == 1:
        size = size[0]
    return tuple(size) if isinstance(size, tuple | list) else (size,)


class Factories:
    """Each is collective, and returns once the tensor is filled on every rank.

    `device` is None, "cuda" or this rank's device, and `layout` is strided. `out` is a symmetric tensor with
    the result's type and element count: it is filled on this rank alone, and a view of it is returned.
    `pin_memory` is ignored.
    """

    world: World
    heap: Heap
    gpu_id: int

    def zeros(
        self,
        *size: Any,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size`, all zero."""
        return self._make("zeros", (_shape(size),), out, dtype, layout, device, requires_grad)

    def ones(
        self,
        *size: Any,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size`, all one."""
        return self._make("ones", (_shape(size),), out, dtype, layout, device, requires_grad)

    def empty(
        self,
        *size: Any,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size` whose values are not set."""
        common = (out, dtype, layout, device, requires_grad)
        if _DIMENSIONS.get(memory_format, len(_shape(size))) != len(_shape(size)):
            memory_format = torch.contiguous_format  # as in Iris, where torch would refuse
        return self._make("empty", (_shape(size),), *common, memory_format=memory_format)

    def full(
        self,
        size: Any,
        fill_value: Any,
        *,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size`, all `fill_value`; by default int64 for an int or a bool."""
        dtype = dtype or (torch.int64 if isinstance(fill_value, int) else None)
        return self._make("full", (_shape(size), fill_value), out, dtype, layout, device, requires_grad)

    def zeros_like(
        self,
        input: torch.Tensor,
        *,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: Any = None,
        requires_grad: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        """A symmetric tensor with the shape of `input`, all zero; by default with its type and strides."""
        common = (None, dtype, layout or input.layout, device, requires_grad)
        return self._make("zeros_like", (input,), *common, memory_format=memory_format)

    def rand(
        self,
        *size: Any,
        generator: torch.Generator | None = None,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size`, uniform on [0, 1)."""
        common = (out, dtype, layout, device, requires_grad)
        return self._make("rand", (_shape(size),), *common, generator=generator)

    def randn(
        self,
        *size: Any,
        generator: torch.Generator | None = None,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size`, standard normal."""
        common = (out, dtype, layout, device, requires_grad)
        return self._make("randn", (_shape(size),), *common, generator=generator)

    def randint(
        self,
        *args: Any,
        generator: torch.Generator | None = None,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
    ) -> torch.Tensor:
        """A symmetric tensor of integers, as `randint(high, size)` or `randint(low, high, size)`."""
        if len(args) not in (2, 3):
            raise ValueError(f"randint takes (high, size) or (low, high, size); got {args!r}")
        common = (out, dtype or torch.int64, layout, device, requires_grad)
        return self._make("randint", (*args[:-1], _shape(args[-1])), *common, generator=generator)

    def arange(
        self,
        start: Any = 0,
        end: Any = None,
        step: Any = 1,
        *,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
    ) -> torch.Tensor:
        """A symmetric vector, never empty, from `start` to before `end`. `out` is returned as it is."""
        start, end = (0, start) if end is None else (start, end)
        if (end - start) * step <= 0:
            raise ValueError(f"arange needs a step that leads from {start} towards {end}; got step={step}")
        values = self._make("arange", (start, end, step), out, dtype, layout, device, requires_grad)
        return values if out is None else out.requires_grad_(requires_grad)

    def linspace(
        self,
        start: Any,
        end: Any,
        steps: Any,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: Any = None,
        requires_grad: bool = False,
    ) -> torch.Tensor:
        """A symmetric (steps,) vector, evenly spaced from `start` to `end`; complex if either is."""
        ends = [bound.item() if isinstance(bound, torch.Tensor) else bound for bound in (start, end)]
        return self._make("linspace", (*ends, *_shape(steps)), out, dtype, layout, device, requires_grad)

    def uniform(
        self, size: Any, low: float = 0.0, high: float = 1.0, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """A symmetric tensor of shape `size`, uniform on [low, high)."""
        tensor = self.empty(size, dtype=dtype).uniform_(low, high)
        self.world.barrier()
        return tensor

    def _make(
        self,
        name: str,
        args: tuple[Any, ...],
        out: torch.Tensor | None,
        dtype: torch.dtype | None,
        layout: torch.layout,
        device: Any,
        requires_grad: bool,
        **options: Any,
    ) -> torch.Tensor:
        own = self.world.device
        # A program that expects a card for each rank names the rank's, also where ranks share one.
        cards = [name for card in (self.gpu_id, self.world.rank) for name in (f"cuda:{card}", str(card))]
        if device is not None and str(device) not in ("cuda", str(own), *cards):
            raise RuntimeError(f"{name}: the heap is on {own}; got device={device!r}, use None or 'cuda'")
        if layout != torch.strided:
            raise ValueError(f"{name}: layout must be torch.strided; got {layout}")
        if out is None:
            return self.heap._make(name, *args, dtype=dtype, requires_grad=requires_grad, **options)

        values = getattr(torch, name)(*args, dtype=dtype, device=own, **options)
        if (out.numel(), out.dtype) != (values.numel(), values.dtype):
            raise RuntimeError(
                f"{name}: out must have {values.numel()} elements of {values.dtype}; "
                f"got {out.numel()} of {out.dtype}"
            )
        if not self.heap.is_symmetric(out):
            raise RuntimeError(f"{name}: out is not on the symmetric heap; allocate it with ctx.empty")
        view = out.detach().view(values.shape)
        return (view if name == "empty" else view.copy_(values)).requires_grad_(requires_grad)
