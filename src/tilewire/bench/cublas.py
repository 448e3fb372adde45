"""cuBLAS's candidate kernels for a GEMM on part of a card. torch runs only the first that suits all of it."""

import ctypes
import functools
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from tilewire.errors import TilewireError

# From library_types.h and cublasLt.h.
DATA_TYPES = {torch.float16: 2, torch.bfloat16: 14}
_FLOAT32, _COMPUTE_IN_FLOAT32 = 0, 68
_TRANSPOSE_A, _SM_COUNT_TARGET, _MAX_WORKSPACE_BYTES = 3, 15, 1
_Heuristic = c_uint64 * 12  # it begins with the algorithm

_WORKSPACE_BYTES = 32 << 20
_MOST_CANDIDATES = 6


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")  # torch has loaded it


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise TilewireError(f"cublasLt{name} failed with status {status}")


class Candidates:
    """For `product = x @ weight.T` on `sms` SMs. Each has contiguous rows, and a 256-byte aligned start."""

    def __init__(self, x: torch.Tensor, weight: torch.Tensor, product: torch.Tensor, sms: int) -> None:
        self._handle = c_void_p(torch.cuda.current_blas_handle())
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=x.device)
        self._matmul = self._create(
            "MatmulDesc",
            _COMPUTE_IN_FLOAT32,
            _FLOAT32,
            settings={_TRANSPOSE_A: c_int(1), _SM_COUNT_TARGET: c_int(sms)},
        )
        # To cuBLAS each matrix is its transpose, so the operands change places.
        self._matrices = (weight, x, product, product)
        self._layouts = [self._layout(matrix) for matrix in self._matrices]
        preference = self._create(
            "MatmulPreference", settings={_MAX_WORKSPACE_BYTES: c_uint64(_WORKSPACE_BYTES)}
        )
        heuristics, found = (_Heuristic * _MOST_CANDIDATES)(), c_int()
        problem = (self._handle, self._matmul, *self._layouts, preference)
        _call("MatmulAlgoGetHeuristic", *problem, _MOST_CANDIDATES, heuristics, byref(found))
        self.algorithms = heuristics[: found.value]

    def _create(self, kind: str, *args: Any, settings: dict[int, Any]) -> c_void_p:
        made = c_void_p()
        _call(f"{kind}Create", byref(made), *args)
        weakref.finalize(self, _call, f"{kind}Destroy", made)
        for attribute, value in settings.items():
            _call(f"{kind}SetAttribute", made, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
        return made

    def _layout(self, matrix: torch.Tensor) -> c_void_p:
        rows, columns = matrix.shape
        shape = (c_uint64(columns), c_uint64(rows), c_int64(matrix.stride(0)))
        return self._create("MatrixLayout", DATA_TYPES[matrix.dtype], *shape, settings={})

    def run(self, algorithm: Any) -> None:
        a, b, c, d = (
            (c_void_p(matrix.data_ptr()), layout)
            for matrix, layout in zip(self._matrices, self._layouts, strict=True)
        )
        operands = (byref(c_float(1)), *a, *b, byref(c_float(0)), *c, *d)
        workspace = (c_void_p(self._workspace.data_ptr()), c_size_t(_WORKSPACE_BYTES))
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call("Matmul", self._handle, self._matmul, *operands, algorithm, *workspace, stream)
