"""Deciding how a call runs, once for each distinct call."""

import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewire.errors import TilewireError
from tilewire.ops._algorithms import automatic, require_usable
from tilewire.ops._config import Config
from tilewire.ops._costs import cheapest
from tilewire.ops._heuristics import Tuning, tune, warn_of_limits
from tilewire.ops._problem import Problem
from tilewire.runtime import COLD_CAPTURE, Launcher

_MOST_PLANS = 4096
_MOST_REHEARSED_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Plan:
    problem: Problem
    algorithm: str
    collective: str  # the algorithm of the communication, where it runs on its own
    tuning: Tuning
    description: str
    signature: int  # 31 bits of the description, for kernels to compare


def _winner(launcher: Launcher, problem: Problem) -> Any:
    """A winner for the same call without `return_gathered` serves too, unless it gathers nothing."""
    if winner := launcher.tuned.get(str(problem)):
        return winner
    options = tuple(option for option in problem.options if option[0] != "return_gathered")
    winner = launcher.tuned.get(str(problem._replace(options=options)))
    return None if isinstance(winner, dict) and winner.get("algorithm") == "pull" else winner


def _choose(
    launcher: Launcher, problem: Problem, config: Config | None, *, within_gemm: bool = False
) -> tuple[str, Config | None]:
    """The winner that `tw.tune` measured for this call, or else the cost model's choice."""
    winner = _winner(launcher, problem) if config is None and launcher.tuned else None
    if winner:
        try:
            if winner["algorithm"] not in automatic(problem, launcher):
                raise ValueError(f"auto cannot use {winner['algorithm']!r}")
            return winner["algorithm"], Config(**winner["config"])
        except (KeyError, TypeError, ValueError) as error:
            warnings.warn(f"ignoring the tuning cache's damaged entry for {problem}: {error}", stacklevel=2)
    return cheapest(problem, config or Config(), launcher, within_gemm=within_gemm), config


def make_plan(launcher: Launcher, problem: Problem, algorithm: str, config: Config | None) -> Plan:
    if algorithm == "auto":
        algorithm, config = _choose(launcher, problem, config)
    require_usable(problem, algorithm, launcher)
    description = f"{problem}, algorithm={algorithm!r}" + (
        f", config={config}" if config and config._given() else ""
    )
    tuning = tune(problem, algorithm, config or Config(), launcher)
    if config and not launcher.rehearsing:
        warn_of_limits(config, tuning)
    return Plan(
        problem=problem,
        algorithm=algorithm,
        collective=_choose(launcher, problem.collective(), None, within_gemm=True)[0]
        if problem.is_gemm
        else algorithm,
        tuning=tuning,
        description=description,
        signature=zlib.crc32(description.encode()) >> 2 | 1 << 30,
    )


def plan_call(
    launcher: Launcher,
    problem: Problem,
    algorithm: str,
    config: Config | None,
    tokens: tuple[torch.Tensor, int],
    again: Callable[[Any, torch.Tensor], Any],
) -> Plan:
    """The plan of a call. `tokens` is the input and dimension that a server varies from call to call.

    `again(world, x)` must repeat the call with `x` as that input.
    """
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"{problem.operation}: config must be a tw.Config; got {config!r}")
    key = (problem, algorithm, config)
    plan: Plan | None = launcher.plans.get(key)
    if plan is None:
        plan = make_plan(launcher, problem, algorithm, config)
        if launcher.rehearsing:
            _skip_repeats(launcher, plan, tokens[0].shape[tokens[1]] // launcher.size)
        else:
            if launcher.device.is_capturing():
                raise TilewireError(f"{problem} {COLD_CAPTURE}")
            _load_for_any_token_count(launcher, key, *tokens, again)
            launcher.control.shm.remember_call(plan.signature, plan.description)
        if len(launcher.plans) >= _MOST_PLANS:
            del launcher.plans[next(iter(launcher.plans))]
        launcher.plans[key] = plan
    if not launcher.rehearsing:
        launcher.control.activity, launcher.last_plan = plan.description, plan
    return plan


class _NothingNew(Exception):
    """A rehearsal would load only the kernels of an earlier one."""


def _skip_repeats(twin: Launcher, plan: Plan, count: int) -> None:
    compiled_in = replace(plan.tuning, group_m=0, gemm_sms=0, comm_sms=0)
    kernels = (plan.algorithm, plan.collective, compiled_in, math.gcd(count, 16))
    if kernels in twin.rehearsed:
        raise _NothingNew
    twin.rehearsed.add(kernels)


def _load_for_any_token_count(
    launcher: Launcher,
    key: tuple[Problem, str, Config | None],
    x: torch.Tensor,
    dim: int,
    again: Callable[[Any, torch.Tensor], Any],
) -> None:
    """Algorithms and tiles change with the size. Compile them all now, and never in the middle of serving."""
    if not launcher.device.compiles or x.ndim == 0:
        return
    problem, algorithm, config = key
    others = x.shape[:dim] + x.shape[dim + 1 :]
    by_columns = x.ndim > 1 and x.stride(-1) != 1
    weights = problem.shapes[1:] if problem.is_gemm else ()
    family = (
        problem.operation,
        x.dtype,
        others,
        dim,
        by_columns,
        weights,
        problem.options,
        algorithm,
        config,
    )
    if family in launcher.rehearsed:
        return
    if len(launcher.rehearsed) >= _MOST_PLANS:
        launcher.rehearsed.clear()
    launcher.rehearsed.add(family)
    twin, per_token = launcher.rehearsal(), max(1, math.prod(others))
    for power in range(_MOST_REHEARSED_ELEMENTS.bit_length() - (per_token * launcher.size).bit_length()):
        for count in (1 << power, (1 << power) + 1):
            shape = [*others[:dim], count * launcher.size, *others[dim:]]
            blank = torch.empty(shape, dtype=x.dtype, device="meta")
            try:
                again(twin, blank.mT.contiguous().mT if by_columns else blank)
            except _NothingNew:
                continue
            except ValueError:  # too large for the algorithm that was asked for
                return
