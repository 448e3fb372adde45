"""Warm-up compilation. Algorithms and tiles change with the token count, and no job should wait for that."""

import math
from collections.abc import Sequence
from typing import Any

from tilewire.ops.config import Config
from tilewire.ops.core.plan import plan_call
from tilewire.ops.op import Problem
from tilewire.ops.tuning import buckets
from tilewire.ops.tuning.choice import Choice, decide_for_bucket
from tilewire.runtime import Launcher

_MOST_ELEMENTS = 1 << 28


def compile_for_every_token_count(
    launcher: Launcher, problem: Problem, inputs: Sequence[Any], algorithm: str, config: Config | None
) -> None:
    first, op = inputs[0], problem.op
    if not launcher.device.compiles_ahead or first.ndim == 0 or problem.token_dim is None:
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
