"""Iris's interface, as a thin layer over tilewire: write `from tilewire import iris` for `import iris`."""

from logging import DEBUG, ERROR, INFO, WARNING
from typing import NoReturn

from tilewire.iris import _left_out, _paths, ccl, device, hip, ops
from tilewire.iris._context import Iris, iris
from tilewire.iris._device import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_sub,
    atomic_xchg,
    atomic_xor,
    copy,
    get,
    load,
    put,
    store,
)
from tilewire.iris._device_context import Context
from tilewire.iris._environment import get_device_id_for_rank, is_simulation_env
from tilewire.iris._events import DeviceTracing, TraceEvent
from tilewire.iris._logging import logger, set_logger_level
from tilewire.iris._tiles import AllReduceConfig, TensorView, Tile, TileView, make_tensor_view
from tilewire.iris._timer import do_bench
from tilewire.iris._tracing import Tracing

DeviceContext = Context
_paths.register(__name__)

__all__ = [
    "DEBUG",
    "ERROR",
    "INFO",
    "WARNING",
    "AllReduceConfig",
    "Context",
    "DeviceContext",
    "DeviceTracing",
    "Iris",
    "TensorView",
    "Tile",
    "TileView",
    "TraceEvent",
    "Tracing",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_sub",
    "atomic_xchg",
    "atomic_xor",
    "ccl",
    "copy",
    "device",
    "do_bench",
    "get",
    "get_device_id_for_rank",
    "hip",
    "iris",
    "is_simulation_env",
    "load",
    "logger",
    "make_tensor_view",
    "ops",
    "put",
    "set_logger_level",
    "store",
]


def __getattr__(name: str) -> NoReturn:
    if name in _left_out.LEFT_OUT_EXPORTS:
        _left_out.refuse(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
