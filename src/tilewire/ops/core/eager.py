"""Running a call. The first with each layout is checked and planned, and later ones fill in addresses."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire.errors import TilewireError
from tilewire.ops.config import Config, require_config
from tilewire.ops.core.arguments import Outs, flatten, require_outs, require_tensors
from tilewire.ops.core.memory import aliasing
from tilewire.ops.core.multinode import run_across_nodes
from tilewire.ops.core.plan import PlannedCall, plan_call
from tilewire.ops.core.warmup import compile_for_every_token_count
from tilewire.ops.core.work import OrderedWork, Work
from tilewire.ops.op import Op
from tilewire.ops.tuning.choice import Choice, choose
from tilewire.runtime import COLD_CAPTURE, Cluster, Launcher


def _check_and_plan(
    op: Op,
    launcher: Launcher,
    inputs: Sequence[Any],
    options: Sequence[Any],
    outs: Outs,
    algorithm: str,
    config: Config | None,
) -> PlannedCall:
    device = launcher.device
    require_tensors(op, inputs, device.torch_device)
    problem = op.infer(launcher.size, *inputs, *options)
    outs = require_outs(problem, outs, device.torch_device)
    require_config(op.name, config)
    launcher.check_usable()
    key = (problem, str(algorithm), config)
    choice: Choice | None = launcher.choices.get(key)
    if choice is None:
        choice = choose(launcher, problem, inputs, algorithm, config)
        if device.is_capturing():
            raise TilewireError(f"{problem} {COLD_CAPTURE}")
        compile_for_every_token_count(launcher, problem, inputs, algorithm, config)
        launcher.control.shm.remember_call(choice.signature, choice.description)
        launcher.choices[key] = choice
    return plan_call(launcher, choice, inputs, outs)


def _refuse_nondeterministic(choice: Choice) -> None:
    message = (
        f"{choice.problem.op.name}: algorithm={choice.algorithm!r} rounds differently from run to run, but "
        "torch.use_deterministic_algorithms(True) is set; use algorithm='auto'"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def run(
    op: Op,
    world: Any,
    inputs: Sequence[Any],
    options: tuple[Any, ...],
    outs: Outs = None,
    algorithm: str = "auto",
    config: Config | None = None,
    async_op: bool = False,
) -> Any:
    """It records nothing for autograd. The warm path is written flat, as each function call shows there."""
    if type(world) is Cluster:
        return run_across_nodes(op, world, inputs, options, outs, algorithm, config, async_op)
    try:
        launcher: Launcher = world._launcher
    except AttributeError:
        raise TypeError(
            f"{op.name}: world must be a tw.World, from tw.spawn or tw.init; got {type(world)}"
        ) from None

    tensors: list[Tensor] = []
    layouts: list[Any] = [op, algorithm, config, launcher.peers.dtype, *options, *map(type, options)]
    try:
        given = flatten(op, inputs) if op.takes_lists else inputs
        heap_start, heap_bytes = launcher.heap_start, launcher.heap_bytes
        for x in given if outs is None else (*given, *outs):
            if x is None:
                layouts.append(None)
            else:
                tensors.append(x)
                offset = x.data_ptr() - heap_start
                where = offset if 0 <= offset < heap_bytes else offset % -16 - 1
                layouts += x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg(), where
        if op.takes_lists:
            layouts += [len(value) for value in inputs if type(value) is list]
        if op.settings:
            layouts.append(op.settings(tensors[0]))
        if outs is not None:
            layouts.append(aliasing(tensors, sum([out is not None for out in outs])))
        planned = launcher.plans.get(key := tuple(layouts))
    except (AttributeError, TypeError, RuntimeError):  # an argument with no hash or no storage
        _check_and_plan(op, launcher, inputs, options, outs, algorithm, config)  # which names it
        raise
    if planned is None:
        planned = launcher.plans[key] = _check_and_plan(
            op, launcher, inputs, options, outs, algorithm, config
        )

    choice, launches, results, deterministic = planned
    if not deterministic and torch.are_deterministic_algorithms_enabled():
        _refuse_nondeterministic(choice)
    if op.follows_calls and not async_op:
        launcher.begin()
    launcher.control.activity, launcher.last_choice = choice.description, choice
    if launcher.retained is not None:
        for x in tensors:
            launcher.retain(x)
    launches.allocate(tensors)
    result = tensors[results[0]] if op.result_type is None else op.result_type([tensors[i] for i in results])
    if async_op:  # its tensors are made on the current stream, and kept until that has waited
        with launcher.on_async_stream() as stream:
            launches.queue(tensors)
            return OrderedWork(result) if stream is None else Work(launcher, stream, result, tensors)
    launches.queue(tensors)
    launcher.device.settle()
    return result
