"""Iris's collectives, on 2-D tensors that need not be symmetric. W is the number of ranks in `group`.

Each waits for its peers on the device, so none needs a barrier before it. Each ends with a host barrier
among the group, unless `async_op` is true.
"""

from typing import Any

import torch

from tilewire import ops
from tilewire.iris._configs import ALL_REDUCE_ALGORITHMS, AllReduceWorkspace, Config, ReduceOp
from tilewire.iris._lifetime import HasWorlds
from tilewire.iris._shapes import matrix_shape, require_shape
from tilewire.iris._tiling import Tiling

__all__ = [
    "AllReduceWorkspace",
    "Config",
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "all_reduce_preamble",
    "all_to_all",
    "reduce_scatter",
]


def all_reduce_preamble(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    ctx: HasWorlds,
    config: Config | None = None,
    workspace: AllReduceWorkspace | None = None,
) -> AllReduceWorkspace:
    """The workspace of an all-reduce from (M, N) to (M, N). No call needs one."""
    shape = _check("all_reduce", output_tensor, input_tensor)
    workspace = workspace or AllReduceWorkspace()
    workspace.variant = (config or Config).all_reduce_variant
    workspace.shape, workspace.dtype, workspace.prepared = shape, input_tensor.dtype, True
    return workspace


def all_reduce(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    ctx: HasWorlds,
    op: ReduceOp | None = None,
    group: Any = None,
    async_op: bool = False,
    config: Config | None = None,
    workspace: AllReduceWorkspace | None = None,
) -> AllReduceWorkspace:
    """Sum the ranks' (M, N) inputs into every rank's (M, N) output."""
    _require_sum("all_reduce", op)
    workspace = all_reduce_preamble(output_tensor, input_tensor, ctx, config, workspace)
    algorithm = ALL_REDUCE_ALGORITHMS[config.all_reduce_variant] if config else "auto"
    world = ctx._worlds.of(group)
    ops.all_reduce(
        input_tensor.detach(), world, out=output_tensor, algorithm=algorithm, config=_tuning(config)
    )
    if not async_op:
        world.barrier()
    return workspace


def all_gather(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    ctx: HasWorlds,
    group: Any = None,
    async_op: bool = False,
    config: Config | None = None,
) -> None:
    """Stack the ranks' (M, N) inputs into every rank's (W * M, N) output."""
    world = ctx._worlds.of(group)
    _check("all_gather", output_tensor, input_tensor, world.size)
    ops.all_gather(input_tensor.detach(), world, out=output_tensor, config=_tuning(config))
    if not async_op:
        world.barrier()


def all_to_all(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    ctx: HasWorlds,
    group: Any = None,
    async_op: bool = False,
    config: Config | None = None,
) -> None:
    """Both are (M, W * N): block s of the columns of rank r's output is block r of rank s's input."""
    world = ctx._worlds.of(group)
    _, columns = _check("all_to_all", output_tensor, input_tensor)
    if columns % world.size:
        raise ValueError(f"all_to_all: {columns} columns do not divide among {world.size} ranks; pad them")
    blocks, out = (
        tensor.detach().unflatten(1, (world.size, columns // world.size)).transpose(0, 1)
        for tensor in (input_tensor, output_tensor)
    )
    ops.all_to_all(blocks, world, out=out, config=_tuning(config))
    if not async_op:
        world.barrier()


def reduce_scatter(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    ctx: HasWorlds,
    op: ReduceOp | None = None,
    group: Any = None,
    async_op: bool = False,
    config: Config | None = None,
) -> None:
    """Sum the ranks' (M, N) inputs, and write into each rank's (M, N) output only the tiles that it owns.

    Unless all ranks own equal ranges of whole rows, it costs an all-reduce.
    """
    _require_sum("reduce_scatter", op)
    rows, _ = _check("reduce_scatter", output_tensor, input_tensor)
    world, x, how = ctx._worlds.of(group), input_tensor.detach(), config or Config()
    tiling = Tiling(how.block_size_m, how.block_size_n, how.swizzle_size, how.all_reduce_distribution == 0)
    if own := tiling.own_rows(rows, world):
        ops.reduce_scatter(x, world, out=output_tensor.detach()[own], config=_tuning(config))
    else:
        tiling.copy_own_tiles(output_tensor, ops.all_reduce(x, world, config=_tuning(config)), world)
    if not async_op:
        world.barrier()


def _check(operation: str, output: torch.Tensor, input: torch.Tensor, copies: int = 1) -> tuple[int, int]:
    rows, columns = matrix_shape(operation, "input_tensor", input)
    require_shape(operation, "output_tensor", output, copies * rows, columns)
    if output.dtype != input.dtype:
        raise ValueError(
            f"{operation}: output_tensor must be {input.dtype}, as the input; got {output.dtype}"
        )
    return rows, columns


def _require_sum(operation: str, op: ReduceOp | None) -> None:
    if op not in (None, ReduceOp.SUM):
        raise ValueError(f"{operation}: op must be ReduceOp.SUM; got {op!r}. tw.{operation} has min and max")


def _tuning(config: Config | None) -> ops.Config | None:
    return ops.Config(comm_sms=config.comm_sms) if config else None
