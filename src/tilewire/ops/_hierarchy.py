"""Collectives in two levels: through the heap within a node, and along the rail between nodes.

A rank exchanges data only with the ranks that have its place on the other nodes, and only its own share.
Each collective is a generator that yields its transfers, so that `interleave` can run GEMMs beside them.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from tilewire.ops._all_gather import all_gather
from tilewire.ops._all_to_all import all_to_all
from tilewire.ops._arguments import dense
from tilewire.ops._broadcast import broadcast
from tilewire.ops._config import Config
from tilewire.ops._reduce_scatter import reduce_scatter
from tilewire.runtime import Cluster, NetworkGroup, Transfer

Legs = Iterator[Transfer | Callable[[], None]]  # transfers, and local work that waits for no other rank

_ALIGNMENT = 16  # elements in a share, so that kernels stay vectorised


def interleave(rail: NetworkGroup, chunks: Iterable[Legs]) -> None:
    """A software pipeline: each round starts one more chunk, and advances all that have started by one leg.

    A round's transfers run beside its local work, but never beside the node's collectives, which lie between
    the legs. Their kernels and NCCL's both hold SMs while they wait for other ranks, and ranks that started
    them in different orders could deadlock.
    """
    waiting, started = iter(chunks), list[Legs]()
    while started := [*started, *islice(waiting, 1)]:
        legs = {chunk: leg for chunk in started if (leg := next(chunk, None))}
        with rail.carrying([leg for leg in legs.values() if isinstance(leg, Transfer)]):
            for leg in legs.values():
                if not isinstance(leg, Transfer):
                    leg()
        started = list(legs)


def by_rank(tensor: Tensor, dim: int, ranks: int) -> Tensor:
    """A view [ranks, ...] of the equal slices along `dim`."""
    return torch.unflatten(tensor, dim, (ranks, tensor.shape[dim] // ranks)).movedim(dim, 0)


def _averages_twice(x: Tensor) -> bool:
    """Within each node and then across them, where a node's sum could overflow."""
    return x.dtype == torch.float16


class Hierarchy:
    """The node's collectives get flat tensors, so that calls of every shape share their kernels."""

    def __init__(self, world: Cluster, algorithm: str, config: Config | None) -> None:
        self._node, self._network, self._ranks = world.node, world._network, world.size
        self._nodes, self._places = world._network.nodes, world.node.size
        self._algorithm = "pipelined" if algorithm == "pipelined" else "auto"
        self._config = Config(comm_sms=config.comm_sms) if config and config.comm_sms else None

    def all_reduce(self, x: Tensor, out: Tensor, op: str) -> Legs:
        """`out` is contiguous, and may be `x`."""
        whole = self._padded(x)
        share = self._reduce_in_node(whole, op)
        if self._nodes == 2:  # then one transfer sends no more than two would
            parts = yield from self._gather_from_nodes(share)
            share = self._combine(parts, op)
        else:
            parts = yield from self._swap_with_nodes(share)
            share = yield from self._gather_from_nodes(self._combine(parts, op))
        self._gather_unpadded(share, out)

    def reduce_scatter(self, slices: Tensor, out: Tensor, op: str) -> Legs:
        """`slices` is [ranks, *out.shape]."""
        share = self._reduce_in_node(self._by_place(slices).reshape(-1), op)
        parts = yield from self._swap_with_nodes(share)
        out.copy_(self._combine(parts, op).view(out.shape))

    def all_gather(self, x: Tensor, slices: Tensor) -> Legs:
        """`slices` is [ranks, *x.shape]."""
        parts = yield from self._gather_from_nodes(dense(x).view(-1))
        by_place = self._by_place(slices)
        by_place.copy_(self._gather_in_node(parts).view(by_place.shape))

    def all_to_all(self, slices: Tensor, out: Tensor) -> Legs:
        """First to the right place on this node, then to the right node. `slices` is [ranks, ...]."""
        arrived = all_to_all(self._by_place(slices).reshape(-1), self._node, config=self._config)
        by_source = arrived.view(self._places, self._nodes, slices[0].numel())
        parts = yield from self._swap_with_nodes(by_source.transpose(0, 1).contiguous())
        out.copy_(parts.view(out.shape))

    def broadcast(self, x: Tensor, out: Tensor, src: int) -> Legs:
        node, (home, place) = self._node, divmod(src, self._places)
        whole = broadcast(self._padded(x), node, src=place, config=self._config)
        share = by_rank(whole, 0, node.size)[node.rank]
        yield Transfer("broadcast", share, share, home)
        self._gather_unpadded(share, out)

    def _by_place(self, slices: Tensor) -> Tensor:
        return torch.unflatten(slices, 0, (self._nodes, self._places)).transpose(0, 1)

    def _padded(self, x: Tensor) -> Tensor:
        flat, missing = dense(x).view(-1), -x.numel() % (self._ranks * _ALIGNMENT)
        if not missing:
            return flat
        padded = flat.new_zeros(len(flat) + missing)
        padded[: len(flat)] = flat
        return padded

    def _gather_unpadded(self, share: Tensor, out: Tensor) -> None:
        if out.numel() == share.numel() * self._places:
            self._gather_in_node(share, out.view(-1))
        else:
            out.view(-1).copy_(self._gather_in_node(share)[: out.numel()])

    def _gather_in_node(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        whole: Tensor = all_gather(
            x.view(-1), self._node, out=out, algorithm=self._algorithm, config=self._config
        )
        return whole

    def _reduce_in_node(self, x: Tensor, op: str) -> Tensor:
        op = "sum" if op == "avg" and not _averages_twice(x) else op
        algorithm = self._algorithm if op == "sum" else "auto"
        share: Tensor = reduce_scatter(x, self._node, op=op, algorithm=algorithm, config=self._config)
        return share

    def _gather_from_nodes(self, x: Tensor) -> Generator[Transfer, None, Tensor]:
        parts = x.new_empty(self._nodes, x.numel())
        yield Transfer("all_gather", x, parts)
        return parts

    def _swap_with_nodes(self, x: Tensor) -> Generator[Transfer, None, Tensor]:
        parts = x.new_empty(self._nodes, x.numel() // self._nodes)
        yield Transfer("all_to_all", x, parts)
        return parts

    def _combine(self, parts: Tensor, op: str) -> Tensor:
        """In fp32 and in node order. NCCL's own reductions promise neither, nor equal bits on all ranks."""
        combine = {"min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
        total = parts[0].float() if parts.is_floating_point() else parts[0]
        for part in parts[1:]:
            total = combine(total, part)
        if op == "avg":
            count = self._nodes if _averages_twice(parts) else self._ranks
            total = torch.div(total, count, rounding_mode=None if total.is_floating_point() else "trunc")
        return total.to(parts.dtype)
