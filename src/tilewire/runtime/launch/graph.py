"""CUDA graphs that work in every GPU mode."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewire.runtime.control.shm_store import NO_TIMEOUT
from tilewire.runtime.device.cuda_driver import upload_graph
from tilewire.runtime.launch.launcher import Launcher

# A capture begins by synchronising the device, which would spoil another thread's.
_capturing = threading.Lock()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old graph or heap is among the calls that spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """What `world.capture(fn)` returns. `result` is what `fn` returned; each replay rewrites its tensors."""

    def __init__(self, launcher: Launcher, fn: Callable[[], Any]) -> None:
        self._launcher, self._graph = launcher, torch.cuda.CUDAGraph()
        # A partition's work must be captured on its own stream to stay on its SMs.
        stream = launcher.device.current_stream() if launcher.mode == "split" else None
        self._symmetric_tensors = launcher.retained = list[torch.Tensor]()
        with _capturing, _without_collection():
            try:
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    self.result = fn()
            finally:
                launcher.retained = None
            if stream is not None:  # a first replay's upload, like a load, can block while a peer spins
                upload_graph(self._graph, stream)
        launcher.control.exchange("capture()", None, timeout=NO_TIMEOUT)

    def replay(self) -> None:
        """Queue the graph on the current stream. Every rank must replay it; raises any earlier fault."""
        self._launcher.begin()
        self._launcher.thread_barrier()
        self._graph.replay()
        self._launcher.thread_barrier()
