"""Tiles and grids for a problem, where the user's `Config` leaves them open."""

import math
import warnings
from dataclasses import dataclass
from functools import partial

from tilewire.language import layout
from tilewire.ops._algorithms import ONE_AFTER_THE_OTHER
from tilewire.ops._config import Config
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import SHORTEST_SPAN_BYTES, cdiv
from tilewire.runtime import Launcher

MAX_PROGRAMS: int = layout.MAX_PROGRAMS.value

TALL_TILE_SPEED = 0.92
_MOST_OPERANDS_PER_PROGRAM = 75  # rows and columns; at 124, an H100's memory would be saturated
_WORTH_A_NEW_GROUP = 0.9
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


def _tile(problem: Problem, launcher: Launcher) -> tuple[int, int, int]:
    if launcher.hardware.arch == "cpu":
        return 64, 64, 64
    if problem.dtype.itemsize == 4:
        return (128, 128, 32) if problem.option("precision") == "tf32" else (64, 64, 32)
    if problem.m <= 64:
        return 64, 128, 128 if launcher.hardware.supports_pdl else 64
    if not launcher.hardware.supports_pdl:
        return 128, 128, 64
    # A wide tile is faster than a tall one, unless more of it lies past the product's edge.
    wide, tall = (
        cdiv(problem.m, rows) * cdiv(problem.n, columns) for rows, columns in [(128, 256), (256, 128)]
    )
    return (256, 128, 64) if tall < TALL_TILE_SPEED * wide else (128, 256, 64)


def _stages_that_fit(block_m: int, block_n: int, block_k: int, problem: Problem, launcher: Launcher) -> int:
    itemsize = problem.dtype.itemsize
    stage, epilogue = (block_m + block_n) * block_k * itemsize, block_m * block_n // 2 * itemsize
    most = 4 if launcher.hardware.arch.startswith("sm_") else 2
    return max(1, min(most, (launcher.hardware.shared_memory - epilogue - 1024) // stage))


def _wave_operands(problem: Problem, block_m: int, block_n: int, programs: int, group_m: int) -> float:
    """The rows of `a` and columns of `b` that a wave of tiles reads, on average. L2 holds little more."""

    def touched(length: int) -> float:
        return (programs + length - math.gcd(programs, length)) / length

    tiles_m, tiles_n = problem.segments * cdiv(problem.m, block_m), max(1, cdiv(problem.n, block_n))
    group_m = max(1, min(group_m, tiles_m))
    rows = min(tiles_m, group_m * touched(group_m * tiles_n)) * min(block_m, problem.m)
    return rows + min(problem.n, touched(group_m) * block_n)


def _group(problem: Problem, programs: int, block_m: int, block_n: int, over_slow_link: bool) -> int:
    """A wave shares the most operands when it is square, unless it would often straddle two groups."""
    square = 16 if programs > 96 else 8 if programs > 48 else 4
    operands = partial(_wave_operands, problem, block_m, block_n, programs)
    if over_slow_link:  # which can start once a group is done, and had better not wait for a second wave
        in_one_wave = min(square, max(1, programs // max(1, cdiv(problem.n, block_n))))
        affordable = _WORTH_A_NEW_GROUP * operands(in_one_wave) < operands(square // 2)
        return in_one_wave if affordable else square // 2
    crowded = operands(square) > _MOST_OPERANDS_PER_PROGRAM * programs
    best = min((1, 2, 4, 8), key=operands)
    return best if crowded and operands(best) < _WORTH_A_NEW_GROUP * operands(square) else square


def _programs_for_a_slow_link(problem: Problem, launcher: Launcher) -> int:
    """Each carries its share of the data, but the flags of all that are on a card are served one by one."""
    balanced = math.sqrt(problem.message_bytes(launcher.size) / SHORTEST_SPAN_BYTES)
    wanted = math.ceil(balanced / launcher.hardware.ranks_per_card)
    return max(1, min(wanted, _SMS_FOR_A_SLOW_LINK, launcher.hardware.sms))


def _programs(problem: Problem, algorithm: str, config: Config, launcher: Launcher) -> tuple[int, int]:
    """The programs that multiply and that communicate. A side that waits leaves room for the other."""
    hardware, gemm_waits = launcher.hardware, problem.operation == "all_gather_matmul"
    sms, interpreted = hardware.sms, hardware.arch == "cpu"
    slow_link = launcher.link == "host" and not interpreted
    movers = _programs_for_a_slow_link(problem, launcher) if slow_link else sms
    if not problem.is_gemm or algorithm in ONE_AFTER_THE_OTHER:
        comm = movers if slow_link or interpreted else 2 * sms
        return min(config.gemm_sms or sms, MAX_PROGRAMS), min(config.comm_sms or comm, MAX_PROGRAMS)
    one_kernel = launcher.size == 1 or algorithm in ("atomic", "epilogue", "pull")
    shares_sms = hardware.supports_pdl and algorithm not in ("specialized", "producer_consumer")
    if one_kernel or shares_sms or interpreted:
        if slow_link:  # requests that queue for it hold up the GEMM's, so a card makes no more than it needs
            movers = min(movers, max(4, _SMS_FOR_A_SLOW_LINK // hardware.ranks_per_card))
        comm = config.comm_sms or movers
        most = sms if gemm_waits and algorithm == "pipelined" else MAX_PROGRAMS
        return min(config.gemm_sms or sms, most), min(comm, MAX_PROGRAMS)
    comm = min(config.comm_sms or (1 if algorithm == "pipelined" else max(1, sms // 8)), sms // 2)
    return min(config.gemm_sms or sms - comm, sms - comm if gemm_waits else MAX_PROGRAMS), comm


def warn_of_limits(config: Config, tuning: Tuning) -> None:
    for name in ("gemm_sms", "comm_sms"):
        asked, used = getattr(config, name), getattr(tuning, name)
        if asked is not None and asked > used:
            warnings.warn(f"{name}={asked} could deadlock here; using {used}", stacklevel=2)


def tune(problem: Problem, algorithm: str, config: Config, launcher: Launcher) -> Tuning:
    apart = algorithm in ONE_AFTER_THE_OTHER or launcher.size == 1
    problem = problem.as_one_matrix() if apart else problem
    block_m, block_n, block_k = _tile(problem, launcher)
    block_m, block_n = config.block_m or block_m, config.block_n or block_n
    block_k = config.block_k or block_k
    gemm_sms, comm_sms = _programs(problem, algorithm, config, launcher)
    return Tuning(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        group_m=config.group_m
        or _group(problem, gemm_sms, block_m, block_n, launcher.link == "host" and not apart),
        num_stages=config.num_stages or _stages_that_fit(block_m, block_n, block_k, problem, launcher),
        num_warps=config.num_warps or (8 if block_m * block_n > 128 * 128 else 4),
        gemm_sms=gemm_sms,
        comm_sms=comm_sms,
    )
