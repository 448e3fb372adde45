"""Importing this registers `ep_implementation="tilewire"` for the expert parallelism of `transformers`."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from tilewire import ops
from tilewire.nn.layers.experts import are_experts, run_experts
from tilewire.nn.layers.mesh import world_of
from tilewire.ops.core import own_slice

try:
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface
except ImportError as error:
    raise ImportError(
        f"transformers {transformers.__version__} has no ep_implementation; install 5.27 or later, or shard "
        "the experts with tw.nn.parallelize"
    ) from error


class _ExpertParallel(EPImplementation):
    """The ranks of a tensor-parallel group hold one batch, and each sends its own slice of that."""

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts, self._suits_moe = experts, are_experts(experts)
        self._world = world_of(ep_mesh)
        self._tensor_world = self._world if self.shares_batch else None
        if not self.shares_batch and tp_mesh.size() > 1:
            self._tensor_world = world_of(tp_mesh)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        x, ids, weights, world = hidden_states, top_k_index, top_k_weights, self._tensor_world
        if self.shares_batch and self._suits_moe:
            return run_experts(self._experts, x, ids, weights, self._world, replicated=True)
        if world is None:
            return self._exchange(x, ids, weights)
        padding = (0, 0, 0, -len(x) % world.size)
        padded = pad(x, padding), pad(ids, padding, value=-1), pad(weights, padding)
        own = self._exchange(*(own_slice(tensor, 0, world._name) for tensor in padded))
        return ops.all_gather(own, world)[: len(x)]

    def _exchange(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        world = self._world
        if self._suits_moe:
            return run_experts(self._experts, x, ids, weights, world)
        # Other experts, such as quantised ones, run their own code. It needs a row even if none came.
        rows, route = ops.dispatch(x, ids, world, experts=self._experts.num_experts * world.size)
        numbers = torch.arange(len(rows) + 1, device=x.device)[:, None]
        chosen = torch.bucketize(numbers, route.offsets[:-1], right=True)
        results = self.experts_forward(pad(rows, (0, 0, 0, 1)), chosen, weights.new_ones(chosen.shape))
        return ops.combine(results[:-1].to(x.dtype), weights, route, world)


EPImplementationInterface.register("tilewire", _ExpertParallel)
