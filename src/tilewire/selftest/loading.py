"""Compiling a step's kernels side by side before it runs. On a new machine that is most of its time."""

import copy
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton

from tilewire.runtime import Launch, World


class _Recorder:
    """Stands in for a device: it notes the launches of calls, and queues nothing."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self.by_kernel = defaultdict[Any, list[tuple[Launch, tuple[Any, ...]]]](list)

    def load(self, launch: Launch, args: tuple[Any, ...]) -> None:
        self.by_kernel[launch.kernel.fn, *launch.constants.values()].append((launch, args))

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: lambda *_: None) if name.startswith("bind_") else getattr(self._device, name)


def _build_launcher(*, src: Any, metadata: dict[str, Any], cache_hit: bool, **_: Any) -> None:
    """In the thread that compiled the kernel. Triton 3.6 would run a C compiler for each as it loads them."""
    if not cache_hit:
        triton.runtime.driver.active.launcher_cls(src, SimpleNamespace(**metadata))


def load_ahead(world: World, make_calls: Callable[[World], object]) -> None:
    """Collective. Load the kernels of the operations that `make_calls` calls, whose results are garbage."""
    node, device = world.node, world._launcher.device
    if not device.compiles:
        return
    recorder: Any = _Recorder(device)
    stand_in, launcher = object.__new__(World), copy.copy(node._launcher)
    launcher.device, launcher.plans = recorder, type(launcher.plans)()
    vars(stand_in).update(vars(node), _launcher=launcher)
    make_calls(stand_in)

    triton.knobs.compilation.listener = _build_launcher
    kernels = [*recorder.by_kernel.values()]
    # Processes each compile a share, and then find the others' in Triton's cache. Threads would take turns.
    for part in kernels[node.rank :: node.size] if node.mode == "gpu" else [], kernels:
        with device.loading_together():
            for launches in part:
                for launch, args in launches:
                    device.load(launch, args)
        node.barrier()
