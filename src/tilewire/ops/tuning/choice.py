"""Deciding how a call runs: as the user asks, or as `tw.tune` measured, or as the cost model estimates."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewire.ops.config import Config, KernelConfig, given_fields
from tilewire.ops.op import Problem
from tilewire.ops.tuning import buckets
from tilewire.ops.tuning.cost_model import automatic, cheapest, cheapest_collective, obstacle_to, usable
from tilewire.ops.tuning.heuristics import resolve_config, warn_of_limits
from tilewire.runtime import Launcher, signature_of

_OPEN = Config()


class Decision(NamedTuple):
    algorithm: str
    collective: str  # the algorithm of the communication, where it runs on its own
    config: KernelConfig


class Choice(NamedTuple):
    problem: Problem
    algorithm: str
    collective: str
    config: KernelConfig
    description: str
    signature: int  # 31 bits of the description, for kernels to compare


def decide(launcher: Launcher, problem: Problem, algorithm: str, config: Config) -> Decision:
    name = cheapest(problem, config, launcher) if algorithm == "auto" else algorithm
    settled = resolve_config(problem, problem.op.algorithms[name], config, launcher)
    collective = cheapest_collective(problem, settled, launcher)[1] if problem.collective else name
    return Decision(name, collective, settled)


def decide_for_bucket(
    launcher: Launcher,
    problem: Problem,
    inputs: Sequence[Any],
    count: int,
    algorithm: str,
    config: Config | None,
) -> Decision:
    """For the largest call of `problem`'s family in the bucket of `count` tokens."""
    key = (buckets.family(problem), buckets.bucket(count), algorithm, config)
    decision: Decision | None = launcher.decisions.get(key)
    if decision is None:
        largest = (
            problem
            if problem.token_dim is None
            else problem.op.infer(
                launcher.size, *buckets.inputs_for(problem, inputs, key[1]), **problem.arguments
            )
        )
        decision = launcher.decisions[key] = decide(launcher, largest, algorithm, config or _OPEN)
    return decision


def _winner(launcher: Launcher, problem: Problem) -> tuple[str, Config] | None:
    """A winner for the same call without its extra results serves too, unless it would not make them."""
    winner = launcher.tuned.get(str(problem))
    if winner is None and problem.op.extra_result:
        option, lacking = problem.op.extra_result
        winner = launcher.tuned.get(
            str(problem._replace(options=tuple(o for o in problem.options if o[0] != option)))
        )
        winner = None if isinstance(winner, dict) and winner.get("algorithm") in lacking else winner
    if not winner:
        return None
    try:
        if winner["algorithm"] not in automatic(problem, _OPEN, launcher):
            raise ValueError(f"auto cannot use {winner['algorithm']!r}")
        return winner["algorithm"], Config(**winner["config"])
    except (KeyError, TypeError, ValueError) as error:
        warnings.warn(f"ignoring the tuning cache's damaged entry for {problem}: {error}", stacklevel=2)
        return None


def _require_usable(launcher: Launcher, problem: Problem, name: str, config: Config) -> None:
    algorithm = problem.op.algorithms.get(name) if isinstance(name, str) else None
    if obstacle := obstacle_to(problem, algorithm, config, launcher) if algorithm else "does not exist":
        choices = ", ".join(map(repr, ["auto", *usable(problem, config, launcher)]))
        raise ValueError(f"{problem.op.name}: algorithm={name!r} {obstacle}; use one of {choices}")


def choose(
    launcher: Launcher, problem: Problem, inputs: Sequence[Any], algorithm: str, config: Config | None
) -> Choice:
    if algorithm != "auto":
        _require_usable(launcher, problem, algorithm, config or _OPEN)
    elif config is None and launcher.tuned:
        algorithm, config = _winner(launcher, problem) or (algorithm, config)
    name, collective, settled = decide_for_bucket(
        launcher, problem, inputs, buckets.count_tokens(problem), algorithm, config
    )
    if problem.collective and launcher.tuned and (winner := _winner(launcher, problem.collective)):
        collective = winner[0]
    description = f"{problem}, algorithm={name!r}"
    if config and given_fields(config):
        description += f", config={config}"
        warn_of_limits(config, settled)
    return Choice(problem, name, collective, settled, description, signature_of(description))
