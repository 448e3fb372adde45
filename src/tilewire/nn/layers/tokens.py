"""Cutting a sequence of any length among the ranks, and joining it again."""

from bisect import bisect_right
from collections import deque
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.compiler import is_dynamo_compiling

from tilewire import ops
from tilewire.nn.layers.layout import pad
from tilewire.nn.layers.operators import all_gather_for_shards
from tilewire.ops.core import own_slice
from tilewire.runtime import World

SEQUENCE = -2  # the dimension of an activation that sequence parallelism splits
_REMEMBERED = 4096  # forward passes of changing length whose backward passes may still come


def token_dim(x: Tensor) -> int:
    """Token ids have no features."""
    return SEQUENCE if x.is_floating_point() else -1


class Tokens:
    """A sequence is padded to a multiple of the ranks while it is in slices. This remembers by how much.

    A checkpoint recomputes a layer from slices, perhaps after a sequence of another length has gone through.
    Autograd numbers its nodes in order, so the node that is running tells which forward pass is meant.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.to_prefetch: ref[Any] | None = None  # autograd's node of the last block, if that is narrow
        self._latest = 0
        self._history = deque([(-1, 0)], _REMEMBERED)  # from which node on each padding held
        self._recomputed: tuple[int, int] | None = None

    @property
    def padding(self) -> int:
        if is_dynamo_compiling() or (node := _running_node()) is None:
            return self._latest
        if self._recomputed and self._recomputed[0] == node:
            return self._recomputed[1]
        return self._history[max(bisect_right(self._history, node, key=lambda entry: entry[0]) - 1, 0)][1]

    def _set_padding(self, padding: int) -> None:
        if is_dynamo_compiling():
            # A compiled checkpoint does not run this again, so it cannot go wrong there.
            _disable_side_effect_safety_checks_for_current_subtracer(self._set_latest, padding)
        elif (node := _running_node()) is not None:
            self._recomputed = (node, padding)
        else:
            self._latest = padding
            if padding != self._history[-1][1]:
                self._history.append((torch.autograd._get_sequence_nr(), padding))

    def _set_latest(self, padding: int) -> None:
        self._latest = padding

    def split(self, x: Tensor) -> Any:
        """This rank's slice. The padding repeats a real token, so that no layer makes a NaN of it."""
        dim, ranks = token_dim(x), self.world.size
        padding = next(n for n in range(ranks) if (x.shape[dim] + n) % ranks == 0)  # a constant if compiled
        self._set_padding(padding)
        if padding:
            x = torch.cat([x, *[x.narrow(dim, -1, 1)] * padding], dim)
        return own_slice(x, dim, self.world._name)

    def gather(self, x: Tensor) -> Tensor:
        return self.trim(ops.all_gather(x, self.world, dim=token_dim(x)))

    def gather_for_shards(self, x: Tensor) -> Tensor:
        """As `gather`, for a result of whose gradient each rank will have a part."""
        return self.trim(all_gather_for_shards(x, token_dim(x), self.world._name))

    def pad(self, x: Tensor) -> Tensor:
        return pad(x, SEQUENCE, self.padding)

    def trim(self, x: Tensor) -> Tensor:
        dim, padding = token_dim(x), self.padding
        return x.narrow(dim, 0, x.shape[dim] - padding).contiguous() if padding else x


def _running_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
