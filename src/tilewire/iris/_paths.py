"""Iris has moved its modules about, and its programs import the same names by several paths."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

_FUNCTIONS = (
    "load store get put copy atomic_add atomic_sub atomic_cas atomic_xchg atomic_xor atomic_and atomic_or "
    "atomic_min atomic_max"
)
_TILES = "Tile TileView TensorView AllReduceConfig make_tensor_view"
_CONTEXT = "Context DeviceContext"
_TRITON = {
    "": f"{_FUNCTIONS} {_TILES} {_CONTEXT}",
    ".context": _CONTEXT,
    ".ops": _FUNCTIONS,
    ".types": _TILES,
    ".tracing": "DeviceTracing",
}

# Each new module, after its parent: the module that has its names, and the names.
_PATHS = {
    "mem": ("", ""),
    **dict.fromkeys(("mem.utils", "device_utils"), (".device.utils", "get_cu_id get_xcc_id read_realtime")),
    **{f"{top}.triton{path}": ("", names) for top in ("mem", "device") for path, names in _TRITON.items()},
    "host": ("", ""),
    "host.iris": ("", "Iris iris"),
    "host.tracing": ("", "TraceEvent Tracing"),
    "host.tracing.events": ("._events", "EVENT_NAMES TraceEvent"),
    "tracing": ("", "DeviceTracing TraceEvent Tracing"),
    "tracing.events": ("._events", "EVENT_NAMES TraceEvent"),
    "ccl.config": (".ccl", "Config"),
    "ccl.utils": (".ccl", "ReduceOp"),
    "ccl.all_gather": (".ccl", "all_gather"),
    "ccl.all_reduce": (".ccl", "AllReduceWorkspace all_reduce all_reduce_preamble"),
    "ccl.all_to_all": (".ccl", "all_to_all"),
    "ccl.reduce_scatter": (".ccl", "reduce_scatter"),
    "ops.config": (".ops", "FusedConfig"),
    "ops.workspace": (".ops", "FusedWorkspace"),
    "ops.matmul_all_gather": (".ops", "matmul_all_gather"),
    **{
        f"ops.{name}": (".ops", f"{name} {name}_preamble")
        for name in (
            "all_gather_matmul",
            "all_gather_matmul_hbm_buffer",
            "matmul_all_reduce",
            "matmul_reduce_scatter",
        )
    },
}


def register(package: str) -> None:
    """Make each path importable below `package`. A function keeps its place where a module has its name."""
    for path, (source, names) in _PATHS.items():
        name = f"{package}.{path}"
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update({each: getattr(sys.modules[package + source], each) for each in names.split()})
        parent_name, _, child = name.rpartition(".")
        parent: dict[str, Any] = vars(sys.modules[parent_name])
        parent.setdefault("__path__", [])
        parent.setdefault(child, module)
