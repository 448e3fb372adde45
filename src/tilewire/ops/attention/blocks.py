"""A rank's attention as blocks of queries and keys, each of which one of torch's kernels takes whole."""

from typing import NamedTuple

from torch import Tensor

from tilewire.ops.attention import local
from tilewire.ops.attention.local import Attended, Gradients
from tilewire.runtime import World

ALL = slice(None)


class Call(NamedTuple):
    """The arguments of `attention` that are not tensors."""

    world: World
    causal: bool
    scale: float
    layout: str


class Block(NamedTuple):
    """A `causal` block is square, and lies on the diagonal. In any other, every query sees every key."""

    queries: slice = ALL
    keys: slice = ALL
    causal: bool = False

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
        return local.attend(q[:, :, self.queries], k[:, :, self.keys], v[:, :, self.keys], self.causal, scale)

    def gradients(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, whole: Attended, scale: float
    ) -> Gradients:
        grad, q, out, lse = (x[:, :, self.queries] for x in (grad, q, *whole))
        k, v = k[:, :, self.keys], v[:, :, self.keys]
        return local.gradients(grad, q, k, v, Attended(out, lse), self.causal, scale)
