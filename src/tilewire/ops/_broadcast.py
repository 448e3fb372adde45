"""Broadcast."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewire.ops import _rounds as rounds
from tilewire.ops._arguments import Output, dense, enter
from tilewire.ops._config import Config
from tilewire.ops._kernels.move import tilewire_broadcast
from tilewire.ops._plan import plan_call
from tilewire.ops._problem import Problem
from tilewire.ops._work import GREETING_ONLY, complete, words
from tilewire.runtime import World
from tilewire.runtime._engine import Engine
from tilewire.runtime._settings import whole_number
from tilewire.runtime._steps import Launch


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
    engine = enter("broadcast", world, x=x)
    src = whole_number("broadcast: src", src, 0, engine.size - 1)
    problem = Problem("broadcast", x.dtype, (x.shape,), (("src", src),))
    plan = plan_call(
        engine,
        problem,
        algorithm,
        config,
        (x, 0),
        lambda w, y: broadcast(y, w, src=src, algorithm=algorithm, config=config),
    )
    x = dense(x)
    output = Output(engine, "broadcast", out, x.shape, x, in_place=x)
    work = [[_one_shot(engine, x, output.target, src, plan.tuning.comm_sms)]] if x.numel() else GREETING_ONLY
    return complete(engine, plan, work, async_op, output)


def reference(xs: Sequence[torch.Tensor], src: int = 0) -> torch.Tensor:
    """What every rank gets, from all ranks' inputs."""
    return xs[src].clone()


def _one_shot(engine: Engine, x: torch.Tensor, out: torch.Tensor, src: int, programs: int) -> Launch:
    x, out = (words(tensor, x.numel()) for tensor in (x, out))
    vector = rounds.vector(x, x.numel())
    programs, span = rounds.deal(engine, x.numel(), x.element_size(), programs, vector)
    args = (x, out, engine.workspace(x.dtype), x.numel(), span, engine.offset_of(x), src)
    return Launch(tilewire_broadcast, programs, args, rounds.constants(engine, vector))
