"""Random inputs that any rank can make again, and the comparison of a result with the right one."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "int32": torch.int32}
DTYPES["fp8"] = torch.bfloat16  # that of the results

# For results of unit variance, as a share of 1 + |wanted|: two units in the last place of a 16-bit type, and
# for fp32 what the order of a long sum can change.
TOLERANCE = {torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float32: 2**-12}
TF32_TOLERANCE = 2**-7

_LARGEST_EXACT_TERM = 8  # 32 such terms add up exactly in bf16, in any order
_COMPARED_AT_ONCE = 1 << 22


def tolerance(like: torch.Tensor, terms: int = 1) -> float:
    """For a sum of `terms` results, each of which may be rounded, as may the sum after each."""
    tf32 = (
        like.dtype == torch.float32 and like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return (TF32_TOLERANCE if tf32 else TOLERANCE[like.dtype]) * math.sqrt(terms)


@dataclass(frozen=True)
class Inputs:
    """One set of inputs for all ranks. A rank makes its peers' too, so a check needs no communication."""

    seed: int
    device: torch.device

    def normal(self, name: str, rank: int, like: torch.Tensor, deviation: float = 1.0) -> torch.Tensor:
        return self._blank(like).normal_(0, deviation, generator=self._generator(name, rank))

    def exact(self, name: str, rank: int, like: torch.Tensor) -> torch.Tensor:
        """Small whole numbers, whose sum has one right value."""
        bounds = -_LARGEST_EXACT_TERM, _LARGEST_EXACT_TERM + 1
        return self._blank(like).random_(*bounds, generator=self._generator(name, rank))

    def exact_sum(self, name: str, ranks: int, like: torch.Tensor) -> torch.Tensor:
        total = self.exact(name, 0, like)
        for rank in range(1, ranks):
            total += self.exact(name, rank, like)
        return total

    def _blank(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like, device=self.device)

    def _generator(self, name: str, rank: int) -> torch.Generator:
        # Not the default generator, which ranks share in `split` mode.
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.seed} {name} {rank}".encode()))


@dataclass(frozen=True)
class Check:
    """After one run, `got` must hold `wanted`. It holds `before` at the start, so doing nothing fails."""

    name: str
    got: torch.Tensor
    wanted: torch.Tensor
    tolerance: float = 0.0
    before: torch.Tensor | float = math.nan

    def poison(self) -> None:
        self.got[...] = self.before

    def count_wrong(self) -> int:
        assert self.got.shape == self.wanted.shape
        pieces = zip(_pieces(self.got), _pieces(self.wanted), strict=True)
        return int(sum(self._differs(got, wanted).sum() for got, wanted in pieces))

    def _differs(self, got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        if not self.tolerance:
            return got != wanted
        return ~torch.isclose(got.float(), wanted.float(), rtol=self.tolerance, atol=self.tolerance)


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensor.reshape(-1).split(_COMPARED_AT_ONCE)  # type: ignore[no-any-return]
