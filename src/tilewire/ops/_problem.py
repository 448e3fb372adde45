"""A call, reduced to what choosing its algorithm and comparing it across ranks depend on."""

import math
from typing import Any, NamedTuple

import torch

GEMM_OPERATIONS = ("matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul", "matmul_all_gather")


class Problem(NamedTuple):
    """For a GEMM, one rank multiplies `segments` matrices of (m, k) by one of (k, n)."""

    operation: str
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # of the inputs
    options: tuple[tuple[str, Any], ...] = ()
    segments: int = 0
    m: int = 0
    n: int = 0
    k: int = 0

    @property
    def is_gemm(self) -> bool:
        return self.operation in GEMM_OPERATIONS

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shapes[0]) * self.dtype.itemsize

    def message_bytes(self, ranks: int) -> int:
        """The larger of a collective's input and output."""
        collective = self.collective() if self.is_gemm else self
        return collective.input_bytes * (ranks if collective.operation == "all_gather" else 1)

    def option(self, name: str) -> Any:
        return dict(self.options).get(name)

    def as_one_matrix(self) -> "Problem":
        """As a GEMM on its own sees it: with no shards to keep apart."""
        return self._replace(segments=1, m=self.segments * self.m)

    def collective(self) -> "Problem":
        """The communication of a GEMM operation, on its own."""
        if self.operation == "all_gather_matmul":
            return Problem("all_gather", self.dtype, self.shapes[:1])
        name = self.operation.removeprefix("matmul_")
        options = () if name == "all_gather" else (("op", "sum"),)
        return Problem(name, self.dtype, ((self.segments, self.m, self.n),), options)

    def __str__(self) -> str:
        shapes = ", ".join(str(tuple(shape)) for shape in self.shapes)
        options = "".join(f", {name}={value!r}" for name, value in self.options)
        return f"{self.operation}({shapes}, dtype={self.dtype}{options})"
