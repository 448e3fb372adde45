"""Iris's fused GEMMs, on 2-D tensors of any size that need not be symmetric.

A bias has one value for each row. The output may have a wider type than the operands. Each ends with a host
barrier, unless `async_op` is true.
"""

import torch

from tilewire import ops
from tilewire.iris._configs import MATMUL_ALL_REDUCE_ALGORITHMS, FusedConfig, FusedWorkspace
from tilewire.iris._left_out import refuse
from tilewire.iris._lifetime import HasWorlds
from tilewire.iris._shapes import matrix_shape, require_shape
from tilewire.iris._tiling import Tiling

__all__ = [
    "FusedConfig",
    "FusedWorkspace",
    "all_gather_matmul",
    "all_gather_matmul_hbm_buffer",
    "all_gather_matmul_hbm_buffer_preamble",
    "all_gather_matmul_preamble",
    "matmul_all_gather",
    "matmul_all_reduce",
    "matmul_all_reduce_preamble",
    "matmul_reduce_scatter",
    "matmul_reduce_scatter_preamble",
]


def matmul_all_reduce(
    ctx: HasWorlds,
    output_tensor: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    async_op: bool = False,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
    *,
    bias: torch.Tensor | None = None,
) -> FusedWorkspace:
    """The sum over ranks of `A @ B`, on every rank: (M, K) and (K, N) give (M, N). `bias` is (M,)."""
    workspace = matmul_all_reduce_preamble(ctx, output_tensor, A, B, config, workspace)
    out, a, b, bias = _operands(workspace, output_tensor, A, B, bias, config)
    algorithm = MATMUL_ALL_REDUCE_ALGORITHMS[config.all_reduce_variant] if config else "auto"
    ops.matmul_all_reduce(a, b, ctx.world, out=out, algorithm=algorithm, config=_tuning(config))
    if bias is not None:
        out += bias[:, None]
    if not async_op:
        ctx.world.barrier()
    return workspace


def matmul_reduce_scatter(
    ctx: HasWorlds,
    output_tensor: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    async_op: bool = False,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
    *,
    bias: torch.Tensor | None = None,
) -> FusedWorkspace:
    """As `matmul_all_reduce`, but each rank's (M, N) output gets only its own consecutive run of tiles.

    It has half the traffic if all ranks own equal ranges of whole rows, and otherwise as much.
    """
    workspace = matmul_reduce_scatter_preamble(ctx, output_tensor, A, B, config, workspace)
    out, a, b, bias = _operands(workspace, output_tensor, A, B, bias, config)
    world, how = ctx.world, config or FusedConfig()
    tiling = Tiling(how.block_size_m, how.block_size_n, how.group_size_m)
    if own := tiling.own_rows(len(out), world):
        ops.matmul_reduce_scatter(a, b, world, out=out[own], config=_tuning(config))
        if bias is not None:
            out[own] += bias[own, None]
    else:
        total = ops.matmul_all_reduce(a, b, world, config=_tuning(config))
        tiling.copy_own_tiles(out, total if bias is None else total.add_(bias[:, None]), world)
    if not async_op:
        ctx.world.barrier()
    return workspace


def matmul_all_gather(
    ctx: HasWorlds,
    output_tensor: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    bias: torch.Tensor | None = None,
    async_op: bool = False,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
) -> FusedWorkspace:
    """All ranks' `A @ B`, stacked on every rank: (M/W, K) and (K, N) give (M, N). `bias` is (M/W,)."""
    workspace = _describe("matmul_all_gather", ctx, A, B, workspace, m_shards=ctx.world.size)
    out, a, b, bias = _operands(workspace, output_tensor, A, B, bias, config)
    # Transposed, rows become the columns that ours gathers and gives a bias to.
    ops.matmul_all_gather(b.T, a.T, ctx.world, bias=bias, out=out.T, config=_tuning(config))
    if not async_op:
        ctx.world.barrier()
    return workspace


def all_gather_matmul(
    ctx: HasWorlds,
    output_tensor: torch.Tensor,
    A_sharded: torch.Tensor,
    B: torch.Tensor,
    bias: torch.Tensor | None = None,
    async_op: bool = False,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
) -> FusedWorkspace:
    """All ranks' `A_sharded`, side by side, times `B`: (M, K/W) and (K, N) give (M, N). `bias` is (M,).

    It gathers and then multiplies; `tw.all_gather_matmul`, which gathers along M, overlaps the two.
    """
    workspace = _describe("all_gather_matmul", ctx, A_sharded, B, workspace, k_shards=ctx.world.size)
    out, a, b, bias = _operands(workspace, output_tensor, A_sharded, B, bias, config)
    gathered = ops.all_gather(a, ctx.world, dim=1)
    if bias is None:
        torch.mm(gathered, b, out=out)
    else:
        torch.addmm(bias[:, None], gathered, b, out=out)
    if not async_op:
        ctx.world.barrier()
    return workspace


def all_gather_matmul_hbm_buffer(
    ctx: HasWorlds,
    output_tensor: torch.Tensor,
    A_sharded: torch.Tensor,
    B: torch.Tensor,
    bias: torch.Tensor | None = None,
    async_op: bool = False,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
    num_fetch_sms: int | None = None,
    k_per_flag: int | None = None,
    fetch_block_m: int | None = None,
    fetch_block_k: int | None = None,
    staged_a_layout: str = "k_contiguous",
    num_warps: int = 8,
    num_stages: int = 2,
    num_fetch_stages: int | None = None,
    first_stage_fetch_sms: int | None = None,
    trace: bool = False,
) -> FusedWorkspace:
    """`all_gather_matmul`: (M, K/W) and (K, N) give (M, N). The further tuning arguments have no effect."""
    if trace:
        refuse("trace=True")
    return all_gather_matmul(ctx, output_tensor, A_sharded, B, bias, async_op, config, workspace)


def matmul_all_reduce_preamble(
    ctx: HasWorlds,
    C: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
) -> FusedWorkspace:
    """The workspace for `C` (M, N), `A` (M, K) and `B` (K, N). No call needs one."""
    variant = (config or FusedConfig).all_reduce_variant
    return _describe("matmul_all_reduce", ctx, A, B, workspace, variant=variant)


def matmul_reduce_scatter_preamble(
    ctx: HasWorlds,
    C: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    config: FusedConfig | None = None,
    workspace: FusedWorkspace | None = None,
) -> FusedWorkspace:
    """The workspace for `C` (M, N), `A` (M, K) and `B` (K, N). No call needs one."""
    return _describe("matmul_reduce_scatter", ctx, A, B, workspace, variant="two_shot")


def all_gather_matmul_preamble(
    ctx: HasWorlds, A_sharded: torch.Tensor, B: torch.Tensor, config: FusedConfig | None = None
) -> FusedWorkspace:
    """The workspace for `A_sharded` (M, K/W) and `B` (K, N). No call needs one."""
    return _describe("all_gather_matmul", ctx, A_sharded, B, None, k_shards=ctx.world.size)


def all_gather_matmul_hbm_buffer_preamble(
    ctx: HasWorlds,
    A_sharded: torch.Tensor,
    B: torch.Tensor,
    config: FusedConfig | None = None,
    k_per_flag: int | None = None,
    staged_a_layout: str = "k_contiguous",
) -> FusedWorkspace:
    """`all_gather_matmul_preamble`. The further tuning arguments have no effect."""
    return all_gather_matmul_preamble(ctx, A_sharded, B, config)


def _describe(
    operation: str,
    ctx: HasWorlds,
    a: torch.Tensor,
    b: torch.Tensor,
    workspace: FusedWorkspace | None,
    *,
    m_shards: int = 1,
    k_shards: int = 1,
    variant: str = "",
) -> FusedWorkspace:
    (m, k), (_, n) = matrix_shape(operation, "A", a), matrix_shape(operation, "B", b)
    require_shape(operation, "B", b, k * k_shards, n)
    if a.dtype != b.dtype:
        raise ValueError(f"{operation}: A and B must have one type; got {a.dtype} and {b.dtype}")
    workspace = workspace or FusedWorkspace()
    workspace.operation, workspace.shape = operation, (m * m_shards, n, k * k_shards)
    workspace.dtype, workspace.world_size = a.dtype, ctx.world.size
    workspace.variant, workspace.prepared = variant, True
    return workspace


def _operands(
    call: FusedWorkspace,
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    config: FusedConfig | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The four tensors, checked, in the output's type and outside autograd."""
    require_shape(call.operation, "output_tensor", out, *call.shape[:2])
    if torch.promote_types(a.dtype, out.dtype) != out.dtype:
        raise ValueError(f"{call.operation}: output_tensor must be {a.dtype} or wider; got {out.dtype}")
    uses_tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if uses_tf32 and config and not config.allow_tf32:
        raise ValueError(
            f"{call.operation}: allow_tf32=False, but TF32 follows torch's setting, which is on; "
            'set torch.backends.cuda.matmul.fp32_precision = "ieee"'
        )
    if bias is not None:
        require_shape(call.operation, "bias, with a value for each row of A,", bias, len(a))
        bias = bias.detach().to(out.dtype)
    return out.detach(), a.detach().to(out.dtype), b.detach().to(out.dtype), bias


def _tuning(config: FusedConfig | None) -> ops.Config | None:
    return ops.Config(gemm_sms=config.num_sms) if config else None
