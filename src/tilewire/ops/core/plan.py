"""From a choice of algorithm to a launch plan."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewire.kernels.stream_sync import tilewire_handshake
from tilewire.ops.core.arguments import map_inputs
from tilewire.ops.core.memory import is_dense, is_in_place, is_writable
from tilewire.ops.op import GemmShape, Problem
from tilewire.ops.transport.chunks import slot_bytes
from tilewire.ops.tuning.choice import Choice
from tilewire.runtime import Launch, Launcher, LaunchPlan, PlanBuilder


class Plan(PlanBuilder):
    """What an algorithm's `steps` are given. Its tensors are placeholders, and its outputs are dense."""

    def __init__(self, launcher: Launcher, choice: Choice, *, dry_run: bool = False) -> None:
        super().__init__(launcher, choice.signature, dry_run=dry_run)
        self.problem, self.config = choice.problem, choice.config
        self.algorithm = self.problem.op.algorithms[choice.algorithm]
        self.collective = self.problem.communication.op.algorithms[choice.collective]

    @property
    def gemm_shape(self) -> GemmShape:
        assert self.problem.gemm is not None
        return self.problem.gemm

    def dense(self, x: Tensor) -> Tensor:
        """`x` itself, or a copy."""
        return x if is_dense(x) else self.clone(x)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        try:
            return x.view(shape)
        except RuntimeError:
            return self.dense(x).view(shape)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype, *, in_workspace: bool = True) -> Tensor:
        """Room for a GEMM's product: after the slots, for peers to read, if it fits and the link is fast.

        It cannot be `in_workspace` for a collective that takes all of that, as copy engines and pushes do.
        """
        start, count = slot_bytes(self.workspace_bytes) // dtype.itemsize, math.prod(shape)
        if self.link == "host" or not in_workspace or (start + count) * dtype.itemsize > self.workspace_bytes:
            return self.empty(shape, dtype)
        return self.workspace(dtype)[start : start + count].view(shape)

    def communicate(self, x: Tensor, out: Tensor) -> None:
        """The collective of a fused GEMM, on its own."""
        self._add_steps(self.problem.communication, self.collective.steps, x, out)

    def handshake(self) -> None:
        """A call that moves nothing, and only compares the ranks' signatures."""
        self.call(Launch(tilewire_handshake, 1, (), {"WHOLE_CALL": True, "num_warps": 1}))

    def add(self, *tensors: Any) -> None:
        """The whole call, given its inputs and outputs."""
        problem, degenerate = self.problem, self.problem.op.degenerate
        if degenerate and (self.size == 1 or any(0 in shape for shape in problem.shapes)):
            degenerate(self, *tensors, **problem.arguments)
        else:
            self._add_steps(problem, self.algorithm.steps, *tensors)

    def _add_steps(self, problem: Problem, steps: Any, *tensors: Any) -> None:
        if problem.input_bytes or problem.on_all_ranks:
            steps(self, *tensors, **problem.arguments)
        else:  # ranks must agree even about an empty tensor, as on another rank it may not be empty
            self.handshake()


class PlannedCall(NamedTuple):
    choice: Choice
    launches: LaunchPlan
    results: list[int]  # where they are among the plan's tensors
    deterministic: bool


def plan_call(
    launcher: Launcher,
    choice: Choice,
    inputs: Sequence[Any],
    outs: Sequence[Tensor | None],
    *,
    dry_run: bool = False,
) -> PlannedCall:
    """The plan's arguments are the tensors among `inputs`, and then those among `outs`."""
    op, plan = choice.problem.op, Plan(launcher, choice, dry_run=dry_run)
    operands = map_inputs(op, plan.argument, inputs)
    given = [None if out is None else plan.argument(out) for out in outs]
    targets = []
    for index, (out, placeholder, spec) in enumerate(zip(outs, given, choice.problem.outputs, strict=True)):
        if out is None or placeholder is None or not is_writable(op, inputs, outs, index):
            placeholder = plan.empty(*spec)
        elif is_in_place(op, inputs, index, out):
            operands[op.in_place[index]] = placeholder  # so that the steps see that they are one
        targets.append(placeholder)
    plan.add(*operands, *targets)
    results = [target if out is None else out for out, target in zip(given, targets, strict=True)]
    for result, target in zip(results, targets, strict=True):
        if result is not target:
            plan.copy(result, target)
    return PlannedCall(choice, plan.build(), [*map(plan.slot_of, results)], plan.algorithm.deterministic)
