"""The experts' GEMMs: one rank's rows, grouped by expert, times each expert's weight."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn import functional

from tilewire.kernels.gemm.mainloop import GemmSpec
from tilewire.kernels.gemm.scales import Scales
from tilewire.kernels.moe import experts as kernels
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.core import Plan, Shaped, dispatch, register
from tilewire.ops.fp8 import GROUP, require_fp8_type
from tilewire.ops.matmul.descriptors import destination, operand, row_major
from tilewire.ops.matmul.gemm import precision, schedule_tiles
from tilewire.ops.op import LOCAL, Algorithm, GemmShape, Machine, Op, Problem, Spec, ragged
from tilewire.ops.transport import chunks
from tilewire.ops.transport.links import has_slow_link
from tilewire.ops.tuning import cost_model
from tilewire.ops.tuning.heuristics import stages_that_fit
from tilewire.ops.tuning.tiles import Tile
from tilewire.runtime import Launch, World

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}

_TILES = {16: Tile(16, 128, 128), 64: Tile(64, 256, 64), 128: Tile(128, 256, 64)}  # Hopper's, by their rows
_PLAIN_TILE, _SMALL_TILE, _FP8_TILE = Tile(128, 128, 32), Tile(64, 64, 32), Tile(128, GROUP, GROUP)
_UNITS_IN_PANEL = 2


def tile_rows(mean_rows: float) -> int:
    """Each expert's rows are padded to whole tiles, so those are about as tall as its share of the rows."""
    return 16 if mean_rows <= 16 else 64 if mean_rows <= 96 else 128


def every_tile(config: Config) -> list[dict[str, Any]]:
    return [{}] if config.block_m or config.batch_invariant else [{"block_m": rows} for rows in _TILES]


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """torch runs its grouped GEMM in any type, but traces it only in bf16."""
    is_opaque = a.dtype != torch.bfloat16 and (torch.compiler.is_dynamo_compiling() or type(a) is not Tensor)
    product: Tensor = (_opaque_grouped_mm if is_opaque else torch._grouped_mm)(a, b, offsets)
    return product


@custom_op("tilewire::grouped_mm", mutates_args=())
def _opaque_grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offsets).contiguous()


@_opaque_grouped_mm.register_fake
def _grouped_product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """If `b` is a matrix, the groups divide K, and each has a product of its own."""
    return a.new_empty(*(offsets.shape if b.ndim == 2 else ()), a.shape[0], b.shape[-1])


def _grouped_mm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    (rows, weight, offsets), grad = ctx.saved_tensors, grad.contiguous()
    return _grouped_mm(grad, weight.mT, offsets), _grouped_mm(grad.T, rows, offsets).mT, None


_opaque_grouped_mm.register_autograd(
    _grouped_mm_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def _ones(rows: Tensor) -> Tensor:
    """A bias is the weight of an input that is 1. A grouped GEMM takes no narrower input than this."""
    return rows.new_ones(len(rows), 16 // rows.element_size())


def by_torch(
    rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, activation: str | None
) -> Tensor:
    """`weight` is (experts, N, K). With an activation it is the gate and then the up projection."""
    product = _grouped_mm(rows, weight.mT, offsets)
    if bias is not None:
        ones = _ones(rows)
        product = product + by_torch(
            ones, functional.pad(bias[..., None], (0, ones.shape[1] - 1)), None, offsets, None
        )
    if activation is None:
        return product
    gate, up = product.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def gradients(
    grad: Tensor,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    activation: str | None,
    needed: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of the rows, the weight and the bias. It multiplies by the gate and up projections again."""
    grad = grad.contiguous()
    if activation:
        gate, up = by_torch(rows, weight, bias, offsets, None).chunk(2, -1)
        pull_back = torch.func.vjp(lambda gate, up: ACTIVATIONS[activation](gate) * up, gate, up)[1]
        grad = torch.cat(pull_back(grad), -1)
    return (
        _grouped_mm(grad, weight, offsets) if needed[0] else None,
        _grouped_mm(grad.T, rows, offsets) if needed[1] else None,
        _grouped_mm(grad.T, _ones(rows), offsets)[..., 0] if needed[2] else None,
    )


def _usual_tile(block_m: int, itemsize: int, machine: Machine) -> Tile:
    if itemsize == 4 or machine.hardware.arch == "cpu":
        return _SMALL_TILE
    if itemsize == 1:
        return _FP8_TILE if machine.hardware.supports_pdl else _FP8_TILE._replace(k=64)
    return _TILES.get(block_m, _PLAIN_TILE) if cost_model.is_competitive(machine) else _PLAIN_TILE


def _settle(asked: KernelConfig, block_m: int, blocks: int, itemsize: int, machine: Machine) -> KernelConfig:
    """The gate and the up projection are two `blocks`, which together are as wide as a tile."""
    usual, is_fp8 = _usual_tile(block_m, itemsize, machine), itemsize == 1
    block_n, block_k = asked.block_n or usual.n // blocks, asked.block_k or usual.k
    if is_fp8:  # a block has one scale
        block_n, block_k = min(block_n, GROUP), min(max(block_k, 32), GROUP)
    tile = Tile(block_m, blocks * block_n, block_k)
    stages = asked.num_stages or stages_that_fit(tile, itemsize, machine, max(itemsize, 2))
    warps = asked.num_warps or (8 if tile.m > 64 and tile.n > 64 else 4)
    return KernelConfig(block_m, block_n, block_k, 1, asked.group_m or 8, stages, warps, asked.gemm_sms, 0)


def _panel_width(n: int, unit: int) -> int:
    """Panels are equal, and as narrow as still lets their tiles share the rows in L2."""
    return next((width for width in range(_UNITS_IN_PANEL * unit, n, unit) if n % width == 0), n)


def _scales(plan: Plan, of_rows: Tensor, of_weight: Tensor, panels: int) -> Scales:
    of_rows, of_weight = plan.dense(of_rows), plan.dense(of_weight)
    _, blocks, groups = of_weight.shape
    return Scales._make((of_rows, of_weight, 0, groups, 1, blocks // panels * groups, 1, groups))


class Operands(NamedTuple):
    """Placeholders. `weight` is (experts, N, K), and fp8 has scales by block."""

    rows: Tensor
    weight: Tensor
    bias: Tensor | None = None
    row_scale: Tensor | None = None
    scale: Tensor | None = None


class GroupedGemm:
    """`out = rows @ weight[expert].T + bias[expert]`. `block_m` divides the offsets."""

    def __init__(
        self,
        plan: Plan,
        operands: Operands,
        offsets: Tensor,
        out: Tensor,
        block_m: int,
        activation: str | None,
        *,
        in_panels: bool = False,
    ) -> None:
        rows, weight, bias, row_scale, scale = operands
        config = _settle(plan.config, block_m, 2 if activation else 1, rows.element_size(), plan)
        block_n, block_k, n = config.block_n, config.block_k, out.shape[1]
        # Ranks must agree on this, though one's weight may not lie in panels.
        self.panel_width = _panel_width(n, block_n if scale is None else 2 * GROUP)
        panels = n // self.panel_width if in_panels and weight.is_contiguous() else 1
        shape = GemmShape(panels, len(out), n // panels, rows.shape[1])
        blocks = (
            (weight.view(-1, shape.n, shape.k),) if panels > 1 else weight.chunk(2 if activation else 1, 1)
        )
        if scale is None or row_scale is None:
            scales, exact = None, "ieee" if plan.mode == "cpu" else precision(rows)
            bs, transposed = zip(*(operand(plan, b.mT, (block_k, block_n)) for b in blocks), strict=True)
        else:  # tensor cores take fp8 only with K contiguous
            require_fp8_type("moe", "a weight", weight.dtype, plan.hardware.arch)
            scales, exact = _scales(plan, row_scale, scale, panels), "promoted"
            bs, transposed = tuple(row_major(plan, b, block_n, block_k) for b in blocks), (True,)
        a = row_major(plan, rows, block_m, block_k)
        c = destination(plan, out.view(len(out), panels, shape.n).transpose(0, 1), block_m, block_n // 2)
        schedule = schedule_tiles(
            shape, config, shards=1, first_shard=None, halves=False, slow_link=has_slow_link(plan)
        )
        self.schedule = schedule._replace(paced=0)
        spec = GemmSpec(
            *config[:3], False, transposed[0], exact, gated=bool(activation), block_scaled=bool(scales)
        )
        bias = None if bias is None else plan.dense(bias)
        self._args = (
            a,
            bs[0],
            bs[1] if activation else None,
            bias,
            scales,
            c,
            offsets,
            len(offsets),
            self.schedule,
        )
        self._constants = {
            "SPEC": spec,
            "ACTIVATION": activation,
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        }
        if not plan.hardware.supports_pdl:  # or ptxas may spill, to fit a second program that never comes
            self._constants["maxnreg"] = min(255, 2048 // config.num_warps)
        self._registers = chunks.registers_of_gemm(config.num_warps, plan)

    def alone(self) -> Launch:
        return Launch(kernels.tilewire_gemm_grouped, self.schedule.programs, self._args, self._constants)

    def producer(self) -> Launch:
        """It signals its tiles to whatever is given `self.schedule`."""
        kernel = kernels.tilewire_gemm_producer_grouped
        return Launch(kernel, self.schedule.programs, self._args, self._constants | self._registers)

    def consumer(self, senders: int) -> Launch:
        """It waits for the rows, which that many programs of the launch before it write."""
        kernel, args = kernels.tilewire_gemm_consumer_grouped, (*self._args, senders)
        return Launch(kernel, self.schedule.programs, args, self._constants | self._registers, dependent=True)


def alone(
    rows: Tensor, weight: Tensor, offsets: Tensor, activation: str | None, world: World, block_m: int
) -> Tensor:
    """For benchmarks to compare a layer with."""
    result: Tensor = dispatch(
        _OP, world.node, (rows, weight, offsets), (block_m, activation), None, "auto", None
    )
    return result


def _infer(
    ranks: int, rows: Shaped, weight: Shaped, offsets: Shaped, block_m: int, activation: str | None
) -> Problem:
    result = Spec((rows.shape[0], weight.shape[1] // (2 if activation else 1)), rows.dtype)
    return ragged(
        _OP, rows.dtype, (tuple(weight.shape),), (("block_m", block_m), ("activation", activation)), (result,)
    )


def _steps(plan: Plan, rows: Tensor, weight: Tensor, offsets: Tensor, out: Tensor, **options: Any) -> None:
    if len(rows):
        plan.call(GroupedGemm(plan, Operands(rows, weight), offsets, out, **options).alone())


_OP: Op = register(
    Op(
        "moe_experts(Tensor rows, Tensor weight, Tensor offsets, SymInt block_m, str? activation) -> Tensor",
        infer=_infer,
        algorithms={"sequential": Algorithm(_steps, LOCAL, cost_model.collective)},
        settings=precision,
    )
)
