"""What `tilewire bench` runs: workloads, their baselines, and sweeps over them.

The command imports from here. What needs torch loads on first use, so that bad input gets a quick answer.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from tilewire.bench.catalog import WORKLOADS, configurations
from tilewire.bench.labels import caveat, describe, differing, heading
from tilewire.bench.main_process import is_main_process, wait_for_the_report
from tilewire.bench.options import OPTIONS, Options, flag
from tilewire.bench.plot import draw, require_drawable
from tilewire.bench.results import Result, failed, load, require_writable, save
from tilewire.bench.sweep import read_sweep
from tilewire.bench.traces import trace_paths
from tilewire.bench.values import Parse, truth

__all__ = [
    "OPTIONS",
    "WORKLOADS",
    "Options",
    "Parse",
    "Result",
    "caveat",
    "configurations",
    "describe",
    "differing",
    "draw",
    "failed",
    "flag",
    "heading",
    "is_main_process",
    "is_slow_to_interpret",
    "load",
    "read_sweep",
    "require_drawable",
    "require_writable",
    "run_all",
    "save",
    "trace_paths",
    "truth",
    "tune_all",
    "wait_for_the_report",
]

_NEEDING_TORCH = {"is_slow_to_interpret": "runner", "run_all": "runner", "tune_all": "tuning"}

if TYPE_CHECKING:
    from tilewire.bench.runner import is_slow_to_interpret, run_all
    from tilewire.bench.tuning import tune_all
else:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{__name__}.{_NEEDING_TORCH[name]}:{name}")
