"""The functions that a trace records as a whole, before torch takes them apart into operators."""

import inspect
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tilewire.nn.check.trace import Trace
from tilewire.nn.layers.trees import tensors_in

_F = torch.nn.functional
_DROPOUTS = {
    *(_F.dropout, _F.dropout1d, _F.dropout2d, _F.dropout3d, _F.alpha_dropout, _F.feature_alpha_dropout),
    torch.dropout,
}


class Functions(TorchFunctionMode):
    """Dropout would draw differently for a shard, so it is recorded and drops nothing."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self._trace, kwargs or {}
        if isinstance(func, HigherOrderOperator):  # such as flex_attention, which no mode can look into
            inputs = [trace.value_of(x) for x in tensors_in((args, kwargs)).values()]
            with _disable_current_modes():
                result = func(*args, **kwargs)
            for output in tensors_in(result).values():
                trace.record(output, inputs, operator=func.name())
            return result
        if func in _DROPOUTS:
            if func is torch.dropout:
                x, p, training = (*args, *kwargs.values())[:3]
            else:
                bound = inspect.signature(func).bind(*args, **kwargs)
                bound.apply_defaults()
                x, p, training = bound.args[:3]
            if p and training:
                value = trace.value_of(x)
                with trace.paused():
                    x = x.clone()
                trace.record(x, [value], operator="dropout", is_tokenwise=func is _F.dropout, draws=True)
            return x
        if func is _F.scaled_dot_product_attention and (args[4] if args[4:] else kwargs.get("dropout_p")):
            query = trace.value_of(args[0] if args else kwargs["query"])
            trace.record(None, [query], operator="dropout", draws=True)
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
            )
        return func(*args, **kwargs)
