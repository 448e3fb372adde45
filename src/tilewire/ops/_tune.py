"""Measuring an operation's candidates on this machine, when asked to."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewire.ops._algorithms import automatic
from tilewire.ops._config import Config
from tilewire.ops._plan import Plan
from tilewire.runtime import World, compare_times, save_winner

_REPEATS = 15
_FINALISTS = 2


def tune(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Time the candidates for `operation(*args, **kwargs)`, and make `algorithm="auto"` use the fastest.

    For example `tw.tune(tw.matmul_all_reduce, a, b, world)`. Collective; the call runs many times. The winner
    is kept in the tuning cache, for later jobs on the same device, mode, link, rank count and versions.
    Returns every candidate's "algorithm", "config" and "ms", fastest first.
    """
    world = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, World)), None)
    if world is None or not callable(operation) or {"algorithm", "config"} & kwargs.keys():
        raise TypeError(
            "tw.tune takes an operation and its arguments, without algorithm or config, "
            f"as in tw.tune(tw.all_reduce, x, world); got {operation!r} and keywords {sorted(kwargs)}"
        )
    if world.node is not world:
        raise ValueError("tw.tune measures the operations of one machine; give it world.node")
    launcher, call = world._launcher, partial(operation, *args, **kwargs)
    call()
    problem = launcher.last_plan.problem

    def measure(candidates: list[tuple[str, Config]]) -> list[tuple[float, str, Config]]:
        def contender(algorithm: str, config: Config) -> Callable[[Any], Any]:
            return lambda _: call(algorithm=algorithm, config=config)

        repeat = 1 if world.mode == "cpu" else _REPEATS
        timings = compare_times({str(c): contender(*c) for c in candidates}, world, warmup=1, repeat=repeat)
        return sorted(((timings[str(c)].ms, *c) for c in candidates), key=lambda result: result[0])

    defaults = measure([(algorithm, Config()) for algorithm in automatic(problem, launcher)])
    finalists = []
    for _, algorithm, config in defaults[:_FINALISTS]:
        call(algorithm=algorithm, config=config)
        finalists += [(algorithm, other) for other in [config, *_neighbours(launcher.last_plan)]]
    results: list[dict[str, Any]] = [
        {"algorithm": algorithm, "config": config._given(), "ms": ms}
        for ms, algorithm, config in [*measure(finalists), *defaults[_FINALISTS:]]
    ]
    launcher.tuned[str(problem)] = results[0]
    launcher.plans = {key: plan for key, plan in launcher.plans.items() if key[:2] != (problem, "auto")}
    launcher.recordings.clear()
    if world.rank == 0:
        save_winner(launcher, str(problem), results[0])
    world.barrier()
    return [results[0], *sorted(results[1:], key=lambda result: result["ms"])]


def _neighbours(plan: Plan) -> list[Config]:
    tuning = plan.tuning
    configs = [Config(comm_sms=max(1, tuning.comm_sms // divisor)) for divisor in (2, 4)]
    if plan.problem.is_gemm and plan.algorithm != "unfused":
        configs += [Config(group_m=tuning.group_m * 2), Config(group_m=max(1, tuning.group_m // 2))]
        configs.append(Config(block_n=tuning.block_n // 2))
    return list(dict.fromkeys(configs))
