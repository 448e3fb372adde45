"""Warm-up compilation. Algorithms and tiles change with the token count, and no job should wait for that."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from tilewire.ops.config import Config
from tilewire.ops.core.plan import plan_call
from tilewire.ops.op import Problem
from tilewire.ops.tuning import buckets
from tilewire.ops.tuning.choice import Choice, decide_for_bucket
from tilewire.ops.tuning.cost_model import automatic
from tilewire.ops.tuning.heuristics import resolve_config
from tilewire.runtime import Launcher

_MOST_ELEMENTS = 1 << 32


def _usable_for_one_token(launcher: Launcher, problem: Problem, config: Config) -> list[str]:
    first, *rest = problem.shapes
    return [*automatic(problem._replace(shapes=((1, *first[1:]), *rest)), config, launcher)]


def _compile_variants(
    launcher: Launcher, problem: Problem, inputs: Sequence[Any], algorithm: str, config: Config
) -> None:
    """The kernels of a ragged call do not depend on its sizes, so these inputs stand for any."""
    op, layouts = problem.op, [x if x is None else (x.dtype, x.shape[-1], x.stride(-1) == 1) for x in inputs]
    family = (
        op,
        algorithm,
        config,
        *layouts,
        *(value for _, value in problem.options if type(value) is not int),
    )
    if op.variants is None or family in launcher.warmed_up:
        return
    with launcher.device.loading_together():
        for name in _usable_for_one_token(launcher, problem, config) if algorithm == "auto" else [algorithm]:
            settled = resolve_config(problem, op.algorithms[name], config, launcher)
            collectives = (
                _usable_for_one_token(launcher, problem.collective, config) if problem.collective else [name]
            )
            for collective, options in product(collectives, op.variants(config)):
                other = problem._replace(options=tuple((dict(problem.options) | options).items()))
                choice = Choice(other, name, collective, settled, "", 0)
                plan_call(launcher, choice, inputs, [None] * len(other.outputs), dry_run=True)
    launcher.warmed_up[family] = None


def compile_for_every_token_count(
    launcher: Launcher, problem: Problem, inputs: Sequence[Any], algorithm: str, config: Config | None
) -> None:
    first, op = inputs[0], problem.op
    if not launcher.compiles_ahead:
        return
    if op.variants:
        _compile_variants(launcher, problem, inputs, algorithm, config or Config())
    if first.ndim == 0 or problem.token_dim is None:
        return
    family = (buckets.family(problem), first.stride(-1) == 1, algorithm, config)
    if family in launcher.warmed_up:
        return
    seen = set()
    with launcher.device.loading_together():
        for least, largest in buckets.buckets(
            _MOST_ELEMENTS // max(1, math.prod(buckets.shape_for(problem, 1)))
        ):
            name, collective, settled = decide_for_bucket(
                launcher, problem, inputs, largest, algorithm, config
            )
            compiled_in = settled._replace(group_m=0, gemm_sms=0, comm_sms=0)
            # Kernels are vectorised as far as the count's factors of two allow.
            for count in (largest - lower for lower in (0, 1, 2, 4, 8) if largest - lower >= least):
                if (kernels := (name, collective, compiled_in, math.gcd(count, 16))) in seen:
                    continue
                blanks = buckets.inputs_for(problem, inputs, count)
                other = op.infer(launcher.size, *blanks, **problem.arguments)
                if not op.algorithms[name].obstacle(other, launcher):
                    seen.add(kernels)
                    choice = Choice(other, name, collective, settled, "", 0)
                    plan_call(launcher, choice, blanks, [None] * len(other.outputs), dry_run=True)
    launcher.warmed_up[family] = None
