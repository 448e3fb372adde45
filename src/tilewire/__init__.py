"""Multi-GPU Triton kernels on a symmetric heap.

Names load on first use, so that `tilewire overlap` never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilewire._version import __version__ as __version__

_SUBPACKAGES = ("iris", "nn", "timeline")
_NAMES_BY_MODULE = {
    "errors": "HeapExhausted MismatchError RaceError RankFailure TilewireError WaitTimeout",
    "interpreter": "Check",
    "language": "barrier epoch gemm_tile get launch_count put rank remote signal size span_begin span_end "
    "tile_coords wait",
    "ops": "Config Route Work all_gather all_gather_matmul all_reduce all_reduce_rms_norm all_to_all "
    "broadcast combine dispatch gemm_operand matmul_all_gather matmul_all_reduce matmul_reduce_scatter moe "
    "merge_attention quantize reduce_scatter tune",
    "ops.attention": "attention join_sequence split_sequence",
    "runtime": "Graph Timing World do_bench init spawn",
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if TYPE_CHECKING:
    from tilewire import timeline as timeline
    from tilewire.errors import *  # noqa: F403
    from tilewire.interpreter import Check as Check
    from tilewire.language import *  # noqa: F403
    from tilewire.ops import *  # noqa: F403
    from tilewire.ops.attention import *  # noqa: F403
    from tilewire.runtime import Graph as Graph
    from tilewire.runtime import Timing as Timing
    from tilewire.runtime import World as World
    from tilewire.runtime import do_bench as do_bench
    from tilewire.runtime import init as init
    from tilewire.runtime import spawn as spawn
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return [*__all__, *_SUBPACKAGES, "__version__"]
