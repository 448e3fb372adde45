"""Every algorithm against its operation's reference, on inputs whose sums are exact in any order."""

import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewire.ops import Config
from tilewire.ops.op import OPS, Algorithm, Op, Problem, Spec
from tilewire.ops.tuning.cost_model import usable
from tilewire.runtime import World
from tilewire.selftest.loading import load_ahead
from tilewire.selftest.options import Options
from tilewire.selftest.step import Failed, Findings

_LARGE = 129  # times a sample's tokens
_SKEW_SECONDS = 0.005
_FAST_MATH_ERROR = 1e-4

Filter = Callable[[Algorithm], object]


def _samples(op: Op, world: World) -> Iterator[dict[str, Any]]:
    """With a `Spec` for each tensor."""
    samples = [
        {
            name: Spec(value, torch.bfloat16) if name in op.input_names and type(value) is tuple else value
            for name, value in sample.items()
        }
        for sample in op.samples(world.size)
    ]
    yield from samples
    if world.mode != "cpu":
        tokens = samples[0][op.input_names[0]].shape[0]
        yield samples[0] | {
            name: spec._replace(shape=(tokens * _LARGE, *spec.shape[1:]))
            for name, spec in samples[0].items()
            if isinstance(spec, Spec) and spec.shape[0] == tokens
        }


def _draw(op: Op, sample: dict[str, Any], world: World) -> tuple[dict[str, Any], Any]:
    """This rank's arguments, and what it must get."""
    generator, parameters = torch.Generator().manual_seed(0), inspect.signature(op.reference).parameters
    own, everyones = dict(sample), sample | ({"rank": world.rank} if "rank" in parameters else {})
    for name in filter(sample.__contains__, op.input_names):
        shape, dtype = sample[name]
        drawn = torch.randint(-1, 2, (world.size, *shape), generator=generator).to(dtype)
        differs_by_rank = "Sequence" in str(parameters[name].annotation)
        own[name] = drawn[world.rank if differs_by_rank else 0].to(world.device, copy=True)
        everyones[name] = drawn.unbind() if differs_by_rank else drawn[0]
    return own, op.reference(**everyones)


def _each(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _require_match(got: Any, wanted: Any, case: str) -> None:
    for ours, theirs in zip(_each(got), _each(wanted), strict=True):
        is_inexact = not torch.equal(theirs, theirs.round())  # as after a norm or a softmax
        rtol, atol = is_inexact * 2 * torch.finfo(theirs.dtype).eps, is_inexact * _FAST_MATH_ERROR
        if wrong := int((~torch.isclose(ours.cpu(), theirs, rtol, atol)).sum()):
            raise Failed(f"{case}: {wrong} of {theirs.numel()} values are wrong")


def _spoil(result: Any) -> None:
    """A later call may be given this memory, and must not pass without writing it."""
    for tensor in _each(result):
        tensor.fill_(torch.nan)


def _check(world: World, call: Callable[[], Any], wanted: Any, case: str, plant: bool) -> None:
    result = call()
    if plant:
        _each(result)[0].view(-1)[-1] += 1
    _require_match(result, wanted, case)
    _spoil(result)
    if world.mode != "cpu":
        graph = world.capture(call)
        _spoil(graph.result)
        graph.replay()
        _require_match(graph.result, wanted, f"{case}, from a graph")


def _cases(world: World, only: Filter) -> Iterator[tuple[Problem, str, Callable[[], Any], Any]]:
    """Each sample by each algorithm: its problem, the algorithm's name, the call, and what it must give."""
    for op in OPS.values():
        assert op.function is not None
        for sample in _samples(op, world):
            arguments, wanted = _draw(op, sample, world)
            call = partial(op.function, world=world, **arguments)
            _spoil(call())
            problem = world._launcher.last_choice.problem
            for name, algorithm in usable(problem, Config(), world._launcher).items():
                if only(algorithm):
                    yield problem, name, partial(call, algorithm=name), wanted


def algorithms(world: World, options: Options, only: Filter = lambda algorithm: True) -> Findings:
    load_ahead(world, lambda node: [call() for _, _, call, _ in _cases(node, only)])
    calls, checked = 0, dict[str, None]()
    plant = options.plant == "wrong-sum" and world.rank == world.size - 1
    for problem, name, call, wanted in _cases(world, only):
        time.sleep(_SKEW_SECONDS * (calls % world.size == world.rank))
        case = f"{problem}, algorithm={name!r}"
        _check(world, call, wanted, case, plant and "op" in problem.op.option_names)
        calls, checked[f"{problem.op.name}: {name}"] = calls + 1, None
    return Findings(f"{len(checked)} algorithms in {calls} calls", {"algorithms": list(checked)})


def with_side_streams(world: World, options: Options) -> Findings:
    return algorithms(world, options, only=lambda algorithm: algorithm.traffic.copies)
