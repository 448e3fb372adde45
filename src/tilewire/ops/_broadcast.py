"""Broadcast."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewire.kernels.all_gather import tilewire_broadcast
from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, enter
from tilewire.ops._config import Config
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import GREETING_ONLY, complete, words
from tilewire.runtime import Launch, Launcher, World, whole_number


def broadcast(
    x: torch.Tensor,
    world: World,
    *,
    src: int = 0,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """Give every rank the `x` of rank `src`. On the other ranks `x` gives only the shape and type.

    Any shape and type. `out` may be `x`. The algorithm is "one_shot". With `async_op` it returns a `Work`.
    """
    launcher = enter("broadcast", world, x=x)
    src = whole_number("broadcast: src", src, 0, launcher.size - 1)
    problem = Problem("broadcast", x.dtype, (x.shape,), (("src", src),))
    plan = plan_call(
        launcher,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: broadcast(y, w, src=src, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output(launcher, "broadcast", out, x.shape, x, in_place=x)
    work = (
        [[_one_shot(launcher, x, output.target, src, plan.tuning.comm_sms)]] if x.numel() else GREETING_ONLY
    )
    return complete(launcher, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], src: int = 0) -> torch.Tensor:
    """What every rank gets, from all ranks' inputs."""
    return xs[src].clone()


def _one_shot(launcher: Launcher, x: torch.Tensor, out: torch.Tensor, src: int, programs: int) -> Launch:
    x, out = (words(tensor, x.numel()) for tensor in (x, out))
    vector = rounds.vector(x, x.numel())
    programs, span = rounds.deal(launcher, x.numel(), x.element_size(), programs, vector)
    args = (x, out, launcher.workspace(x.dtype), x.numel(), span, launcher.offset_of(x), src)
    return Launch(tilewire_broadcast, programs, args, rounds.constants(launcher, vector))
