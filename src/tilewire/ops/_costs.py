"""The cost model behind `algorithm="auto"`: seconds, from FLOPs, bytes and the world's measured speeds."""

from tilewire.ops._algorithms import automatic, link_bytes
from tilewire.ops._config import Config
from tilewire.ops._heuristics import Tuning, tune
from tilewire.ops._pipeline import count_chunks
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import cdiv
from tilewire.runtime._engine import Engine

# Dense 16-bit FLOP/s of one SM. Hopper's is measured; the others are three quarters of the data sheet's.
_SM_FLOPS = {"sm_80": 2.2e12, "sm_90": 6.2e12, "sm_100": 1.1e13, "gfx942": 3.2e12, "gfx950": 7e12}
_OTHER_SM_FLOPS = 1e12
_FP32_SLOWDOWN = {"tf32": 2, "ieee": 16}

_LAUNCH = 2e-6
_COPY_START = 8e-6  # of a copy engine, with the kernels that pace it
_VENDOR_EFFICIENCY = 0.93
_UNTUNED_EFFICIENCY = 0.7  # ours, on hardware and types that it has not been tuned for
_INTERFERENCE = 0.5  # the part of a transfer's memory time that a GEMM beside it loses
_SM_LINK_EFFICIENCY = {"device": 1.0, "host": 0.8}  # against copy engines, in both directions at once


def _memory_passes(operation: str, algorithm: str, ranks: int, staged: bool) -> float:
    """Bytes read and written in one rank's memory, for each byte that it contributes."""
    others = (ranks - 1) / ranks
    if algorithm == "low_latency":
        return 2 + 4 * (ranks - 1)
    if operation == "all_gather":
        return 2 * ranks + staged
    if operation == "reduce_scatter":
        return 1 + 1 / ranks + 2 * others * staged
    if algorithm == "one_shot":
        return ranks + 1 + 2 * staged
    return 3 + 2 * others * staged


def _transfer(problem: Problem, algorithm: str, engine: Engine, staged: bool) -> tuple[float, float]:
    """The seconds that a collective keeps the memory, and the link, busy."""
    passes = _memory_passes(problem.operation, algorithm, engine.size, staged or algorithm == "pipelined")
    rate = engine.speeds.link * (1 if algorithm == "pipelined" else _SM_LINK_EFFICIENCY[engine.link])
    sent = float(link_bytes(problem, algorithm, engine.size))
    return passes * problem.input_bytes / engine.speeds.memory, sent / rate


def _collective(problem: Problem, algorithm: str, engine: Engine, staged: bool = True) -> float:
    busy = max(_transfer(problem, algorithm, engine, staged))
    if algorithm == "pipelined":
        chunks, legs = (
            count_chunks(engine, problem.input_bytes),
            2 if problem.operation == "all_reduce" else 1,
        )
        starts = _COPY_START * (3 + chunks * legs * engine.size)
        return max(busy, starts) * (1 + 1 / chunks) + 4 * engine.speeds.latency
    barriers = {"low_latency": 1, "one_shot": 3, "two_shot": 4}[algorithm]
    return _LAUNCH + barriers * engine.speeds.latency + busy


def _fastest_collective(problem: Problem, engine: Engine, staged: bool) -> float:
    return min(_collective(problem, name, engine, staged) for name in automatic(problem, engine))


def _gemm(problem: Problem, tuning: Tuning | None, engine: Engine) -> float:
    """Ours, or with no tuning the vendor's."""
    hardware, rows, n, k = engine.hardware, problem.segments * problem.m, problem.n, problem.k
    sm_flops = _SM_FLOPS.get(hardware.arch, _OTHER_SM_FLOPS) / _FP32_SLOWDOWN.get(
        problem.option("precision"), 1
    )
    reading = (rows * k + k * n + rows * n) * problem.dtype.itemsize / engine.speeds.memory
    if tuning is None:
        return _LAUNCH + max(2 * rows * n * k / (sm_flops * hardware.sms), reading) / _VENDOR_EFFICIENCY
    tiles = problem.segments * cdiv(problem.m, tuning.block_m) * cdiv(n, tuning.block_n)
    waves = cdiv(2 * tiles, min(tuning.gemm_sms, hardware.sms)) / 2
    depth = (cdiv(k, tuning.block_k) + 1) * tuning.block_k  # the epilogue costs about one step
    multiplying = waves * 2 * tuning.block_m * tuning.block_n * depth / sm_flops
    if tuning.block_m < 128:  # such a tile waits for its operands
        multiplying *= 1.5
    tuned = hardware.arch == "sm_90" and problem.dtype.itemsize == 2
    return _LAUNCH + max(multiplying, reading) / (1 if tuned else _UNTUNED_EFFICIENCY)


def _fused(problem: Problem, algorithm: str, config: Config, engine: Engine) -> float:
    collective, gathers_first = problem.collective(), problem.operation == "all_gather_matmul"
    staged = gathers_first or engine.link == "host"
    if algorithm == "unfused":
        return _gemm(problem, None, engine) + (
            _fastest_collective(collective, engine, staged) if engine.size > 1 else 0
        )
    tuning = tune(problem, algorithm, config, engine)
    gemm = _gemm(problem, tuning, engine)
    if engine.size == 1:
        return gemm / _VENDOR_EFFICIENCY  # there is nothing to hide, so the vendor wins a tie
    carrier = algorithm if algorithm in ("two_shot", "pipelined") else "one_shot"
    memory, link = _transfer(collective, carrier, engine, staged)
    alone = _collective(collective, carrier, engine, staged)
    if algorithm == "epilogue":  # every program stalls while its tile crosses the link
        return gemm + alone + memory / 2
    # The first or last part of the data has nothing to overlap with.
    bands = problem.segments * cdiv(problem.m, tuning.block_m)
    together = max(tuning.group_m, 1 if gathers_first else problem.segments)
    exposed = min(1, 1.5 * together / max(bands, 1))
    busy = max(memory, link)
    sooner, later = sorted((gemm + _INTERFERENCE * memory * (1 - exposed), alone))
    return (
        later
        + exposed * min(sooner, busy)
        + (2 * engine.speeds.latency if later != alone else sooner * exposed / 2)
    )


def estimate(problem: Problem, algorithm: str, config: Config, engine: Engine) -> float:
    return (
        _fused(problem, algorithm, config, engine)
        if problem.is_gemm
        else _collective(problem, algorithm, engine)
    )


def cheapest(problem: Problem, config: Config, engine: Engine) -> str:
    return min(automatic(problem, engine), key=lambda algorithm: estimate(problem, algorithm, config, engine))
