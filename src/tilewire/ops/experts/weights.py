"""One rank's experts: their weights, biases, scales and activation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.ops import core, fp8
from tilewire.ops.experts.grouped_gemm import ACTIVATIONS
from tilewire.ops.op import cdiv
from tilewire.runtime import one_of


class Projection(NamedTuple):
    """`weight` is (experts, N, K)."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None

    def operand(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows as its GEMM takes them, and their scales."""
        if self.scale is None:
            return rows, None
        is_gfx942 = self.weight.dtype in fp8.GFX942_TYPES
        return fp8.quantize(
            rows, group=fp8.GROUP, dtype=(fp8.GFX942_TYPES if is_gfx942 else fp8.OCP_TYPES)[0]
        )

    def autocast(self) -> "Projection":
        return Projection(core.autocast(self.weight), core.autocast(self.bias), self.scale)

    def require_types(self, name: str, dtype: torch.dtype, is_scaled: bool) -> None:
        wanted = (("", fp8.FP8 if is_scaled else (dtype,)), ("_bias", (dtype,)), ("_scale", (torch.float32,)))
        for tensor, (suffix, allowed) in zip(self, wanted, strict=True):
            if isinstance(tensor, Tensor):
                core.require_dtype("moe", name + suffix, tensor, allowed)
            elif tensor is not None or not suffix:
                raise TypeError(f"moe: {name}{suffix} must be a tensor; got {type(tensor)}")

    def require_shapes(self, name: str, is_scaled: bool) -> None:
        experts, n, k = self.weight.shape
        if self.bias is not None and self.bias.shape != (experts, n):
            raise ValueError(f"moe: {name}_bias must be {(experts, n)}; got {tuple(self.bias.shape)}")
        blocks, got = (experts, cdiv(n, fp8.GROUP), cdiv(k, fp8.GROUP)), self.scale
        if is_scaled and (got is None or got.shape != blocks):
            raise ValueError(
                f"moe: {name}_scale must be {blocks}, a scale for each block of {fp8.BLOCK}; "
                f"got {None if got is None else tuple(got.shape)}"
            )

    def aligned(self) -> "Projection":
        """With a copy of the weight, unless its rows or its columns are contiguous and 16-byte aligned."""
        weight = self.weight
        (between, *within), unit = weight.stride(), 16 // weight.element_size()
        # The compiler cannot trace an offset, and aligns its inputs itself.
        start = 0 if torch.compiler.is_dynamo_compiling() else weight.storage_offset()
        if min(within) == 1 and all(n % unit == 0 for n in (start, between, max(within))):
            return self
        return Projection(weight.clone(memory_format=torch.contiguous_format), self.bias, self.scale)

    def padded(self, blocks: int, more_n: int, more_k: int) -> "Projection":
        """With more rows in each of its `blocks`."""
        weight = pad(self.weight.unflatten(1, (blocks, -1)), (0, more_k, 0, more_n)).flatten(1, 2)
        if self.bias is None:
            return Projection(weight)
        return Projection(weight, pad(self.bias.unflatten(1, (blocks, -1)), (0, more_n)).flatten(1))


class Experts(NamedTuple):
    gate_up: Projection
    down: Projection
    activation: str | Callable[[Tensor], Tensor]

    @property
    def hidden(self) -> int:
        return self.down.weight.shape[1]

    @property
    def width(self) -> int:
        return self.down.weight.shape[2]

    @property
    def gate(self) -> str | None:
        """The activation, if the first GEMM applies it."""
        return self.activation if isinstance(self.activation, str) else None

    def activate(self, product: Tensor) -> Tensor:
        """What is left to do between the GEMMs."""
        return (
            product if isinstance(self.activation, str) else _activated(self.activation, product, self.width)
        )

    def autocast(self) -> "Experts":
        return Experts(self.gate_up.autocast(), self.down.autocast(), self.activation)

    def require_fit(self, x: Tensor) -> None:
        if not callable(self.activation):
            one_of("moe: activation", self.activation, tuple(ACTIVATIONS))
        core.require_dtype("moe", "x", x, core.FLOATS)
        gate_up, down, named = (
            self.gate_up.weight,
            self.down.weight,
            {"gate_up": self.gate_up, "down": self.down},
        )
        is_scaled = (
            getattr(gate_up, "dtype", None) in fp8.FP8
            or self.gate_up.scale is not None
            or self.down.scale is not None
        )
        for name, projection in named.items():
            projection.require_types(name, x.dtype, is_scaled)
        fits = down.ndim == gate_up.ndim == 3 and down.shape[:2] == gate_up.shape[::2] == (
            len(down),
            x.shape[1],
        )
        if not fits or (self.gate and gate_up.shape[1] != 2 * self.width):
            raise ValueError(
                f"moe: with H = {x.shape[1]}, gate_up must be (E/W, 2I, H) and down (E/W, H, I); "
                f"got {tuple(gate_up.shape)} and {tuple(down.shape)}"
            )
        if down.numel() == 0 or gate_up.numel() == 0:
            raise ValueError(f"moe: E/W, H and I must each be at least 1; got {tuple(down.shape)}")
        if is_scaled and (self.width % fp8.GROUP or gate_up.shape[1] % fp8.GROUP or self.hidden % 16):
            raise ValueError(
                f"moe: in fp8, I must be a multiple of {fp8.GROUP} and H of 16; "
                f"got {self.width} and {self.hidden}"
            )
        for name, projection in named.items():
            projection.require_shapes(name, is_scaled)

    def with_aligned_rows(self) -> "Experts":
        """Grouped GEMMs take rows of whole 16-byte units. Zeros change neither a sum nor a gated product."""
        (gate_up, down, activation), blocks = self, 2 if self.gate else 1
        wide, unit = gate_up.weight.shape[1], 16 // down.weight.element_size()
        more_h, more_n, more_i = [-length % unit for length in (self.hidden, wide // blocks, self.width)]
        if not (more_h or more_n or more_i):
            return Experts(gate_up.aligned(), down.aligned(), activation)

        def padded(product: Tensor) -> Tensor:
            assert callable(activation)
            return pad(_activated(activation, product[:, :wide], self.width), (0, more_i))

        return Experts(
            gate_up.padded(blocks, more_n, more_h), down.padded(1, more_h, more_i), self.gate or padded
        )


def _activated(function: Callable[[Tensor], Tensor], product: Tensor, width: int) -> Tensor:
    rows = function(product)
    if rows.shape != (len(product), width):
        raise ValueError(
            f"moe: down takes rows of {width}, but the activation made {tuple(rows.shape)} "
            f"from {tuple(product.shape)}"
        )
    return rows.to(product.dtype).contiguous()
