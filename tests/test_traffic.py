"""The bytes that each algorithm really moves between ranks, against what it declares."""

from fractions import Fraction

import pytest
import torch

import tilewire as tw
from tests.compiling import EVERY_ALGORITHM
from tilewire.ops.op import Placement
from tilewire.ops.tuning.cost_model import link_bytes

pytestmark = pytest.mark.cpu

ROWS, COLUMNS = 48, 32


def count(world, operation, algorithm, symmetric):
    make = world.ones if symmetric else torch.ones
    x, square = make(ROWS, COLUMNS), torch.ones(COLUMNS, COLUMNS)
    operands = {"all_reduce_rms_norm": (x, x, x[0]), "merge_attention": (x, x[:, 0])}.get(
        operation, (x, square) if "matmul" in operation else (x,)
    )
    # A program for each tile: one that is split between two would pull its rows twice.
    how = {"algorithm": algorithm, "config": tw.Config(gemm_sms=3) if algorithm == "pull" else None}
    out = getattr(tw, operation)(*operands, world, **how)
    out = make(out.shape) if isinstance(out, torch.Tensor) else None
    regions = world._heap._regions
    with world._device.memory.traffic(regions.packets, regions.end) as traffic:  # all but the flags
        getattr(tw, operation)(*operands, world, out=out, **how)
    choice = world._launcher.last_choice
    problem = choice.problem
    declared = problem.op.algorithms[algorithm]
    if declared.placement is Placement.IN_TURN:
        declared = problem.communication.op.algorithms[choice.collective]
    peers = range(world.size)
    return (
        link_bytes(problem, declared.traffic, world.size),
        [traffic.stored[p] for p in peers],
        [traffic.loaded[p] for p in peers],
    )


@pytest.mark.parametrize("symmetric", [False, True], ids=["ordinary", "symmetric"])
@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_each_rank_sends_what_the_algorithm_declares(ranks, operation, algorithm, symmetric):
    declared, stored, loaded = zip(*ranks(3).run(count, operation, algorithm, symmetric), strict=True)
    others = [[peer for peer in range(3) if peer != rank] for rank in range(3)]
    sent = [sum(stored[rank][peer] + loaded[peer][rank] for peer in others[rank]) for rank in range(3)]
    if operation == "merge_attention":  # a row's log-sum-exp goes with it, but not with a merged row
        lses = declared[0] / COLUMNS / (2 if algorithm == "two_shot" else 1)
        sent = [nbytes - lses for nbytes in sent]
    if operation == "broadcast":
        whole = ROWS * COLUMNS * 4
        assert sum(sent) == sum(declared)
        assert sent == ([2 * whole, 0, 0] if algorithm == "one_shot" else [whole, whole / 2, whole / 2])
        return
    assert sent == list(declared)
    if algorithm in ("two_shot", "ring"):
        assert sent[0] == Fraction(2 * 2, 3) * ROWS * COLUMNS * 4
