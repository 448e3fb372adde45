"""Collectives in two levels: through the heap within a node, and over the network between nodes.

A rank exchanges data only with the ranks that have its local rank on the other nodes, and only its own share.
Each collective is a generator that yields its transfers, so that `interleave` can run GEMMs beside them.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from tilewire.ops.config import Config
from tilewire.ops.op import Algorithm, cdiv
from tilewire.runtime import Cluster, NetworkGroup, Transfer

Stages = Iterator[Transfer | Callable[[], None]]  # transfers, and local work that waits for no other rank

_ALIGNMENT = 16  # elements in a share, so that kernels stay vectorised
_SMALLEST_CHUNK_BYTES = 4 << 20  # below this, a transfer's latency outweighs what overlap hides
_MOST_CHUNKS = 8


def interleave(network: NetworkGroup, chunks: Iterable[Stages]) -> None:
    """A software pipeline: each round starts one more chunk, and advances all that have started by a stage.

    A round's transfers run beside its local work, but never beside the node's collectives, which lie between
    the stages. Their kernels and NCCL's both hold SMs while they wait for other ranks, and ranks that started
    them in different orders could deadlock.
    """
    waiting, started = iter(chunks), list[Stages]()
    while started := [*started, *islice(waiting, 1)]:
        stages = {chunk: stage for chunk in started if (stage := next(chunk, None))}
        with network.carrying([stage for stage in stages.values() if isinstance(stage, Transfer)]):
            for stage in stages.values():
                if not isinstance(stage, Transfer):
                    stage()
        started = list(stages)


def by_rank(tensor: Tensor, dim: int, ranks: int) -> Tensor:
    """A view [ranks, ...] of the equal slices along `dim`."""
    return torch.unflatten(tensor, dim, (ranks, tensor.shape[dim] // ranks)).movedim(dim, 0)


def by_batch_and_rank(tensor: Tensor, dim: int, ranks: int) -> Tensor:
    """As [batches, ranks, rows, columns], for a tensor whose dimension `dim` is split among `ranks`."""
    batches, rows = math.prod(tensor.shape[:dim]), math.prod(tensor.shape[dim:-1]) // ranks
    return tensor.reshape(batches, ranks, rows, tensor.shape[-1])


def flat(tensor: Tensor) -> Tensor:
    """The node's collectives get vectors, so that calls of every shape share their kernels."""
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


class Hierarchy:
    """One call in a cluster. `asked` is the algorithm that the user named, if it is one of a single node."""

    def __init__(
        self, world: Cluster, asked: Algorithm | None, config: Config | None, overlaps: bool
    ) -> None:
        self.node, self.rank, self.size = world.node, world.rank, world.size
        self.nodes, self.config, self._overlaps = world._network.nodes, config or Config(), overlaps
        self.exchange = world._exchange  # of Python values, between the hosts
        # What the node's collectives are given.
        self.node_algorithm = "pipelined" if asked and asked.traffic.copies else "auto"
        self.node_config = Config(comm_sms=self.config.comm_sms) if self.config.comm_sms else None

    def row_chunks(self, rows: int, message_bytes: int) -> list[slice]:
        """The rows for a GEMM to multiply at a time."""
        if not self._overlaps or rows == 0:
            return [slice(rows)]
        count = min(max(1, message_bytes // _SMALLEST_CHUNK_BYTES), _MOST_CHUNKS)
        length = (self.config.block_m or 0) * (self.config.group_m or 1) or cdiv(rows, count * 16) * 16
        return [slice(start, start + length) for start in range(0, rows, length)]

    def by_local_rank(self, slices: Tensor) -> Tensor:
        """[ranks, ...] as [local ranks, nodes, ...]."""
        return torch.unflatten(slices, 0, (self.nodes, self.node.size)).transpose(0, 1)

    def padded(self, x: Tensor) -> Tensor:
        """Flat, with an equal share for every rank."""
        missing = -x.numel() % (self.size * _ALIGNMENT)
        if not missing:
            return flat(x)
        padded = x.new_zeros(x.numel() + missing)
        padded[: x.numel()] = flat(x)
        return padded

    def gather_from_nodes(self, x: Tensor) -> Generator[Transfer, None, Tensor]:
        parts = x.new_empty(self.nodes, x.numel())
        yield Transfer("all_gather", x, parts)
        return parts

    def swap_with_nodes(self, x: Tensor) -> Generator[Transfer, None, Tensor]:
        parts = x.new_empty(self.nodes, x.numel() // self.nodes)
        yield Transfer("all_to_all", x, parts)
        return parts
