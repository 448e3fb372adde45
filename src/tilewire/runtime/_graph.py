"""CUDA graphs that work in every GPU mode."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from tilewire.runtime._board import NO_TIMEOUT
from tilewire.runtime._driver import upload_graph
from tilewire.runtime._engine import Engine

# A capture begins by synchronising the device, which would spoil another thread's.
_capturing = threading.Lock()


class Graph:
    """What `world.capture(fn)` returns. `result` is what `fn` returned; each replay rewrites its tensors."""

    def __init__(self, engine: Engine, fn: Callable[[], Any]) -> None:
        self._engine, self._graph = engine, torch.cuda.CUDAGraph()
        # A partition's work must be captured on its own stream to stay on its SMs.
        stream = engine.device.current_stream() if engine.mode == "split" else None
        with _capturing:
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self.result = fn()
            if stream is not None:  # a first replay's upload, like a load, can block while a peer spins
                upload_graph(self._graph, stream)
        engine.control.exchange("capture()", None, timeout=NO_TIMEOUT)

    def replay(self) -> None:
        """Queue the graph on the current stream. Every rank must replay it; raises any earlier fault."""
        self._engine.begin()
        self._engine.meet_threads()
        self._graph.replay()
        self._engine.meet_threads()
