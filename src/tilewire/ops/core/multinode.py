"""A call in a world of several nodes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tilewire.kernels.internode import tilewire_compare_nodes, tilewire_poison_after_fault
from tilewire.ops.config import Config, require_config
from tilewire.ops.core.arguments import Outs, flatten, require_outs, require_tensors
from tilewire.ops.core.memory import is_writable
from tilewire.ops.core.work import Work
from tilewire.ops.op import Op, Placement
from tilewire.ops.transport.hierarchical import Hierarchy, flat, interleave
from tilewire.runtime import Cluster, one_of

HIERARCHICAL = "hierarchical"


def compare_with_other_nodes(world: Cluster, signature: int) -> None:
    """Before any data moves: transfers whose sizes differ hang NCCL, and make gloo abort the process."""
    signatures = world._network.gather_signatures(signature)
    tilewire_compare_nodes[(1,)](signatures, signature, world._table, *signatures.shape, num_warps=1)
    world._device.settle()


def _poison_after_fault(world: Cluster, outputs: Sequence[Tensor]) -> None:
    for out in outputs:
        if out.numel():
            tilewire_poison_after_fault[(1,)](flat(out).view(torch.uint8), out.nbytes, world._table)
    world._device.settle()


def run_across_nodes(
    op: Op,
    world: Cluster,
    inputs: Sequence[Any],
    options: Sequence[Any],
    outs: Outs,
    algorithm: str,
    config: Config | None,
    async_op: bool,
) -> Any:
    if op.multinode is None:
        raise ValueError(f"{op.name} works within one machine; give it world.node")
    launcher = world._launcher
    require_tensors(op, inputs, world.device)
    problem = op.infer(world.size, *inputs, *options)
    one_of(f"{op.name}: algorithm", algorithm, ("auto", HIERARCHICAL, *op.algorithms))
    require_config(op.name, config)
    outs, tensors = (
        require_outs(problem, outs, world.device),
        [x for x in flatten(op, inputs) if x is not None],
    )
    targets: list[Any] = [
        out if is_writable(op, inputs, outs, index) else tensors[0].new_empty(spec.shape, dtype=spec.dtype)
        for index, (out, spec) in enumerate(zip(outs, problem.outputs, strict=True))
    ]

    launcher.check_usable()
    if not async_op:
        launcher.begin()
    launcher.device.settle()
    description = f"{problem}, algorithm={algorithm!r}" + (f", config={config}" if config else "")
    signature = world._announce(description)
    asked = op.algorithms.get(algorithm)
    overlaps = problem.gemm is None or asked is None or asked.placement is not Placement.IN_TURN
    chunks = op.multinode(Hierarchy(world, asked, config, overlaps), *inputs, *targets, **problem.arguments)
    with launcher.on_async_stream() if async_op else nullcontext() as stream:
        compare_with_other_nodes(world, signature)
        interleave(world._network, chunks)
        _poison_after_fault(world, targets)
        for out, target in zip(outs, targets, strict=True):
            if out is not None and out is not target:
                out.copy_(target)
    ran = HIERARCHICAL if overlaps else "unfused"
    if launcher.last_choice is not None:  # a call may have no part within the node
        launcher.last_choice = launcher.last_choice._replace(problem=problem, algorithm=ran)
    result = op.result([target if out is None else out for out, target in zip(outs, targets, strict=True)])
    return result if stream is None else Work(launcher, stream, result, [*tensors, *targets])
