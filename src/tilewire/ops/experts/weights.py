"""One rank's experts: their weights, biases and activation."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from tilewire.ops import core
from tilewire.ops.experts.grouped_gemm import ACTIVATIONS
from tilewire.runtime import one_of


class Experts(NamedTuple):
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str | Callable[[Tensor], Tensor]

    @property
    def gate(self) -> str | None:
        """The activation, if the first GEMM applies it."""
        return self.activation if isinstance(self.activation, str) else None

    def activate(self, product: Tensor) -> Tensor:
        """What is left to do between the GEMMs."""
        if isinstance(self.activation, str):
            return product
        return _activated(self.activation, product, self.down.shape[2])

    def autocast(self) -> "Experts":
        gate_up, down, gate_up_bias, down_bias = [core.autocast(tensor) for tensor in self[:4]]
        return Experts(gate_up, down, gate_up_bias, down_bias, self.activation)

    def require_fit(self, x: Tensor) -> None:
        gate_up, down, _, _, activation = self
        if not callable(activation):
            one_of("moe: activation", activation, tuple(ACTIVATIONS))
        core.require_dtype("moe", "x", x, core.FLOATS)
        for name, tensor in zip(("gate_up", "down", "gate_up_bias", "down_bias"), self[:4], strict=True):
            if isinstance(tensor, Tensor):
                core.require_dtype("moe", name, tensor, (x.dtype,))
            elif tensor is not None or not name.endswith("bias"):
                raise TypeError(f"moe: {name} must be a tensor; got {type(tensor)}")
        fits = down.ndim == gate_up.ndim == 3 and down.shape[:2] == gate_up.shape[::2] == (
            len(down),
            x.shape[1],
        )
        if not fits or (self.gate and gate_up.shape[1] != 2 * down.shape[2]):
            raise ValueError(
                f"moe: with H = {x.shape[1]}, gate_up must be (E/W, 2I, H) and down (E/W, H, I); "
                f"got {tuple(gate_up.shape)} and {tuple(down.shape)}"
            )
        if down.numel() == 0 or gate_up.numel() == 0:
            raise ValueError(f"moe: E/W, H and I must each be at least 1; got {tuple(down.shape)}")
        for name, weight, bias in (("gate_up", gate_up, self.gate_up_bias), ("down", down, self.down_bias)):
            if bias is not None and bias.shape != weight.shape[:2]:
                raise ValueError(
                    f"moe: {name}_bias must be {tuple(weight.shape[:2])}; got {tuple(bias.shape)}"
                )

    def with_aligned_rows(self) -> "Experts":
        """Grouped GEMMs take rows of whole 16-byte units. Zeros change neither a sum nor a gated product."""
        gate_up, down, gate_up_bias, down_bias, activation = self
        blocks, wide, narrow = 2 if self.gate else 1, gate_up.shape[1], down.shape[2]
        more_h, more_n, more_i = [
            -n % (16 // down.element_size()) for n in (down.shape[1], wide // blocks, narrow)
        ]
        if not (more_h or more_n or more_i):
            return self

        def padded(product: Tensor) -> Tensor:
            assert callable(activation)
            return pad(_activated(activation, product[:, :wide], narrow), (0, more_i))

        if gate_up_bias is not None:
            gate_up_bias = pad(gate_up_bias.unflatten(1, (blocks, -1)), (0, more_n)).flatten(1)
        return Experts(
            pad(gate_up.unflatten(1, (blocks, -1)), (0, more_h, 0, more_n)).flatten(1, 2),
            pad(down, (0, more_i, 0, more_h)),
            gate_up_bias,
            None if down_bias is None else pad(down_bias, (0, more_h)),
            self.gate or padded,
        )


def _activated(function: Callable[[Tensor], Tensor], product: Tensor, width: int) -> Tensor:
    rows = function(product)
    if rows.shape != (len(product), width):
        raise ValueError(
            f"moe: down takes rows of {width}, but the activation made {tuple(rows.shape)} "
            f"from {tuple(product.shape)}"
        )
    return rows.to(product.dtype).contiguous()
