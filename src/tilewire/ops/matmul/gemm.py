"""The host's side of the GEMM: its schedule, its operands, and its launch in each role."""

from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.gemm.mainloop import GemmSpec
from tilewire.kernels.gemm.schedule import GatherProgress, TileSchedule
from tilewire.kernels.gemm.variants import tilewire_gemm, tilewire_gemm_consumer, tilewire_gemm_producer
from tilewire.ops.config import KernelConfig
from tilewire.ops.matmul.descriptors import descriptor_strides, operand
from tilewire.ops.op import GemmShape, cdiv
from tilewire.ops.transport import chunks
from tilewire.ops.tuning.tiles import MAX_SPLIT_TILES, first_block, has_half_tiles
from tilewire.runtime import Launch, PlanBuilder, describe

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
    programs = min(config.gemm_sms, units)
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


class Gemm:
    """`c = a @ b + bias`, for placeholders. `a` is [segments, m, k], and the segments are [batches, shards].

    If `a` is `pulled` from the ranks that hold it, it is only our own shard.
    """

    def __init__(
        self,
        plan: PlanBuilder,
        config: KernelConfig,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        *,
        shards: int = 1,
        first_shard: int | None = None,
        halves: bool = True,
        pulled: bool = False,
    ) -> None:
        self._plan, self._config = plan, config
        shape = GemmShape(len(a) * (shards if pulled else 1), a.shape[1], b.shape[1], len(b))
        self.schedule = schedule_tiles(
            shape,
            config,
            shards=shards,
            first_shard=first_shard,
            halves=halves,
            slow_link=plan.link == "host",
        )
        self.a, a_transposed = operand(plan, a, (config.block_m, config.block_k))
        self.b, b_transposed = operand(plan, b, (config.block_k, first_block(config.block_n)))
        self.bias = bias
        if bias is not None and (bias.stride(0) != 1 or bias.is_neg()):
            self.bias = plan.empty(bias.shape, bias.dtype)
            plan.copy(self.bias, bias)
        self._spec = GemmSpec(
            *config[:3], a_transposed, b_transposed, "ieee" if plan.mode == "cpu" else precision(a)
        )
        self.constants = {"SPEC": self._spec, "num_warps": config.num_warps, "num_stages": config.num_stages}

    def partials(self) -> Tensor | None:
        shape = (self.schedule.units, self._config.block_m, self._config.block_n)
        return self._plan.empty(shape, torch.float32) if self.schedule.splits > 1 else None

    def arguments(self, c: Tensor) -> tuple[Any, ...]:
        """What the kernels take after `a`, for a product `c` of [segments, m, n]."""
        (block_m, block_n, block_k, *_), schedule = self._config, self.schedule
        rest = block_n - first_block(block_n)
        narrow, narrow_b = rest or block_n // 2, None
        if rest or has_half_tiles(block_m, block_n, schedule.splits):
            block = [narrow, block_k] if self._spec.b_transposed else [block_k, narrow]
            narrow_b = describe(self.b.base, self.b.shape, self.b.strides, block)
        strides = descriptor_strides(c) if schedule.n * c.element_size() % 16 == 0 else None
        product = describe(c, list(c.shape), strides, [1, block_m, narrow]) if strides else c
        return self.b, narrow_b, self.bias, self.partials(), product, c.stride(0), schedule

    def alone(self, c: Tensor) -> Launch:
        return Launch(tilewire_gemm, self.schedule.programs, (self.a, *self.arguments(c)), self.constants)

    def producer(self, c: Tensor) -> Launch:
        """It signals its tiles to whatever is given `self.schedule`."""
        args = (self.a, *self.arguments(c))
        return Launch(tilewire_gemm_producer, self.schedule.programs, args, self._beside_collective())

    def consumer(self, own: Tensor, c: Tensor, gather: GatherProgress, *, dependent: bool = False) -> Launch:
        """It waits for the rows of `a`, except for those of our `own` shard."""
        described, _ = operand(self._plan, own[..., : self.schedule.k], self.a.block_shape[1:])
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
        args = (self.a, self.b, self.bias, out, plan.workspace(out.dtype), schedule, plan.offset_of(out))
        return Launch(
            kernel, schedule.programs, args, {**self.constants, "VECTOR": chunks.vector(out, schedule.n)}
        )

    def _beside_collective(self) -> dict[str, Any]:
        """It leaves registers for a collective's program on each SM."""
        warps_per_scheduler = cdiv(self._config.num_warps, 4)
        if warps_per_scheduler == 1:
            return self.constants
        return {
            **self.constants,
            "maxnreg": (512 - 2 * chunks.REGISTERS_BESIDE_GEMM) // warps_per_scheduler // 8 * 8,
        }
