"""`ctx.ccl` and `ctx.ops`: the functions of those modules, with the context filled in."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewire.iris import ccl, ops
from tilewire.iris._configs import AllReduceWorkspace, Config, FusedConfig, FusedWorkspace, ReduceOp
from tilewire.iris._lifetime import HasWorlds


@dataclass(frozen=True)
class Collectives:
    """The functions of `iris.ccl`, on one context."""

    _ctx: HasWorlds

    def all_reduce(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        op: ReduceOp | None = None,
        group: Any = None,
        async_op: bool = False,
        config: Config | None = None,
        workspace: AllReduceWorkspace | None = None,
    ) -> AllReduceWorkspace:
        """`iris.ccl.all_reduce`: (M, N) to (M, N)."""
        return ccl.all_reduce(output_tensor, input_tensor, self._ctx, op, group, async_op, config, workspace)

    def all_reduce_preamble(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        config: Config | None = None,
        workspace: AllReduceWorkspace | None = None,
    ) -> AllReduceWorkspace:
        """`iris.ccl.all_reduce_preamble`: (M, N) to (M, N)."""
        return ccl.all_reduce_preamble(output_tensor, input_tensor, self._ctx, config, workspace)

    def all_gather(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any = None,
        async_op: bool = False,
        config: Config | None = None,
    ) -> None:
        """`iris.ccl.all_gather`: (M, N) to (W * M, N)."""
        ccl.all_gather(output_tensor, input_tensor, self._ctx, group, async_op, config)

    def all_to_all(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any = None,
        async_op: bool = False,
        config: Config | None = None,
    ) -> None:
        """`iris.ccl.all_to_all`: (M, W * N) to (M, W * N), by blocks of columns."""
        ccl.all_to_all(output_tensor, input_tensor, self._ctx, group, async_op, config)

    def reduce_scatter(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        op: ReduceOp | None = None,
        group: Any = None,
        async_op: bool = False,
        config: Config | None = None,
    ) -> None:
        """`iris.ccl.reduce_scatter`: (M, N) to this rank's tiles of (M, N)."""
        ccl.reduce_scatter(output_tensor, input_tensor, self._ctx, op, group, async_op, config)


@dataclass(frozen=True)
class FusedGemms:
    """The functions of `iris.ops`, on one context."""

    _ctx: HasWorlds

    def matmul_all_reduce(
        self,
        output_tensor: Tensor,
        A: Tensor,
        B: Tensor,
        bias: Tensor | None = None,
        async_op: bool = False,
        config: FusedConfig | None = None,
        workspace: FusedWorkspace | None = None,
    ) -> FusedWorkspace:
        """`iris.ops.matmul_all_reduce`: (M, K) and (K, N) give (M, N)."""
        return ops.matmul_all_reduce(self._ctx, output_tensor, A, B, async_op, config, workspace, bias=bias)

    def matmul_reduce_scatter(
        self,
        output_tensor: Tensor,
        A: Tensor,
        B: Tensor,
        bias: Tensor | None = None,
        async_op: bool = False,
        config: FusedConfig | None = None,
        workspace: FusedWorkspace | None = None,
    ) -> FusedWorkspace:
        """`iris.ops.matmul_reduce_scatter`: (M, K) and (K, N) give this rank's tiles of (M, N)."""
        return ops.matmul_reduce_scatter(
            self._ctx, output_tensor, A, B, async_op, config, workspace, bias=bias
        )

    def matmul_all_gather(
        self,
        output_tensor: Tensor,
        A: Tensor,
        B: Tensor,
        bias: Tensor | None = None,
        async_op: bool = False,
        config: FusedConfig | None = None,
        workspace: FusedWorkspace | None = None,
    ) -> FusedWorkspace:
        """`iris.ops.matmul_all_gather`: (M/W, K) and (K, N) give (M, N)."""
        return ops.matmul_all_gather(self._ctx, output_tensor, A, B, bias, async_op, config, workspace)

    def all_gather_matmul(
        self,
        output_tensor: Tensor,
        A_sharded: Tensor,
        B: Tensor,
        bias: Tensor | None = None,
        async_op: bool = False,
        config: FusedConfig | None = None,
        workspace: FusedWorkspace | None = None,
    ) -> FusedWorkspace:
        """`iris.ops.all_gather_matmul`: (M, K/W) and (K, N) give (M, N)."""
        return ops.all_gather_matmul(
            self._ctx, output_tensor, A_sharded, B, bias, async_op, config, workspace
        )
