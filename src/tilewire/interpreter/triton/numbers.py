"""Triton's types in numpy. The floats that numpy lacks are held as bits and computed in fp32."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter.core.raw import Array

_FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
HELD_AS_BITS = frozenset({"bf16", *_FP8})
_numpy_types: dict[str, np.dtype[Any]] = {}


@functools.cache
def _fp8_values(name: str) -> Array:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(_FP8[name]).float().numpy()


def decode(data: Array, dtype: tl.dtype) -> Array:
    """The numbers that `data` stands for, in a type that numpy can compute in."""
    if dtype.name not in HELD_AS_BITS:
        return data
    if dtype.name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    values: Array = _fp8_values(dtype.name)[data]
    return values


def encode(values: Array, dtype: tl.dtype) -> Array:
    """The bits of `values` in one of `HELD_AS_BITS`, rounded to nearest even. fp8 saturates, as on a GPU."""
    values = np.array(values, np.float32, ndmin=1)
    if dtype.name == "bf16":
        bits = values.view(np.uint32)
        rounded: Array = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
        rounded[np.isnan(values)] = 0x7FFF
        return rounded
    largest = torch.finfo(_FP8[dtype.name]).max
    return torch.from_numpy(values).clamp(-largest, largest).to(_FP8[dtype.name]).view(torch.uint8).numpy()


def numpy_type(dtype: tl.dtype) -> np.dtype[Any]:
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = stock._get_np_dtype(dtype)
    return _numpy_types[dtype.name]


def widen(value: Handle) -> Handle:
    dtype = value.dtype.scalar
    return Handle(decode(value.data, dtype), tl.float32) if dtype.name in HELD_AS_BITS else value


def convert(values: Array, dtype: tl.dtype) -> Handle:
    if dtype.name in HELD_AS_BITS:
        return Handle(encode(values, dtype), dtype)
    return Handle(values.astype(numpy_type(dtype), copy=False), dtype)


def saturate(values: Array, integers: np.dtype[Any]) -> Array:
    """Floats as integers, as a GPU converts them: beyond the range they stop at its ends, and NaN is 0."""
    limits, values = np.iinfo(integers), np.nan_to_num(values.astype(np.float64))
    within = values.clip(limits.min, np.nextafter(float(limits.max + 1), 0)).astype(integers)
    return np.where(values >= float(limits.max), integers.type(limits.max), within)


def shaped_like(model: tl.tensor, handle: Handle) -> tl.tensor:
    """`handle` as a tensor: a block if `model` is one, and otherwise a scalar."""
    block = model.type.is_block()
    return tl.tensor(handle, tl.block_type(handle.dtype, list(handle.data.shape)) if block else handle.dtype)
