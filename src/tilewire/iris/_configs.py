"""Iris's options and workspaces. Its tuning fields describe its own kernels, so most are only checked."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from tilewire.iris import hip
from tilewire.iris._left_out import refuse
from tilewire.runtime import one_of, whole_number

# Each of Iris's variants, and the algorithm of ours that is nearest to it.
ALL_REDUCE_ALGORITHMS = {
    "two_shot": "two_shot",
    "one_shot": "one_shot",
    "ring": "ring",
    "atomic": "one_shot",
    "spinlock": "one_shot",
}
MATMUL_ALL_REDUCE_ALGORITHMS = ALL_REDUCE_ALGORITHMS | {"ring": "two_shot", "atomic": "atomic"}


def _require_positive(config: object, *names: str) -> None:
    for name in names:
        if getattr(config, name) is not None:
            whole_number(name, getattr(config, name), 1)


class ReduceOp(IntEnum):
    """As in Iris, the collectives take only `SUM`."""

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    BAND = 4
    BOR = 5
    BXOR = 6


@dataclass
class Config:
    """A collective's options.

    `comm_sms` is the most programs to launch, and `all_reduce_variant` chooses the algorithm. The block
    sizes, `swizzle_size` and `all_reduce_distribution` (0 interleaved, 1 consecutive) say which tiles a rank
    owns in `reduce_scatter`. The rest have no effect.
    """

    block_size_m: int = 32
    block_size_n: int = 64
    swizzle_size: int = 4
    comm_sms: int = 64
    num_xcds: int | None = None
    chunk_size: int | None = None
    use_gluon: bool = False
    all_gather_variant: str = "persistent"
    all_reduce_variant: str = "two_shot"
    all_reduce_distribution: int = 1
    all_reduce_num_rings: int = 1
    all_reduce_ring_slice_n: int | None = None
    reduce_scatter_variant: str = "two_shot"
    num_stages: int = 1
    num_warps: int = 4
    threads_per_warp: int = 64
    waves_per_eu: int = 0

    def __post_init__(self) -> None:
        if self.use_gluon:
            refuse("use_gluon")
        _require_positive(self, "block_size_m", "block_size_n", "swizzle_size", "comm_sms", "num_xcds")
        _require_positive(self, "all_reduce_num_rings", "all_reduce_ring_slice_n", "num_stages", "num_warps")
        one_of("all_gather_variant", self.all_gather_variant, ("persistent", "partitioned"))
        one_of("all_reduce_variant", self.all_reduce_variant, tuple(ALL_REDUCE_ALGORITHMS))
        one_of("all_reduce_distribution", self.all_reduce_distribution, (0, 1))
        one_of("reduce_scatter_variant", self.reduce_scatter_variant, ("two_shot",))
        self.num_xcds = self.num_xcds or hip.get_num_xcc()
        self.chunk_size = self.chunk_size or min(self.swizzle_size**2, self.comm_sms // self.num_xcds)
        self.all_reduce_ring_slice_n = width = self.all_reduce_ring_slice_n or self.block_size_n
        if width & (width - 1) or self.block_size_n % width:
            raise ValueError(
                f"all_reduce_ring_slice_n must be a power of two that divides block_size_n; "
                f"got {width} and {self.block_size_n}"
            )


@dataclass
class AllReduceWorkspace:
    """A record of an all-reduce. It holds no memory, as the world has a workspace, and may be used again."""

    variant: str = ""
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    prepared: bool = False


@dataclass
class FusedConfig:
    """A fused GEMM's options.

    `num_sms` is the number of programs that multiply, and `all_reduce_variant` chooses the algorithm.
    `block_size_m`, `block_size_n` and `group_size_m` say which tiles a rank owns in `matmul_reduce_scatter`.
    TF32 follows torch's setting, and `allow_tf32=False` is refused while that is on. The rest have no effect.
    """

    block_size_m: int = 256
    block_size_n: int = 64
    block_size_k: int = 64
    group_size_m: int = 1
    num_sms: int | None = None
    num_xcds: int = 1
    chunk_size: int = 1
    cache_modifier_a: str = ".ca"
    cache_modifier_b: str = ".ca"
    allow_tf32: bool = True
    all_reduce_variant: str = "two_shot"
    all_reduce_num_rings: int = 1

    def __post_init__(self) -> None:
        _require_positive(self, "block_size_m", "block_size_n", "block_size_k", "group_size_m", "num_sms")
        _require_positive(self, "num_xcds", "chunk_size", "all_reduce_num_rings")
        one_of("all_reduce_variant", self.all_reduce_variant, tuple(MATMUL_ALL_REDUCE_ALGORITHMS))


@dataclass
class FusedWorkspace:
    """A record of a fused GEMM, whose `shape` is (M, N, K). `aux_buffer` and `locks` are never needed."""

    operation: str = ""
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    world_size: int = 1
    variant: str = ""
    aux_buffer: Any = None
    locks: Any = None
    prepared: bool = False

    def matches(
        self, operation: str, shape: tuple[int, ...], dtype: torch.dtype, world_size: int, variant: str = ""
    ) -> bool:
        """Whether it is prepared, and for this call."""
        own = (self.operation, self.shape, self.dtype, self.world_size, self.variant)
        return self.prepared and own == (operation, tuple(shape), dtype, world_size, variant)

    def reset(self) -> None:
        """Mark it as not prepared."""
        self.prepared = False

    def clear(self) -> None:
        """Mark it as not prepared, and drop any buffers."""
        self.prepared, self.aux_buffer, self.locks = False, None, None
