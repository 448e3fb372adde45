"""Starting ranks, the symmetric heap, streams and copies, watching for faults, and the timer."""

from tilewire.runtime._do_bench import do_bench
from tilewire.runtime._graph import Graph
from tilewire.runtime._init import init
from tilewire.runtime._spawn import spawn
from tilewire.runtime._timer import Timing
from tilewire.runtime._world import World

__all__ = ["Graph", "Timing", "World", "do_bench", "init", "spawn"]
