"""The link's rates, and our times beside the vendor's, NCCL's and torch's."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewire import bench, ops
from tilewire.bench.driver import compare
from tilewire.ops.matmul.local import local_matmul
from tilewire.ops.tuning.cost_model import automatic
from tilewire.runtime import World, compare_times
from tilewire.selftest.loading import load_ahead
from tilewire.selftest.options import Options
from tilewire.selftest.step import CannotRun, Failed, Findings, has_own_gpus, nccl_group

_TOLERATED_LOSS = 1.1
_REPEATS = 15
_WIDTH, _INTERPRETED_WIDTH = 4096, 16

Calls = Mapping[str, Callable[[], Any]]


def _require_true_times(world: World) -> None:
    if world.mode == "gpu" and not has_own_gpus(world):
        raise CannotRun("ranks share a GPU in turns; try --mode split")


def _operands(world: World) -> tuple[Tensor, Tensor]:
    width = _INTERPRETED_WIDTH if world.mode == "cpu" else _WIDTH
    a, b = (
        torch.randn(rows, width, device=world.device).bfloat16() for rows in (width // 8 * world.size, width)
    )
    return a, b.T


def _times(world: World, calls: Calls) -> dict[str, float]:
    """In alternation, or a GPU's drifting clock would decide between calls that are close."""
    contenders = {name: partial(lambda call, _: call(), call) for name, call in calls.items()}
    timings = compare_times(contenders, world, warmup=1, repeat=1 if world.mode == "cpu" else _REPEATS)
    return {name: timing.ms for name, timing in timings.items()}


def rates(world: World, options: Options) -> Findings:
    _require_true_times(world)
    node, details = world.node, dict[str, Any]()
    size = 1 << 10 if node.mode == "cpu" else options.heap_size // (4 * node.size)
    for workload in ("load", "store", "all-load", "all-store"):
        (result,) = compare(node, bench.Options(workload, size=size, warmup=1, repeat=3))
        if bench.failed(result):
            raise Failed(f"{workload}: {result['warnings']}")
        details[workload] = {key: value for key, value in result.items() if key.startswith("bandwidth_gb_s")}
    slowest = ", ".join(f"{name} {rate['bandwidth_gb_s']:.3g}" for name, rate in details.items())
    return Findings(
        f"GB/s at least: {slowest}", details | {"at_start": dataclasses.asdict(node._launcher.speeds)}
    )


def gemm(world: World, options: Options) -> Findings:
    _require_true_times(world)
    node = world.node
    a, b = _operands(node)
    ms = _times(node, {"vendor": partial(torch.mm, a, b), "ours": partial(local_matmul, a, b, node)})
    details = {"ms": ms, "config": node._launcher.last_choice.config._asdict()}
    ratio = ms["ours"] / ms["vendor"]
    return Findings(f"{ratio:.2f} of the vendor's time", details, ratio > _TOLERATED_LOSS)


def _ours(world: World) -> dict[str, Callable[..., Any]]:
    a, b = _operands(world)
    return {
        "small all_reduce": partial(ops.all_reduce, a[:1], world),
        "all_reduce": partial(ops.all_reduce, a, world),
        "matmul_reduce_scatter": partial(ops.matmul_reduce_scatter, a, b, world),
        "all_gather_matmul": partial(ops.all_gather_matmul, a.chunk(world.size)[0], b, world),
    }


def _verdict(ms: dict[str, dict[str, float]]) -> Findings:
    """Each call's time under `auto`, over that of its fastest rival."""
    ratios = {
        (call, rival): times["auto"] / time
        for call, times in ms.items()
        for rival, time in times.items()
        if rival != "auto"
    }
    (call, rival), worst = max(ratios.items(), key=lambda item: item[1])
    return Findings(
        f"at worst {worst:.2f} of the time of {rival}, in {call}", {"ms": ms}, worst > _TOLERATED_LOSS
    )


def _candidates(world: World) -> dict[str, Calls]:
    """Each call by `auto`, and by every algorithm that it could choose."""
    candidates: dict[str, Calls] = {}
    for name, call in _ours(world).items():
        call()
        algorithms = ["auto", *automatic(world._launcher.last_choice.problem, ops.Config(), world._launcher)]
        candidates[name] = {algorithm: partial(call, algorithm=algorithm) for algorithm in algorithms}
    return candidates


def auto(world: World, options: Options) -> Findings:
    _require_true_times(world)
    load_ahead(
        world, lambda node: [call() for calls in _candidates(node).values() for call in calls.values()]
    )
    return _verdict({name: _times(world.node, calls) for name, calls in _candidates(world.node).items()})


def _over(world: World, rival: str, theirs: Calls) -> Findings:
    ours = _ours(world)
    return _verdict({name: _times(world, {"auto": ours[name], rival: call}) for name, call in theirs.items()})


def over_nccl(world: World, options: Options) -> Findings:
    group, (a, b) = nccl_group(world), _operands(world)
    whole, shard = torch.zeros_like(a), a.chunk(world.size)[0].clone()

    def all_gather_matmul() -> Tensor:
        dist.all_gather_into_tensor(a, shard, group)
        return a @ b

    theirs: Calls = {
        "small all_reduce": partial(dist.all_reduce, whole[:1], group=group),
        "all_reduce": partial(dist.all_reduce, whole, group=group),
        "all_gather_matmul": all_gather_matmul,
        "matmul_reduce_scatter": lambda: dist.reduce_scatter_tensor(shard, a @ b, group=group),
    }
    return _over(world, "NCCL", theirs)


def over_torch(world: World, options: Options) -> Findings:
    if world.node is not world or world.link != "device":
        raise CannotRun("torch's fused operations need peer access between all ranks")
    group, (a, b) = nccl_group(world), _operands(world)
    importlib.import_module("torch.distributed._symmetric_memory")  # which registers them
    fused, shard = torch.ops.symm_mem, a.chunk(world.size)[0]
    theirs = {
        "all_gather_matmul": partial(fused.fused_all_gather_matmul, shard, [b], 0, group.group_name),
        "matmul_reduce_scatter": partial(fused.fused_matmul_reduce_scatter, a, b, "sum", 0, group.group_name),
    }
    return _over(world, "torch", theirs)
