"""Starting ranks, the symmetric heap, launching, faults and the timer. Other packages import from here."""

from tilewire.runtime.benchmarking import do_bench
from tilewire.runtime.bootstrap.init import choose_gpu, connect_to_launcher, init, under_launcher
from tilewire.runtime.bootstrap.spawn import Ranks, modules_to_preload, spawn
from tilewire.runtime.cluster import Cluster
from tilewire.runtime.control.shm_store import signature_of
from tilewire.runtime.device.base import COLD_CAPTURE, Hardware, Speeds
from tilewire.runtime.device.cpu import INTERPRETER
from tilewire.runtime.device.cuda_driver import has_peer_atomics
from tilewire.runtime.device.network import NetworkGroup, Transfer
from tilewire.runtime.device.torch_mapping import COUNTS_RENDEZVOUS
from tilewire.runtime.launch.graph import Graph
from tilewire.runtime.launch.launcher import NOT_SYMMETRIC, Launcher
from tilewire.runtime.launch.plan import LaunchPlan, PlanBuilder, plan_launch
from tilewire.runtime.measure.timer import Contender, Phases, Stopwatch, Timing, compare_times, time_once
from tilewire.runtime.measure.trace import SPAN, Recording, chrome_trace, read_clock_together
from tilewire.runtime.measure.tuning_cache import cache_path, save_winner
from tilewire.runtime.regions import PACKETS_PER_PEER, aligned
from tilewire.runtime.settings import (
    DEFAULT_HEAP_SIZE,
    DEFAULT_TIMEOUT,
    Settings,
    make_settings,
    one_of,
    resolve_mode,
    whole_number,
)
from tilewire.runtime.steps import Copy, Launch, Step, Wait, describe
from tilewire.runtime.world import World, require_world, world_named

__all__ = [
    "COLD_CAPTURE",
    "COUNTS_RENDEZVOUS",
    "DEFAULT_HEAP_SIZE",
    "DEFAULT_TIMEOUT",
    "INTERPRETER",
    "NOT_SYMMETRIC",
    "PACKETS_PER_PEER",
    "SPAN",
    "Cluster",
    "Contender",
    "Copy",
    "Graph",
    "Hardware",
    "Launch",
    "LaunchPlan",
    "Launcher",
    "NetworkGroup",
    "Phases",
    "PlanBuilder",
    "Ranks",
    "Recording",
    "Settings",
    "Speeds",
    "Step",
    "Stopwatch",
    "Timing",
    "Transfer",
    "Wait",
    "World",
    "aligned",
    "cache_path",
    "choose_gpu",
    "chrome_trace",
    "compare_times",
    "connect_to_launcher",
    "describe",
    "do_bench",
    "has_peer_atomics",
    "init",
    "make_settings",
    "modules_to_preload",
    "one_of",
    "plan_launch",
    "read_clock_together",
    "require_world",
    "resolve_mode",
    "save_winner",
    "signature_of",
    "spawn",
    "time_once",
    "under_launcher",
    "whole_number",
    "world_named",
]
