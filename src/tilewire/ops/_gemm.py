"""The host's side of the GEMM: checking operands, describing them, and launching it in each of its roles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import FLOATS, dimension, require_dtype
from tilewire.ops._heuristics import Tuning
from tilewire.ops._kernels import gemm as kernels
from tilewire.ops._rounds import Gate, cdiv
from tilewire.runtime._engine import Engine
from tilewire.runtime._steps import Launch

ALONE, PRODUCER, CONSUMER = kernels.ALONE.value, kernels.PRODUCER.value, kernels.CONSUMER.value

_LONG_K = 6144


class Feed(NamedTuple):
    """The arguments that tell a GEMM about the all-gather that feeds it."""

    producers: int = 0
    row_size: int = 0
    round_size: int = 1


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
    return (*options, ("precision", _precision(a))) if a.dtype == torch.float32 else options


def _precision(a: torch.Tensor) -> str:
    tf32 = a.dtype == torch.float32 and not a.is_cpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and not torch.version.hip else "ieee"


def vendor(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """`a @ b + bias` by torch, into the dense `out`."""
    if out.numel() == 0 or a.is_meta:
        return
    rows, result = a.detach().flatten(0, -2), out.detach().view(-1, b.shape[1])
    if bias is None:
        torch.mm(rows, b.detach(), out=result)
    else:
        torch.addmm(bias.detach(), rows, b.detach(), out=result)


def _descriptor_strides(matrix: torch.Tensor) -> list[int] | None:
    """The strides of a descriptor on `matrix`, or None if its rows are not contiguous and 16-byte aligned."""
    shape, strides, unit = matrix.shape, list(matrix.stride()), 16 // matrix.element_size()
    if (strides[-1] != 1 and shape[-1] > 1) or matrix.data_ptr() % 16:
        return None
    strides[-1] = 1
    for dim in range(len(shape) - 1):
        if shape[dim] == 1:  # then torch's stride means nothing
            strides[dim] = cdiv(shape[-1], unit) * unit
        elif strides[dim] % unit or not strides[dim]:
            return None
    return strides


def _describe(base: torch.Tensor, shape: list[int], strides: list[int], block: list[int]) -> TensorDescriptor:
    """Triton's constructor would repeat our checks, at a cost that shows in a call's host time."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.base, descriptor.shape, descriptor.strides, descriptor.block_shape = (
        base,
        shape,
        strides,
        block,
    )
    return descriptor


def gemm_operand(matrix: torch.Tensor, block_shape: Sequence[int]) -> tuple[TensorDescriptor, bool]:
    """A descriptor for `tw.gemm_tile`, and whether it describes the transpose.

    `matrix` is (R, C) or (batch, R, C), with any strides; `block_shape` is a tile's (rows, columns). A
    matrix whose rows or columns are not contiguous and 16-byte aligned is copied.
    """
    if matrix.ndim not in (2, 3) or len(block_shape) != 2 or matrix.numel() == 0:
        raise ValueError(
            "gemm_operand: give a matrix or a batch of them, not empty, and a block's (rows, columns); "
            f"got {tuple(matrix.shape)} and {block_shape!r}"
        )
    if any(length < 1 or length & (length - 1) for length in block_shape):
        raise ValueError(f"gemm_operand: a block's sides must be powers of two; got {block_shape!r}")
    return _operand(matrix, block_shape)


def _operand(matrix: torch.Tensor, block_shape: Sequence[int]) -> tuple[TensorDescriptor, bool]:
    batch, (rows, columns) = [1] * (matrix.ndim - 2), block_shape
    if strides := _descriptor_strides(matrix):
        return _describe(matrix, list(matrix.shape), strides, [*batch, rows, columns]), False
    if strides := _descriptor_strides(matrix.mT):
        return _describe(matrix, list(matrix.mT.shape), strides, [*batch, columns, rows]), True
    return _operand(with_aligned_rows(matrix)[..., : matrix.shape[-1]], block_shape)


def with_aligned_rows(matrix: torch.Tensor) -> torch.Tensor:
    """A dense copy, with zeros after each row up to a multiple of 16 bytes."""
    unit, columns = 16 // matrix.element_size(), matrix.shape[-1]
    padded = matrix.new_zeros(*matrix.shape[:-1], cdiv(columns, unit) * unit)
    padded[..., :columns] = matrix.detach()
    return padded


class Gemm:
    """`c = a @ b + bias`, for `a` [segments, m, k] or [m, k]; the segments are [rows, shards]."""

    def __init__(
        self,
        engine: Engine,
        tuning: Tuning,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        shards: int = 1,
    ) -> None:
        self._engine, self._tuning, self._shards = engine, tuning, shards
        self.segments = a.shape[0] if a.ndim == 3 else 1
        self.m, (self.k, self.n) = a.shape[-2], b.shape
        self.a, a_transposed = _operand(a, (tuning.block_m, tuning.block_k))
        self.b, b_transposed = _operand(b, (tuning.block_k, tuning.block_n))
        self.bias = None if bias is None else bias.contiguous()
        self.constants = {
            "A_T": a_transposed,
            "B_T": b_transposed,
            "PRECISION": _precision(a),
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

    @property
    def gate(self) -> Gate:
        band = self._tuning.block_m * self.n
        return Gate(self.programs, band, self._tuning.group_m, self._tiles_n, self.whole_tiles)

    def tensors(self, c: torch.Tensor) -> tuple[tuple[Any, ...], bool]:
        """The kernel's (a, b, half_b, c, bias), and whether `c` [segments, m, n] has a descriptor."""
        block_m, block_k, half = self._tuning.block_m, self._tuning.block_k, self._tuning.block_n // 2
        half_block = [half, block_k] if self.constants["B_T"] else [block_k, half]
        half_b = _describe(self.b.base, self.b.shape, self.b.strides, half_block)
        strides = _descriptor_strides(c) if self.n * c.element_size() % 16 == 0 else None
        described = _describe(c, list(c.shape), strides, [1, block_m, half]) if strides else c
        return (self.a, self.b, half_b, described, self.bias), bool(strides)

    def launch(self, c: torch.Tensor, role: int, feed: Feed = Feed(), *, follower: bool = False) -> Launch:  # noqa: B008
        c = c if c.ndim == 3 else c.view(self.segments, self.m, self.n)
        tensors, described = self.tensors(c)
        tiling = (self.m, self.n, self.k, self.segments, self._shards, self._tuning.group_m, self.whole_tiles)
        # Waiting for a store stalls the tensor cores for a microsecond or two; a tile's delay can cost more.
        prompt = int(self._engine.link == "host" or self.k >= _LONG_K)
        constants = {**self.constants, "DESCRIBED": described, "ROLE": role}
        warps_per_scheduler = cdiv(self._tuning.num_warps, 4)
        if role != ALONE and warps_per_scheduler > 1:
            constants["maxnreg"] = (512 - 2 * rounds.FOLLOWER_REGISTERS) // warps_per_scheduler // 8 * 8
        args = (*tensors, c.stride(0), *tiling, prompt, *feed)
        return Launch(kernels.tilewire_gemm, self.programs, args, constants, follower=follower)

    def launch_fused(self, kernel: Any, out: torch.Tensor) -> Launch:
        """A kernel that writes its tiles into every rank's dense `out`."""
        engine = self._engine
        tensors = (self.a, self.b, out, engine.workspace(out.dtype), self.bias)
        args = (*tensors, self.m, self.n, self.k, self._tuning.group_m, engine.offset_of(out))
        constants = {**self.constants, "VECTOR": rounds.vector(out, self.n)}
        return Launch(kernel, min(self._tuning.gemm_sms, self.tiles), args, constants)


def local_matmul(engine: Engine, tuning: Tuning, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Our GEMM with no communication, for benchmarks: (M, K) by (K, N) into the dense `out`."""
    engine.run([Gemm(engine, tuning, a[None], b, None).launch(out, ALONE)], signature=0)
