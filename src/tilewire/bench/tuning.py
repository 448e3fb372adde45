"""Tuning the operation of a workload."""

from typing import Any

from tilewire import ops
from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.data import Inputs
from tilewire.bench.options import Options
from tilewire.bench.runner import settings_for, settle_ranks, start_ranks
from tilewire.bench.workload import Operation
from tilewire.runtime import World

Tuned = tuple[str, list[dict[str, Any]]]  # the call in words, and its candidates from the fastest


def tune_all(configurations: list[Options]) -> list[Tuned]:
    """They share a workload and a set of ranks."""
    configurations = [settle_ranks(options) for options in configurations]
    first = configurations[0]
    if not issubclass(WORKLOADS[first.workload].load(), Operation):
        raise ValueError(
            f"{first.workload} has no algorithms to choose from; tune one such as gemm-all-reduce"
        )
    with start_ranks(first.num_ranks, settings_for(configurations)) as run:
        return [run(_tune, options) for options in configurations]


def _tune(world: World, options: Options) -> Tuned:
    workload = WORKLOADS[options.workload].load()(options, world)
    assert isinstance(workload, Operation)
    workload.fill(Inputs(0, world.device))  # zeros would run faster than real data does
    candidates = ops.tune(lambda _, **how: workload.call(**how), world)
    return str(world._launcher.last_choice.problem), candidates
