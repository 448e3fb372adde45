"""Dispatch and combine as a PyTorch program makes them, from torch's operations and our all-to-all."""

import torch
from torch import Tensor

from tilewire.ops import all_to_all
from tilewire.runtime import World


def _weighted(slots: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(weights[:, None].to(slots.dtype), slots.view(*weights.shape, -1))[:, 0]


class Sorted:
    """A row travels for each slot, and the host waits to learn how many go where."""

    def __init__(self, world: World, own_experts: int) -> None:
        self._world, self._experts = world, torch.arange(own_experts, device=world.device).repeat(world.size)

    def dispatch(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The rows, and where each expert's end."""
        world, slots = self._world, ids.flatten()
        ours = torch.zeros_like(self._experts).scatter_add_(0, slots, torch.ones_like(slots))
        theirs = all_to_all(ours, world)
        self._sent, self._received = torch.stack([ours, theirs]).view(2, world.size, -1).sum(2).tolist()
        self._by_rank = slots.argsort(stable=True)
        rows = all_to_all(
            x[self._by_rank // ids.shape[1]], world, scatter_sizes=self._sent, gather_sizes=self._received
        )
        self._by_expert = self._experts.repeat_interleave(theirs, output_size=len(rows)).argsort(stable=True)
        return rows[self._by_expert], theirs.view(world.size, -1).sum(0).cumsum(0, dtype=torch.int32)

    def combine(self, rows: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        by_source = rows[self._by_expert.argsort()]
        home = all_to_all(by_source, self._world, scatter_sizes=self._received, gather_sizes=self._sent)
        return out.copy_(_weighted(home[self._by_rank.argsort()], weights))


class Padded:
    """For a graph, in which sizes are fixed: every token goes to every rank, and each sends back its sum."""

    def __init__(self, world: World, own_experts: int) -> None:
        self._world, self._experts = world, torch.arange(own_experts, device=world.device)

    def _from_everyone(self, x: Tensor) -> Tensor:
        gathered: Tensor = all_to_all(x.repeat(self._world.size, 1), self._world)
        return gathered

    def dispatch(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self._experts)
        experts = self._from_everyone(ids).flatten() - self._world.rank * count
        self._elsewhere = (experts < 0) | (experts >= count)
        experts, self._order = experts.masked_fill(self._elsewhere, count).sort(stable=True)
        ends = torch.searchsorted(experts, self._experts, right=True, out_int32=True)
        return self._from_everyone(x)[self._order // ids.shape[1]], ends

    def combine(self, rows: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        slots = (
            torch.empty_like(rows).index_copy_(0, self._order, rows).masked_fill_(self._elsewhere[:, None], 0)
        )
        sums = all_to_all(_weighted(slots, self._from_everyone(weights)), self._world)
        return torch.sum(sums.view(-1, *out.shape), 0, out=out)
