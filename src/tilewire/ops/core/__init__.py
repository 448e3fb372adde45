"""The path of a call, from the user's function to a launch plan. It treats all operations alike."""

from tilewire.ops.core.arguments import (
    FLOATS,
    Shaped,
    dimension,
    require_dtype,
    require_out,
    resized,
    same_as,
)
from tilewire.ops.core.gradients import AUTO, keep_options, operators, own_slice, shared
from tilewire.ops.core.plan import Plan
from tilewire.ops.core.registration import register
from tilewire.ops.core.routing import OperatorMode, autocast, dispatch

__all__ = [
    "AUTO",
    "FLOATS",
    "OperatorMode",
    "Plan",
    "Shaped",
    "autocast",
    "dimension",
    "dispatch",
    "keep_options",
    "operators",
    "own_slice",
    "register",
    "require_dtype",
    "require_out",
    "resized",
    "same_as",
    "shared",
]
