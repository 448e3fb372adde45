"""torch's tensor factories, on the symmetric heap."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

Fill = Callable[[torch.Tensor], Any]


class Factories(ABC):
    """Each is collective, and returns once the tensor is filled on every rank.

    They take torch's arguments, `dtype` and `requires_grad` among them. Memory comes back once every rank
    has dropped the tensor and its views, and finished the work queued before that on all streams.
    """

    device: torch.device

    @abstractmethod
    def _allocate(self, name: str, like: torch.Tensor, fill: Fill | None) -> torch.Tensor: ...

    def _make(
        self, name: str, args: tuple[Any, ...], options: dict[str, Any], fill: Fill | None
    ) -> torch.Tensor:
        asked = options.pop("device", None)
        if asked is not None and torch.device(asked) not in (self.device, torch.device(self.device.type)):
            raise ValueError(f"world.{name} allocates on {self.device}; got device={asked!r}")
        if options.get("out") is not None:
            raise TypeError(f"world.{name} makes a new tensor, and takes no out=")
        # torch checks the arguments and settles shape and type, before any rank is waited for.
        like = getattr(torch, name)(*args, **options, device="meta")
        if like.layout != torch.strided:
            raise ValueError(f"world.{name} makes only strided tensors; got {like.layout}")
        return self._allocate(name, like, fill).requires_grad_(like.requires_grad)

    def empty(self, *size: Any, **options: Any) -> torch.Tensor:
        """A symmetric tensor of shape `size` whose values are not set."""
        return self._make("empty", size, options, None)

    def zeros(self, *size: Any, **options: Any) -> torch.Tensor:
        """A symmetric tensor of shape `size`, all zero."""
        return self._make("zeros", size, options, torch.Tensor.zero_)

    def ones(self, *size: Any, **options: Any) -> torch.Tensor:
        """A symmetric tensor of shape `size`, all one."""
        return self._make("ones", size, options, lambda out: out.fill_(1))

    def full(self, size: Any, fill_value: Any, **options: Any) -> torch.Tensor:
        """A symmetric tensor of shape `size`, all `fill_value`, which may differ by rank."""
        return self._make("full", (size, fill_value), options, lambda out: out.fill_(fill_value))

    def arange(self, *bounds: Any, **options: Any) -> torch.Tensor:
        """A symmetric vector, as `torch.arange(end)` or `torch.arange(start, end, step)`."""
        named = {key: options[key] for key in ("start", "end", "step") if key in options}
        return self._make("arange", bounds, options, lambda out: torch.arange(*bounds, **named, out=out))

    def linspace(self, start: Any, end: Any, steps: int, **options: Any) -> torch.Tensor:
        """A symmetric vector of `steps` evenly spaced values from `start` to `end`."""
        line = (start, end, steps)
        return self._make("linspace", line, options, lambda out: torch.linspace(*line, out=out))

    def rand(self, *size: Any, generator: torch.Generator | None = None, **options: Any) -> torch.Tensor:
        """A symmetric tensor of shape `size`, uniform on [0, 1). Each rank draws its own values."""
        return self._make("rand", size, options, lambda out: out.uniform_(generator=generator))

    def randn(self, *size: Any, generator: torch.Generator | None = None, **options: Any) -> torch.Tensor:
        """A symmetric tensor of shape `size`, standard normal. Each rank draws its own values."""
        return self._make("randn", size, options, lambda out: out.normal_(generator=generator))

    def randint(self, *bounds: Any, generator: torch.Generator | None = None, **options: Any) -> torch.Tensor:
        """A symmetric tensor of integers, as `torch.randint(high, size)` or `(low, high, size)`."""
        named = {key: options[key] for key in ("low", "high", "size") if key in options}
        return self._make(
            "randint",
            bounds,
            options,
            lambda out: torch.randint(*bounds, **named, generator=generator, out=out),
        )

    def empty_like(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        """A symmetric tensor with the shape and type of `input`, whose values are not set."""
        return self._make("empty_like", (input,), options, None)

    def zeros_like(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        """A symmetric tensor with the shape and type of `input`, all zero."""
        return self._make("zeros_like", (input,), options, torch.Tensor.zero_)
