"""Declaring a step, and what steps share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilewire.ops import all_reduce
from tilewire.runtime import World, init
from tilewire.selftest.options import Options


class Findings(NamedTuple):
    summary: str
    details: Mapping[str, Any] | None = None  # for the report
    is_slow: bool = False


class Failed(Exception):
    """The machine gave a wrong answer."""


class CannotRun(Exception):
    """The machine lacks what the step is about."""


@dataclass(frozen=True)
class Step:
    """`run(world, options)`, or `run(options)` if it makes its own worlds, on every rank.

    Those that make their own find a default gloo group, and are processes even in `split` mode.
    """

    run: Callable[..., Findings]
    remedy: str
    makes_worlds: bool = False
    needs_gpu: bool = False
    needs_processes: bool = False  # for its ranks, so that `split` mode does not even start it
    time_limits: int = 1  # how many it may take, as it compiles many kernels
    runs_for_a_time: bool = False  # that of `order_seconds`, which its limit does not count
    variables: Mapping[str, str] = field(default_factory=dict)


def open_world(options: Options, *, link: str | None = None, group: Any = None) -> World:
    mode = "cpu" if options.mode == "cpu" else "gpu"
    how: dict[str, Any] = options.for_worlds | {"mode": mode, "link": link or options.link}
    return init(group=group, **how)


def ones(world: World, length: int = 256) -> torch.Tensor:
    return torch.ones(length, device=world.device)


def require_sum_of_ones(total: torch.Tensor, ranks: int, what: str) -> None:
    if wrong := int((total != ranks).sum()):
        raise Failed(f"{what}: {wrong} of {total.numel()} sums are wrong")


def require_working(world: World, what: str) -> None:
    require_sum_of_ones(all_reduce(ones(world), world), world.size, what)


def has_own_gpus(world: World) -> bool:
    return world.mode == "gpu" and world._launcher.hardware.ranks_per_card == 1


def nccl_group(world: World) -> Any:
    if not (has_own_gpus(world) and dist.is_nccl_available()):
        world.close()  # or the other ranks would take this for a failure
        raise CannotRun("needs NCCL, and a GPU for each rank")
    return dist.new_group(backend="nccl")
