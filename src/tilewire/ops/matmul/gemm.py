"""The host's side of the GEMM: its schedule, its operands, and its launch in each role."""

from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.gemm.mainloop import GemmSpec
from tilewire.kernels.gemm.scales import Scales
from tilewire.kernels.gemm.schedule import GatherProgress, TileSchedule
from tilewire.kernels.gemm.split_k import band_rows
from tilewire.kernels.gemm.variants import tilewire_gemm, tilewire_gemm_consumer, tilewire_gemm_producer
from tilewire.ops.config import KernelConfig
from tilewire.ops.fp8 import require_fp8_type
from tilewire.ops.matmul.descriptors import Described, destination, operand, row_major, with_block
from tilewire.ops.matmul.operands import Operand, Scaled, values_of
from tilewire.ops.op import GemmShape, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.transport.links import has_slow_link
from tilewire.ops.tuning.tiles import MAX_SPLIT_TILES, first_block, has_half_tiles
from tilewire.runtime import Launch, PlanBuilder

_LONG_K = 6144
# Meeting after a tile takes a few microseconds, and programs need time to drift apart.
_PACED_K, _PACED_TOTAL_K = 4096, 32768


def precision(a: Any) -> str:
    if a.dtype is not torch.float32 or a.is_cpu or torch.version.hip:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def schedule_tiles(
    shape: GemmShape,
    config: KernelConfig,
    *,
    shards: int,
    first_shard: int | None,
    halves: bool,
    slow_link: bool,
) -> TileSchedule:
    """Shards are finished in turn from `first_shard` on. Without one, each gets a row of tiles at a time."""
    segments, m, n, k = shape
    tiles_m, tiles_n = cdiv(m, config.block_m), cdiv(n, config.block_n)
    tiles = segments * tiles_m * tiles_n
    k_per_split = (
        cdiv(cdiv(k, config.block_k), config.split_k if tiles <= MAX_SPLIT_TILES else 1) * config.block_k
    )
    splits = cdiv(k, k_per_split)
    last_wave = tiles % config.gemm_sms
    halved = (
        last_wave
        if halves
        and has_half_tiles(config.block_m, config.block_n, splits)
        and 2 * last_wave <= config.gemm_sms
        else 0
    )
    full_width_units, units = (tiles - halved) * splits, (tiles + halved) * splits
    programs = min(max(config.gemm_sms // splits, 1) * splits, units)  # a tile's splits wait for each other
    waves = full_width_units // programs
    return TileSchedule(
        m=m,
        n=n,
        k=k,
        block_m=config.block_m,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        group_m=config.group_m,
        segments=segments,
        shards=shards,
        first_shard=first_shard or 0,
        tile_rows_per_turn=1 if first_shard is None else segments // shards * tiles_m,
        splits=splits,
        k_per_split=k_per_split,
        programs=programs,
        full_width_units=full_width_units,
        units=units,
        paced=int(waves > 1 and k_per_split >= _PACED_K and waves * k_per_split >= _PACED_TOTAL_K),
        # Waiting for a store stalls the tensor cores for a microsecond or two; a tile's delay can cost more.
        signals_at_once=int(slow_link or k >= _LONG_K),
    )


def _scales(plan: PlanBuilder, a: Scaled, b: Scaled) -> Scales:
    for name, x in (("a", a), ("b", b)):
        require_fp8_type("matmul", name, x.values.dtype, plan.hardware.arch)
    of_a, of_b = (plan.clone(x.scale) if x.scale.is_neg() else x.scale for x in (a, b))
    return Scales._make((of_a, of_b, *of_a.stride(), 0, *of_b.stride()))


class Gemm:
    """`c = a @ b + bias`, for placeholders. `a` is [segments, m, k], and the segments are [batches, shards].

    If `a` is `pulled` from the ranks that hold it, its values are only our own shard.
    """

    def __init__(
        self,
        plan: PlanBuilder,
        config: KernelConfig,
        a: Operand,
        b: Operand,
        bias: Tensor | None,
        *,
        shards: int = 1,
        first_shard: int | None = None,
        halves: bool = True,
        pulled: bool = False,
    ) -> None:
        self._plan, self._config = plan, config
        (block_m, block_n, block_k, *_), rows, weight = config, values_of(a), values_of(b)
        self.scales = _scales(plan, a, b) if isinstance(a, Scaled) and isinstance(b, Scaled) else None
        by_block = isinstance(b, Scaled) and b.by_block
        promoted = isinstance(b, Scaled) and (by_block or not b.fast_accum)
        self._first_block = first_block(block_n, promoted)
        self.schedule = schedule_tiles(
            GemmShape(len(a) * (shards if pulled else 1), a.shape[1], b.shape[1], len(b)),
            config,
            shards=shards,
            first_shard=first_shard,
            halves=halves and self._first_block == block_n,
            slow_link=has_slow_link(plan),
        )
        if self.scales:  # tensor cores take fp8 only with K contiguous
            self.a, a_transposed = row_major(plan, rows, block_m, block_k), False
            self.b, b_transposed = row_major(plan, weight.T, self._first_block, block_k), True
        else:
            self.a, a_transposed = operand(plan, rows, (block_m, block_k))
            self.b, b_transposed = operand(plan, weight, (block_k, self._first_block))
        self.bias = bias if bias is None or (bias.stride(0) == 1 and not bias.is_neg()) else plan.clone(bias)
        self._spec = GemmSpec(
            *config[:3],
            a_transposed,
            b_transposed,
            "promoted" if promoted else "ieee" if plan.mode == "cpu" else precision(rows),
            two_blocks=self._first_block < block_n,
            splits=self.schedule.splits,
            block_scaled=by_block,
        )
        self.constants = {"SPEC": self._spec, "num_warps": config.num_warps, "num_stages": config.num_stages}

    def partials(self) -> Tensor | None:
        shape = (self.schedule.units, self._config.block_m, self._config.block_n)
        return self._plan.empty(shape, torch.float32) if self.schedule.splits > 1 else None

    def arguments(self, c: Tensor) -> tuple[Any, ...]:
        """What the kernels take after `a`, for a product `c` of [segments, m, n]."""
        (block_m, block_n, block_k, *_), schedule = self._config, self.schedule
        narrow = block_n - self._first_block or block_n // 2
        narrow_b: Described | None = None
        if self._spec.two_blocks or has_half_tiles(block_m, block_n, schedule.splits):
            narrow_b = with_block(self.b, [narrow, block_k] if self._spec.b_transposed else [block_k, narrow])
        product = destination(self._plan, c, band_rows(block_m, schedule.splits), narrow)
        return self.b, narrow_b, self.bias, self.partials(), self.scales, product, schedule

    def alone(self, c: Tensor) -> Launch:
        return Launch(tilewire_gemm, self.schedule.programs, (self.a, *self.arguments(c)), self.constants)

    def beside_copies(self, c: Tensor) -> Launch:
        args = (self.a, *self.arguments(c))
        return Launch(tilewire_gemm, self.schedule.programs, args, self._beside_collective())

    def producer(self, c: Tensor) -> Launch:
        """It signals its tiles to whatever is given `self.schedule`."""
        args = (self.a, *self.arguments(c))
        return Launch(tilewire_gemm_producer, self.schedule.programs, args, self._beside_collective())

    def consumer(self, own: Tensor, c: Tensor, gather: GatherProgress, *, dependent: bool = False) -> Launch:
        """It waits for the rows of `a`, except for those of our `own` shard."""
        described = row_major(
            self._plan, own[..., : self.schedule.k], self._config.block_m, self._config.block_k
        )
        args = (described, self.a, *self.arguments(c), gather)
        return Launch(
            tilewire_gemm_consumer,
            self.schedule.programs,
            args,
            self._beside_collective(),
            dependent=dependent,
        )

    def to_all_ranks(self, kernel: Any, out: Tensor) -> Launch:
        """A kernel whose epilogue writes every rank's dense `out`."""
        plan, schedule = self._plan, self.schedule
        args = (
            self.a,
            self.b,
            self.bias,
            self.scales,
            out,
            plan.workspace(out.dtype),
            schedule,
            plan.offset_of(out),
        )
        return Launch(
            kernel, schedule.programs, args, {**self.constants, "VECTOR": chunks.vector(out, schedule.n)}
        )

    def _beside_collective(self) -> dict[str, Any]:
        return self.constants | chunks.registers_of_gemm(self._config.num_warps, self._plan)
