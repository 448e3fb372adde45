"""Scaling floats into fp8. A group's largest finite magnitude becomes the type's largest number.

An infinity or a NaN becomes NaN, and leaves the rest of its group as accurate as it would have been.
"""

import triton
import triton.language as tl

_SMALLEST_SCALE = tl.constexpr(2.0**-126)  # the least normal fp32, so that a group of zeros stays zeros


@triton.constexpr_function
def _largest(dtype: tl.dtype) -> float:
    return {"fp8e4nv": 448.0, "fp8e4b8": 240.0}.get(dtype.name, 57344.0)


@triton.jit
def magnitude(x):
    """Of fp32 values, for the maximum over a group."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def scale_for(largest_magnitude, FP8: tl.constexpr):
    largest = tl.full(largest_magnitude.shape, _largest(FP8), tl.float32)
    return tl.maximum(tl.div_rn(largest_magnitude, largest), tl.full((), _SMALLEST_SCALE, tl.float32))


@triton.jit
def to_fp8(x, scale, FP8: tl.constexpr):
    """An exact division is a branch and a call, so there is one for each scale and not for each value."""
    inverse = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
    # The conversion itself would turn an infinity into the largest number.
    return tl.where(tl.abs(x) < float("inf"), x * inverse, float("nan")).to(FP8)


@triton.jit(do_not_specialize=["rows"])
def tilewire_quantize(
    x,
    q,
    scales,
    rows,
    columns,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SHARED: tl.constexpr,
):
    """`x` is [batches, rows, columns], in groups `width` wide. A program's `ROWS` may have a `SHARED` scale.

    `STEP` is "both", or for a scale that programs share "measure" and then "convert".
    """
    FP8: tl.constexpr = q.dtype.element_ty
    program, groups, bands = tl.program_id(0).to(tl.int64), tl.cdiv(columns, width), tl.cdiv(rows, ROWS)
    band, group = program // groups, (program % groups).to(tl.int32)
    in_batch = band % bands * ROWS + tl.arange(0, ROWS)[:, None]
    row, stop = band // bands * rows + in_batch, tl.minimum((group + 1) * width, columns)
    if STEP == "convert":
        scale = tl.load(scales)
    else:
        largest = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(group * width, stop, COLUMNS):
            at = first + tl.arange(0, COLUMNS)[None, :]
            values = tl.load(x + row * columns + at, (in_batch < rows) & (at < stop), 0.0)
            largest = tl.maximum(largest, magnitude(values.to(tl.float32)))
        if SHARED:
            scale = scale_for(tl.max(largest), FP8)
            tl.store(scales + program, scale)
        else:
            scale = scale_for(tl.max(largest, 1, keep_dims=True), FP8)
            tl.store(scales + row * groups + group, scale, in_batch < rows)
    if STEP != "measure":
        for first in range(group * width, stop, COLUMNS):
            at = first + tl.arange(0, COLUMNS)[None, :]
            mask = (in_batch < rows) & (at < stop)
            values = tl.load(x + row * columns + at, mask, 0.0).to(tl.float32)
            tl.store(q + row * columns + at, to_fp8(values, scale, FP8), mask)
