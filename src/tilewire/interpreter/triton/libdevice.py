"""libdevice's mathematics, by torch's functions of the same meaning."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter.triton.numbers import convert, shaped_like, widen

_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("cos", "exp", "log", "log2", "pow", "sin", "tan")},
    "fast_dividef": torch.div,
    "nearbyint": torch.round,
    "rint": torch.round,
    "round": lambda x: x.trunc() + (2 * x.frac()).trunc(),  # halves go away from zero
}


def function(name: str) -> Callable[..., tl.tensor]:
    if name not in _FUNCTIONS:
        raise ValueError(f"cpu mode has no libdevice.{name}; it has {', '.join(sorted(_FUNCTIONS))}")
    return functools.partial(_apply, _FUNCTIONS[name])


def _apply(compute: Callable[..., torch.Tensor], first: tl.tensor, *others: tl.tensor) -> tl.tensor:
    operands = (first, *others)
    values = compute(*(torch.from_numpy(np.array(widen(x.handle).data)) for x in operands)).numpy()
    result = Handle(values, tl.int1) if values.dtype == bool else convert(values, first.dtype)
    return shaped_like(max(operands, key=lambda x: x.type.is_block()), result)
