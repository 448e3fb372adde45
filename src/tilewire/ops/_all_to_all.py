"""All-to-all."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewire.kernels.all_gather import tilewire_all_to_all
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, dimension, enter
from tilewire.ops._config import Config
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import GREETING_ONLY, complete, words
from tilewire.runtime import NOT_SYMMETRIC, Launch, Launcher, World


def all_to_all(
    x: torch.Tensor,
    world: World,
    *,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Cut `x` into W equal slices along dimension 0; slice s of rank r's result is slice r of rank s's `x`.

    Any type. `out` may be `x`. The algorithm is "one_shot". With `async_op` it returns a `Work`.
    """
    launcher = enter("all_to_all", world, x=x)
    dimension("all_to_all", 0, x, divisible_by=launcher.size)
    problem = Problem("all_to_all", x.dtype, (x.shape,))
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: all_to_all(y, w, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output(launcher, "all_to_all", out, x.shape, x, in_place=x)
    work = [[_one_shot(launcher, x, output.target, plan.tuning.comm_sms)]] if x.numel() else GREETING_ONLY
    return complete(launcher, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], rank: int) -> torch.Tensor:
    """What `rank` gets, from all ranks' inputs."""
    return torch.cat([x.tensor_split(len(xs))[rank] for x in xs])


def _one_shot(launcher: Launcher, x: torch.Tensor, out: torch.Tensor, programs: int) -> Launch:
    x, out = (words(tensor, x.numel() // launcher.size) for tensor in (x, out))
    count = x.numel() // launcher.size
    vector = rounds.vector(x, count)
    programs, span = rounds.deal(launcher, count, x.element_size(), programs, vector, launcher.size)
    # Peers would still be reading an input that we overwrite.
    x_offset = NOT_SYMMETRIC if x.data_ptr() == out.data_ptr() else launcher.offset_of(x)
    constants = {"RANKS": launcher.size, **rounds.constants(launcher, vector)}
    return Launch(
        tilewire_all_to_all, programs, (x, out, launcher.workspace(x.dtype), count, span, x_offset), constants
    )
