"""gloo in place of NCCL, with NCCL's place in the order of a stream."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from tilewire.run.patching import wrap

# The methods of a process group. Versions of torch have different ones.
_COLLECTIVES = (
    "barrier broadcast scatter gather reduce allreduce allreduce_coalesced allgather allgather_coalesced "
    "_allgather_base all_gather_single all_gather_single_coalesced allgather_into_tensor_coalesced "
    "reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced "
    "reduce_scatter_tensor_coalesced alltoall alltoall_base all_to_all_single"
)
COLLECTIVES = [name for name in _COLLECTIVES.split() if hasattr(dist.ProcessGroup, name)]


class Then:
    """A process group's `Work`, with more to do once it has been waited for."""

    def __init__(self, work: Any, finish: Callable[[], object]) -> None:
        self._work, self._finish = work, [finish]

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        done = self._work is None or self._work.wait(*args, **kwargs)
        while self._finish:
            self._finish.pop()()
        return done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def use_gloo(when: Callable[[int | None], bool]) -> None:
    """`when` takes the world size that the script gives, if it gives one."""

    def make_group(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make).bind(*args, **kwargs)
        given = call.arguments
        if when(given.get("world_size")):
            given.pop("device_id", None)
            if "nccl" in str(given.get("backend") or "nccl").lower():
                given["backend"] = "gloo"
                given.pop("pg_options", None)
        return make(*call.args, **call.kwargs)

    def barrier(
        wait: Callable[..., Any],
        group: Any = None,
        async_op: bool = False,
        device_ids: Any = None,
        **more: Any,
    ) -> Any:
        return wait(group, async_op, None if when(None) else device_ids, **more)

    wrap(dist, "barrier", barrier)
    for name in "init_process_group", "new_group":
        wrap(distributed_c10d, name, make_group)
        for module in dist, device_mesh:
            setattr(module, name, getattr(distributed_c10d, name))
