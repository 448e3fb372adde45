"""The experts' GEMMs: one rank's rows, grouped by expert, times each expert's weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewire.kernels.gemm.mainloop import GemmSpec
from tilewire.kernels.moe.experts import tilewire_grouped_gemm
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import Plan, Shaped, dispatch, register
from tilewire.ops.matmul.descriptors import operand
from tilewire.ops.matmul.gemm import precision, schedule_tiles
from tilewire.ops.op import LOCAL, Algorithm, GemmShape, Machine, Op, Problem, Spec
from tilewire.ops.tuning import cost_model
from tilewire.ops.tuning.heuristics import stages_that_fit
from tilewire.ops.tuning.tiles import Tile, holds_large_tiles
from tilewire.runtime import Launch, World, describe

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}

_TILES = {16: Tile(16, 128, 128), 64: Tile(64, 256, 64), 128: Tile(128, 256, 64)}  # by their rows
_PLAIN_TILE = Tile(64, 64, 32)


def tile_rows(mean_rows: float) -> int:
    """Each expert's rows are padded to whole tiles, so those are about as tall as its share of the rows."""
    return 16 if mean_rows <= 16 else 64 if mean_rows <= 96 else 128


def infer(
    ranks: int,
    rows: Shaped,
    weight: Shaped,
    bias: Shaped | None,
    offsets: Shaped,
    block_m: int,
    activation: str | None,
) -> Problem:
    result = Spec((rows.shape[0], weight.shape[1] // (2 if activation else 1)), rows.dtype)
    options = (("block_m", block_m), ("activation", activation))
    return Problem(OP, rows.dtype, (tuple(weight.shape),), options, (result,), token_dim=None)


def _ones(rows: Tensor) -> Tensor:
    """A bias is the weight of an input that is 1. A grouped GEMM takes no narrower input than this."""
    return rows.new_ones(len(rows), 16 // rows.element_size())


def by_torch(
    rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, activation: str | None
) -> Tensor:
    """`weight` is (experts, N, K). With an activation it is the gate and then the up projection."""
    product = torch._grouped_mm(rows, weight.mT, offsets)
    if bias is not None:
        ones = _ones(rows)
        product = product + by_torch(
            ones, functional.pad(bias[..., None], (0, ones.shape[1] - 1)), None, offsets, None
        )
    if activation is None:
        return product
    gate, up = product.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def by_our_gemm(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    activation: str | None,
    world: World,
    block_m: int,
    config: Config | None,
) -> Tensor:
    """Every offset is a multiple of `block_m`."""
    result: Tensor = dispatch(
        OP, world, (rows, weight, bias, offsets), (block_m, activation), None, "auto", config
    )
    return result


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """It multiplies by the gate and up projections again, as their products were never stored."""
    (rows, weight, bias, offsets), (for_rows, for_weight, for_bias, *_) = (
        ctx.saved_tensors,
        ctx.needs_input_grad,
    )
    activation = ctx.options[1]
    grad = grad.contiguous()
    if activation:
        gate, up = by_torch(rows, weight, bias, offsets, None).chunk(2, -1)
        pull_back = torch.func.vjp(lambda gate, up: ACTIVATIONS[activation](gate) * up, gate, up)[1]
        grad = torch.cat(pull_back(grad), -1)
    grad_rows = torch._grouped_mm(grad, weight, offsets) if for_rows else None
    grad_weight = torch._grouped_mm(grad.T, rows, offsets) if for_weight else None
    grad_bias = torch._grouped_mm(grad.T, _ones(rows), offsets)[..., 0] if for_bias else None
    return grad_rows, grad_weight, grad_bias, None


def _settle(asked: KernelConfig, block_m: int, blocks: int, itemsize: int, machine: Machine) -> KernelConfig:
    """The gate and the up projection are two `blocks`, which together are as wide as a tile."""
    is_tuned = holds_large_tiles(machine) and itemsize == 2
    usual = _TILES.get(block_m, _PLAIN_TILE) if is_tuned else _PLAIN_TILE
    tile = Tile(block_m, blocks * (asked.block_n or usual.n // blocks), asked.block_k or usual.k)
    stages = asked.num_stages or stages_that_fit(tile, itemsize, machine)
    warps = asked.num_warps or (8 if tile.m * tile.n > 128 * 192 else 4)
    return KernelConfig(
        block_m, tile.n // blocks, tile.k, 1, asked.group_m or 8, stages, warps, asked.gemm_sms, 0
    )


def _grouped(
    plan: Plan,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    out: Tensor,
    block_m: int,
    activation: str | None,
) -> None:
    blocks = weight.chunk(2, 1) if activation else (weight,)
    bias = None if bias is None else plan.dense(bias)

    def launch(block_m: int) -> Launch:
        config = _settle(plan.config, block_m, len(blocks), rows.element_size(), plan)
        a, a_transposed = operand(plan, rows, (block_m, config.block_k))
        bs, transposed = zip(
            *(operand(plan, b.mT, (config.block_k, config.block_n)) for b in blocks), strict=True
        )
        c = describe(out, [1, *out.shape], [out.numel(), out.shape[1], 1], [1, block_m, config.block_n // 2])
        shape = GemmShape(1, len(out), out.shape[1], rows.shape[1])
        schedule = schedule_tiles(shape, config, shards=1, first_shard=None, halves=False, slow_link=False)
        exact = "ieee" if plan.mode == "cpu" else precision(rows)
        spec = GemmSpec(*config[:3], a_transposed, transposed[0], exact, gated=activation is not None)
        args = (
            a,
            bs[0],
            bs[1] if activation else None,
            bias,
            c,
            offsets,
            len(offsets),
            schedule._replace(paced=0),
        )
        constants = {
            "SPEC": spec,
            "ACTIVATION": activation,
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        }
        return Launch(tilewire_grouped_gemm, schedule.programs, args, constants)

    plan.call(launch(block_m))
    if not plan.config.block_m:
        plan.compile_once(
            (OP, rows.dtype, activation, bias is None, plan.config), lambda: map(launch, _TILES)
        )


OP = register(
    Op(
        "moe_experts(Tensor rows, Tensor weight, Tensor? bias, Tensor offsets, SymInt block_m, "
        "str? activation) -> Tensor",
        infer=infer,
        reference=by_torch,
        backward=_backward,
        save=lambda result, *inputs: inputs[:4],
        algorithms={"sequential": Algorithm(_grouped, LOCAL, cost_model.collective)},
        token_inputs=0,
        ragged=True,
        settings=precision,
    )
)
