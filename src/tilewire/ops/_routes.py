"""Which function carries out an operation: one for a single node, and one for a world of several."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewire.ops import _across_nodes
from tilewire.ops._all_gather import all_gather
from tilewire.ops._all_gather_matmul import all_gather_matmul
from tilewire.ops._all_reduce import all_reduce
from tilewire.ops._all_reduce_rms_norm import all_reduce_rms_norm
from tilewire.ops._all_to_all import all_to_all
from tilewire.ops._broadcast import broadcast
from tilewire.ops._matmul_all_gather import matmul_all_gather
from tilewire.ops._matmul_all_reduce import matmul_all_reduce
from tilewire.ops._matmul_reduce_scatter import matmul_reduce_scatter
from tilewire.ops._reduce_scatter import reduce_scatter
from tilewire.ops._repeats import call_or_repeat
from tilewire.runtime import Cluster, World

__all__ = [
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "broadcast",
    "matmul_all_gather",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "reduce_scatter",
]

ON_ONE_NODE: dict[str, Callable[..., Any]] = {name: globals()[name] for name in __all__}
ACROSS_NODES: dict[str, Callable[..., Any]] = {name: getattr(_across_nodes, name) for name in __all__}


def implementation(operation: str, world: object) -> Callable[..., Any]:
    if type(world) is World:
        return partial(call_or_repeat, ON_ONE_NODE[operation], world._launcher)
    return (ACROSS_NODES if type(world) is Cluster else ON_ONE_NODE)[operation]
