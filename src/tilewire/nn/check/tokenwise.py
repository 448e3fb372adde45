"""The operators that are known to treat tokens one by one. Any other must see all of them.

An activation's last dimension holds features, and all others count tokens. The rules read dimensions and
not sizes, so what holds for one batch holds for all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_COPIES = {"_to_copy", "clone", "detach", "alias", "_prelu_kernel", "copy_"}
RESHAPES = {"view", "_unsafe_view", "reshape"}
_ALONG_A_DIMENSION = {
    *("mean", "sum", "var", "std", "var_mean", "amax", "amin", "linalg_vector_norm"),
    *("_softmax", "_log_softmax", "slice", "split", "split_with_sizes", "cat", "glu"),
}
_NORMS = {"native_layer_norm", "_fused_rms_norm"}


def is_tokenwise(func: Any, args: Sequence[Any], result: Any, is_fixed: Callable[[Tensor], bool]) -> bool:
    """`is_fixed` tells a tensor that no token has a part in, such as a weight."""
    name = func.overloadpacket.__name__
    output = result[0] if isinstance(result, (tuple, list)) and result else result
    if not isinstance(output, Tensor) or not args:
        return False
    operands = [x for x in (args[0] if name == "cat" else args) if isinstance(x, Tensor)]
    activations = [x for x in operands if not is_fixed(x)]
    if name in ("mm", "addmm"):
        return len(activations) == 1 and activations[0] is operands[-2]
    if name == "embedding":
        return is_fixed(args[0])
    if not activations or not output.is_floating_point():
        return False
    if name in RESHAPES:
        return bool(output.ndim > 1 and output.shape[-1] == args[0].shape[-1])
    if any(x.shape[:-1] != output.shape[:-1] for x in activations):
        return False
    if torch.Tag.pointwise in func.tags or name in _COPIES:
        return all(x.shape[:-1].numel() == 1 for x in operands if is_fixed(x))
    if name in _NORMS:
        return len(args[1]) == 1
    if name in _ALONG_A_DIMENSION and len(activations) == len(operands):
        return _dimensions(func, args) in ([-1], [output.ndim - 1])
    return False


def _dimensions(func: Any, args: Sequence[Any]) -> list[int] | None:
    for index, argument in enumerate(func._schema.arguments):
        if argument.name == "dim":
            dim = args[index] if index < len(args) else argument.default_value
            return [dim] if isinstance(dim, int) else dim and list(dim)
    return None
