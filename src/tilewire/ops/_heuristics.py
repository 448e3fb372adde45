"""Tiles and grids for a problem, where the user's `Config` leaves them open."""

import warnings
from dataclasses import dataclass

from tilewire.language import _layout as layout
from tilewire.ops._config import Config
from tilewire.ops._problem import Problem
from tilewire.runtime._engine import Engine

MAX_PROGRAMS: int = layout.MAX_PROGRAMS.value

_SMS_FOR_A_SLOW_LINK = 16  # more would only make each round, and so the last one, longer


@dataclass(frozen=True)
class Tuning:
    """A `Config` with every field settled."""

    block_m: int
    block_n: int
    block_k: int
    group_m: int
    num_stages: int
    num_warps: int
    gemm_sms: int
    comm_sms: int


def _tile(problem: Problem, engine: Engine) -> tuple[int, int, int]:
    if engine.hardware.arch == "cpu":
        return 64, 64, 64
    if problem.dtype.itemsize == 4:
        return (128, 128, 32) if problem.option("precision") == "tf32" else (64, 64, 32)
    if problem.m <= 64:
        return 64, 128, 128 if engine.hardware.has_followers else 64
    return (128, 256, 64) if engine.hardware.has_followers else (128, 128, 64)


def _stages_that_fit(block_m: int, block_n: int, block_k: int, problem: Problem, engine: Engine) -> int:
    itemsize = problem.dtype.itemsize
    stage, epilogue = (block_m + block_n) * block_k * itemsize, block_m * block_n // 2 * itemsize
    most = 4 if engine.hardware.arch.startswith("sm_") else 2
    return max(1, min(most, (engine.hardware.shared_memory - epilogue - 1024) // stage))


def _limit(name: str, asked: int | None, default: int, most: int) -> int:
    if asked is not None and asked > most:
        warnings.warn(f"{name}={asked} could deadlock or overrun the flags here; using {most}", stacklevel=2)
    return min(default if asked is None else asked, most)


def _programs(problem: Problem, algorithm: str, config: Config, engine: Engine) -> tuple[int, int]:
    sms = engine.hardware.sms
    slow_link = engine.link == "host"
    if not problem.is_gemm or algorithm == "unfused":
        comm = min(sms, _SMS_FOR_A_SLOW_LINK) if slow_link or engine.hardware.arch == "cpu" else 2 * sms
        return sms, _limit("comm_sms", config.comm_sms, comm, MAX_PROGRAMS)
    alone = engine.size == 1 or algorithm in ("atomic", "epilogue")
    shares_sms = engine.hardware.has_followers and algorithm not in ("specialized", "producer_consumer")
    if alone or shares_sms or engine.hardware.arch == "cpu":
        comm = min(sms, _SMS_FOR_A_SLOW_LINK) if slow_link else sms
        gemm = _limit("gemm_sms", config.gemm_sms, sms, MAX_PROGRAMS)
        return gemm, _limit("comm_sms", config.comm_sms, comm, MAX_PROGRAMS)
    # The side that waits must leave SMs for the side that it waits for.
    comm = _limit("comm_sms", config.comm_sms, 1 if algorithm == "pipelined" else max(1, sms // 8), sms // 2)
    gemm_waits = problem.operation == "all_gather_matmul"
    return _limit("gemm_sms", config.gemm_sms, sms - comm, sms - comm if gemm_waits else MAX_PROGRAMS), comm


def tune(problem: Problem, algorithm: str, config: Config, engine: Engine) -> Tuning:
    block_m, block_n, block_k = _tile(problem, engine)
    block_m, block_n = config.block_m or block_m, config.block_n or block_n
    block_k = config.block_k or block_k
    gemm_sms, comm_sms = _programs(problem, algorithm, config, engine)
    return Tuning(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        # A wave of tiles shares the most operands when it is square; smaller groups are handed over sooner.
        group_m=config.group_m or (16 if gemm_sms > 96 else 8 if gemm_sms > 48 else 4),
        num_stages=config.num_stages or _stages_that_fit(block_m, block_n, block_k, problem, engine),
        num_warps=config.num_warps or (8 if block_m * block_n > 128 * 128 else 4),
        gemm_sms=gemm_sms,
        comm_sms=comm_sms,
    )
