"""Measuring an operation's candidates on this machine, when asked to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tilewire.ops.config import Config, given_fields
from tilewire.ops.core.work import Work
from tilewire.ops.transport.hierarchical import flat
from tilewire.ops.tuning.choice import Choice
from tilewire.ops.tuning.cost_model import automatic
from tilewire.ops.tuning.tiles import first_block
from tilewire.runtime import World, compare_times, save_winner

_REPEATS = 15
_FINALISTS = 2


def tune(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Time the candidates for `operation(*args, **kwargs)`, and make `algorithm="auto"` use the fastest.

    For example `tw.tune(tw.matmul_all_reduce, a, b, world)`. Collective. The call runs many times, and
    afterwards every argument, `out` included, holds what it held before. The winner is kept in the tuning
    cache, for later jobs on the same device, mode, link, rank count and versions. Returns every candidate's
    "algorithm", "config" and "ms", fastest first.
    """
    world = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, World)), None)
    if world is None or not callable(operation) or {"algorithm", "config"} & kwargs.keys():
        raise TypeError(
            "tw.tune takes an operation and its arguments, without algorithm or config, "
            f"as in tw.tune(tw.all_reduce, x, world); got {operation!r} and keywords {sorted(kwargs)}"
        )
    if world.node is not world:
        raise ValueError("tw.tune measures the operations of one machine; give it world.node")
    launcher = world._launcher
    launcher.begin()
    launcher.device.settle()
    arguments = tree_leaves(
        [args, kwargs, getattr(operation, "args", None), getattr(operation, "keywords", None)]
    )
    before = [(x.detach(), x.detach().clone()) for x in arguments if isinstance(x, torch.Tensor)]
    try:
        results = _measure_candidates(world, partial(_finished, operation, *args, **kwargs))
    finally:
        for x, values in before:
            if not torch.equal(_as_bytes(x), _as_bytes(values)):  # an input may be read-only
                x.copy_(values)
    problem = str(launcher.last_choice.problem)
    launcher.tuned[problem] = results[0]
    launcher.choices.clear()
    launcher.plans.clear()
    if world.rank == 0:
        save_winner(launcher, problem, results[0])
    world.barrier()
    return [results[0], *sorted(results[1:], key=lambda result: result["ms"])]


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return flat(x).view(torch.uint8)


def _finished(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    result = operation(*args, **kwargs)
    if isinstance(result, Work):
        result.wait()


def _measure_candidates(world: World, call: Callable[..., None]) -> list[dict[str, Any]]:
    """The winner comes first."""

    def measure(candidates: list[tuple[str, Config]]) -> list[tuple[float, str, Config]]:
        def contender(algorithm: str, config: Config) -> Callable[[Any], Any]:
            return lambda _: call(algorithm=algorithm, config=config)

        repeat = 1 if world.mode == "cpu" else _REPEATS
        timings = compare_times({str(c): contender(*c) for c in candidates}, world, warmup=1, repeat=repeat)
        return sorted(((timings[str(c)].ms, *c) for c in candidates), key=lambda result: result[0])

    launcher = world._launcher
    call()
    defaults = measure(
        [(name, Config()) for name in automatic(launcher.last_choice.problem, Config(), launcher)]
    )
    finalists = []
    for _, algorithm, config in defaults[:_FINALISTS]:
        call(algorithm=algorithm, config=config)
        finalists += [(algorithm, other) for other in [config, *_neighbours(launcher.last_choice)]]
    return [
        {"algorithm": algorithm, "config": given_fields(config), "ms": ms}
        for ms, algorithm, config in [*measure(finalists), *defaults[_FINALISTS:]]
    ]


def _neighbours(choice: Choice) -> list[Config]:
    settled, problem = choice.config, choice.problem
    configs = [Config(comm_sms=max(1, settled.comm_sms // divisor)) for divisor in (2, 4)]
    if problem.gemm and not problem.op.algorithms[choice.algorithm].vendor_gemm:
        configs += [Config(group_m=settled.group_m * 2), Config(group_m=max(1, settled.group_m // 2))]
        configs.append(Config(block_n=first_block(settled.block_n) // 2))
    return list(dict.fromkeys(configs))
