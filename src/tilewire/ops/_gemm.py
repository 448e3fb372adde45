"""The host's side of the GEMM: checking operands, describing them, and launching it in each of its roles."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilewire.kernels.gemm import mainloop as kernels
from tilewire.kernels.gemm.pull import tilewire_fused_gemm_pull
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import FLOATS, dimension, require_dtype
from tilewire.ops._descriptors import aligned_length, describe, descriptor_strides, operand
from tilewire.ops._heuristics import Tuning
from tilewire.ops._plan import Plan
from tilewire.ops._rounds import Gate, cdiv
from tilewire.ops._work import Calls
from tilewire.runtime import Launch, Launcher

ALONE, PRODUCER, CONSUMER = kernels.ALONE.value, kernels.PRODUCER.value, kernels.CONSUMER.value

_LONG_K = 6144
# Meeting after a tile takes a few microseconds, and programs need time to drift apart.
_PACED_K, _PACED_TOTAL_K = 4096, 32768


class Feed(NamedTuple):
    """The arguments that tell a GEMM about the all-gather that feeds it."""

    producers: int = 0
    row_size: int = 0
    round_size: int = 1


_NO_FEED = Feed()


def check_operands(
    operation: str, a: torch.Tensor, b: torch.Tensor, bias: Any, column_shards: int = 1
) -> None:
    require_dtype(operation, "a", a, FLOATS)
    require_dtype(operation, "b", b, (a.dtype,))
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"{operation}: a must be (..., M, K) and b (K, N); got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if bias is not None:
        require_dtype(operation, "bias", bias, (a.dtype,))
        shapes = sorted({(b.shape[1],), (b.shape[1] * column_shards,)}, reverse=True)
        if bias.shape not in shapes:
            raise ValueError(
                f"{operation}: bias must have one value for each output column, "
                f"{' or '.join(map(str, shapes))}; got {tuple(bias.shape)}"
            )


def row_dimension(operation: str, dim: int, a: torch.Tensor, *, divisible_by: int = 1) -> int:
    if dim in (-1, a.ndim - 1):
        raise ValueError(f"{operation}: dim={dim} is K, of a with shape {tuple(a.shape)}; use an earlier one")
    return dimension(operation, dim, a, divisible_by=divisible_by)


def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The reference for one rank's GEMM: in fp32, rounded once."""
    total = a.float() @ b.float()
    return (total if bias is None else total + bias).to(a.dtype)


def given(**tensors: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def gemm_options(a: torch.Tensor, bias: object) -> tuple[tuple[str, Any], ...]:
    options: tuple[tuple[str, Any], ...] = (("bias", bias is not None),)
    return (*options, ("precision", precision(a))) if a.dtype == torch.float32 else options


def precision(a: torch.Tensor) -> str:
    tf32 = a.dtype == torch.float32 and not a.is_cpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and not torch.version.hip else "ieee"


def _mm(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    if bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)


def vendor(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    perform: Callable[..., None] = operator.call,
) -> None:
    """`a @ b + bias` by torch, into the dense `out`."""
    if out.numel() and not a.is_meta:
        bias = None if bias is None else bias.detach()
        perform(_mm, a.detach().flatten(0, -2), b.detach(), bias, out.detach().view(-1, b.shape[1]))


class Gemm:
    """`c = a @ b + bias`, for `a` [segments, m, k] or [m, k]; the segments are [rows, shards].

    If `a` is `pulled` from the ranks that hold it, it is only our own shard.
    """

    def __init__(
        self,
        launcher: Launcher,
        tuning: Tuning,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        shards: int = 1,
        *,
        pulled: bool = False,
    ) -> None:
        self._launcher, self._tuning, self._shards = launcher, tuning, shards
        self.segments = (a.shape[0] if a.ndim == 3 else 1) * (shards if pulled else 1)
        self.m, (self.k, self.n) = a.shape[-2], b.shape
        self.a, a_transposed = operand(a, (tuning.block_m, tuning.block_k))
        self.b, b_transposed = operand(b, (tuning.block_k, tuning.block_n))
        self.bias = None if bias is None else bias.contiguous()
        self.constants = {
            "A_T": a_transposed,
            "B_T": b_transposed,
            "PRECISION": precision(a),
            "BLOCK_M": tuning.block_m,
            "BLOCK_N": tuning.block_n,
            "num_warps": tuning.num_warps,
            "num_stages": tuning.num_stages,
        }
        self._tiles_n = cdiv(self.n, tuning.block_n)
        self.tiles = self.segments * cdiv(self.m, tuning.block_m) * self._tiles_n
        last_wave = self.tiles % tuning.gemm_sms
        self.whole_tiles = self.tiles - (last_wave if 2 * last_wave <= tuning.gemm_sms else 0)
        self.programs = min(tuning.gemm_sms, 2 * self.tiles - self.whole_tiles)
        waves = self.whole_tiles // self.programs
        self._paced = int(waves > 1 and self.k >= _PACED_K and waves * self.k >= _PACED_TOTAL_K)

    @property
    def gate(self) -> Gate:
        band = self._tuning.block_m * self.n
        return Gate(self.programs, band, self._tuning.group_m, self._tiles_n, self.whole_tiles)

    def tensors(self, c: torch.Tensor) -> tuple[tuple[Any, ...], bool]:
        """The kernel's (a, b, half_b, c, bias), and whether `c` [segments, m, n] has a descriptor."""
        block_m, block_k, half = self._tuning.block_m, self._tuning.block_k, self._tuning.block_n // 2
        half_block = [half, block_k] if self.constants["B_T"] else [block_k, half]
        half_b = describe(self.b.base, self.b.shape, self.b.strides, half_block)
        strides = descriptor_strides(c) if self.n * c.element_size() % 16 == 0 else None
        described = describe(c, list(c.shape), strides, [1, block_m, half]) if strides else c
        return (self.a, self.b, half_b, described, self.bias), bool(strides)

    def launch(
        self,
        c: torch.Tensor,
        role: int,
        feed: Feed = _NO_FEED,
        *,
        dependent: bool = False,
        in_turn: bool = False,
    ) -> Launch:
        """A producer gives every shard a row of tiles at a time, unless it is to finish them `in_turn`."""
        c = c if c.ndim == 3 else c.view(self.segments, self.m, self.n)
        tensors, described = self.tensors(c)
        stint = self.tiles // self._tiles_n // self._shards if in_turn or role == CONSUMER else 1
        tiling = (self.m, self.n, self.k, self.segments, self._shards, stint, self._tuning.group_m)
        # Waiting for a store stalls the tensor cores for a microsecond or two; a tile's delay can cost more.
        prompt = int(self._launcher.link == "host" or self.k >= _LONG_K)
        constants = {**self.constants, "DESCRIBED": described, "ROLE": role}
        if role != ALONE:
            constants |= self._leaving_registers()
        args = (*tensors, c.stride(0), *tiling, self.whole_tiles, self._paced, prompt, *feed)
        return Launch(kernels.tilewire_gemm, self.programs, args, constants, dependent=dependent)

    def launch_pull(self, c: torch.Tensor, out: torch.Tensor, offset: int) -> Launch:
        """`c` is a part of the dense `out`. Peers find our shard at `offset` on the heap."""
        (a, *tensors), described = self.tensors(c)
        tiling = (self.m, self.n, self.k, self.segments, self._tuning.group_m, self.whole_tiles, self._paced)
        row_size = aligned_length(self.k, out)
        args = (a.base, *tensors, out, out.numel(), c.stride(0), *tiling, row_size, offset)
        constants = {name: value for name, value in self.constants.items() if name != "A_T"}
        return Launch(tilewire_fused_gemm_pull, self.programs, args, {**constants, "DESCRIBED": described})

    def _leaving_registers(self) -> dict[str, int]:
        """For a collective's program on each SM."""
        warps_per_scheduler = cdiv(self._tuning.num_warps, 4)
        if warps_per_scheduler == 1:
            return {}
        return {"maxnreg": (512 - 2 * rounds.FOLLOWER_REGISTERS) // warps_per_scheduler // 8 * 8}

    def launch_fused(self, kernel: Any, out: torch.Tensor) -> Launch:
        """A kernel that writes its tiles into every rank's dense `out`."""
        launcher = self._launcher
        tensors = (self.a, self.b, out, launcher.workspace(out.dtype), self.bias)
        args = (*tensors, self.m, self.n, self.k, self._tuning.group_m, launcher.offset_of(out))
        constants = {**self.constants, "VECTOR": rounds.vector(out, self.n)}
        return Launch(kernel, min(self._tuning.gemm_sms, self.tiles), args, constants)


def on_its_own(
    launcher: Launcher,
    plan: Plan,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Calls:
    """`a @ b + bias` into the dense `out`, with no communication beside it."""
    if plan.algorithm == "unfused" or 0 in (*a.shape, b.shape[1]):
        vendor(a, b, bias, out, launcher.perform)
    else:
        gemm = Gemm(launcher, plan.tuning, a.flatten(0, -2)[None], b, bias)
        yield [gemm.launch(out.view(-1), ALONE)]


def local_matmul(
    launcher: Launcher, tuning: Tuning, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor
) -> None:
    """Our GEMM with no communication, for benchmarks: (M, K) by (K, N) into the dense `out`."""
    launcher.run([Gemm(launcher, tuning, a[None], b, None).launch(out, ALONE)], signature=0)
