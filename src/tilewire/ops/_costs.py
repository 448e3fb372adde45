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
_EPILOGUE_STEPS = 3  # storing a tile takes as long as this many steps along K
_VENDOR_SLOWDOWN = {"whole card": 0.98, "partition": 1.1}  # against our GEMM
_UNTUNED_SLOWDOWN = 1.4  # of ours, on hardware and types that it has not been tuned for
_FOLLOWER_RATE = 6.5e9  # bytes a second that one program reads in what a GEMM leaves of its SM
_INTERFERENCE = 0.5  # the part of a transfer's memory time that a GEMM beside it loses
_BARRIERS = {"low_latency": 1, "one_shot": 3, "two_shot": 4, "pipelined": 4}
# Of the link's measured rate. One shot sends and then receives, so it keeps one direction of PCIe idle.
_LINK_EFFICIENCY = {("device", "pipelined"): 0.5, ("host", "one_shot"): 0.8, ("host", "low_latency"): 0.5}
_HOST_LINK_SLOWDOWN = 1.2  # of programs that cross PCIe from the SMs of a running GEMM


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


def _memory_time(problem: Problem, algorithm: str, engine: Engine, staged: bool) -> float:
    passes = _memory_passes(problem.operation, algorithm, engine.size, staged or algorithm == "pipelined")
    return passes * problem.input_bytes / engine.speeds.memory


def _collective(problem: Problem, algorithm: str, engine: Engine, staged: bool = True) -> float:
    rate = engine.speeds.link * _LINK_EFFICIENCY.get((engine.link, algorithm), 1)
    sending = float(link_bytes(problem, algorithm, engine.size)) / rate
    busy = max(sending, _memory_time(problem, algorithm, engine, staged))
    if algorithm == "pipelined":
        chunks = count_chunks(engine, problem.input_bytes, engine.size)
        copies = 3 + chunks * engine.size * (2 if problem.operation == "all_reduce" else 1)
        starts = copies * _COPY_START * max(1, engine.hardware.ranks_per_card / 2)
        busy = max(busy, starts) * (1 + 1 / chunks)
    return _LAUNCH + _BARRIERS[algorithm] * engine.speeds.latency + busy


def _gemm(problem: Problem, tuning: Tuning, engine: Engine) -> float:
    hardware, rows, n, k = engine.hardware, problem.segments * problem.m, problem.n, problem.k
    sm_flops = _SM_FLOPS.get(hardware.arch, _OTHER_SM_FLOPS)
    sm_flops /= _FP32_SLOWDOWN.get(problem.option("precision"), 1)
    if tuning.block_m < 128:  # such a tile waits for its operands
        sm_flops /= 1.5
    tiles = problem.segments * cdiv(problem.m, tuning.block_m) * cdiv(n, tuning.block_n)
    waves = cdiv(2 * tiles, min(tuning.gemm_sms, hardware.sms)) / 2
    depth = (cdiv(k, tuning.block_k) + _EPILOGUE_STEPS) * tuning.block_k
    multiplying = waves * 2 * tuning.block_m * tuning.block_n * depth / sm_flops
    reading = (rows * k + k * n + rows * n) * problem.dtype.itemsize / engine.speeds.memory
    return _LAUNCH + max(multiplying, reading)


def _vendor_gemm(problem: Problem, engine: Engine) -> float:
    """It sees one matrix, not shards, and has tiles of every size."""
    whole = problem._replace(segments=1, m=problem.segments * problem.m)
    tiles = [Config(), Config(block_m=128, block_n=128), Config(block_m=64, block_n=64)]
    best = min(_gemm(whole, tune(whole, "unfused", tile, engine), engine) for tile in tiles)
    return (
        best * _VENDOR_SLOWDOWN["whole card" if engine.mode != "split" or engine.size == 1 else "partition"]
    )


def _pull(problem: Problem, tuning: Tuning, gemm: float, engine: Engine) -> float:
    """No cache keeps what came over a link, so each column of tiles reads it again."""
    collective = problem.collective()
    offering = 2 * collective.input_bytes / engine.speeds.memory + 3 * engine.speeds.latency + 2 * _LAUNCH
    within_card = engine.link == "device" and engine.hardware.ranks_per_card == engine.size
    reads = 0 if within_card else cdiv(problem.n, tuning.block_n)
    reading = reads * float(link_bytes(problem, "pull", engine.size)) / engine.speeds.link
    gathering = _collective(collective, "one_shot", engine) if problem.option("return_gathered") else 0
    return offering + max(gemm, reading) + gathering


def _fused(problem: Problem, algorithm: str, config: Config, engine: Engine) -> float:
    collective, gathers_first = problem.collective(), problem.operation == "all_gather_matmul"
    staged = gathers_first or engine.link == "host"
    if algorithm == "unfused":
        times = [_collective(collective, name, engine, staged) for name in automatic(collective, engine)]
        return _vendor_gemm(problem, engine) + (min(times) if engine.size > 1 else 0)

    tuning = tune(problem, algorithm, config, engine)
    tuned = engine.hardware.arch == "sm_90" and problem.dtype.itemsize == 2
    gemm = _gemm(problem, tuning, engine) * (1 if tuned else _UNTUNED_SLOWDOWN)
    if engine.size == 1:
        return gemm
    if algorithm == "pull":
        return _pull(problem, tuning, gemm, engine)
    carrier = algorithm if algorithm in ("two_shot", "pipelined") else "one_shot"
    memory = _memory_time(collective, carrier, engine, staged)
    transfer = _collective(collective, carrier, engine, staged)
    if algorithm == "epilogue":  # every program stalls while its tile crosses the link
        return gemm + transfer + memory
    if algorithm != "pipelined":
        sources = engine.size if carrier == "one_shot" and collective.operation != "reduce_scatter" else 1
        reading = sources * collective.input_bytes / (tuning.comm_sms * _FOLLOWER_RATE)
        transfer = max(transfer * (_HOST_LINK_SLOWDOWN if engine.link == "host" else 1), reading)
    gemm += memory * (1 if gathers_first else _INTERFERENCE)

    # A two-stage pipeline: the longer stage, and the shorter one's part of the first rows or the last.
    bands = problem.segments * cdiv(problem.m, tuning.block_m)
    wave = tuning.gemm_sms / max(1, cdiv(problem.n, tuning.block_n))
    together = max(tuning.group_m, wave, 1 if gathers_first or problem.segments == 1 else engine.size)
    exposed = min(1, 1.5 * together / max(bands, 1))
    return max(gemm, transfer) + exposed * min(gemm, transfer) + 2 * engine.speeds.latency


def estimate(problem: Problem, algorithm: str, config: Config, engine: Engine) -> float:
    return (
        _fused(problem, algorithm, config, engine)
        if problem.is_gemm
        else _collective(problem, algorithm, engine)
    )


def cheapest(problem: Problem, config: Config, engine: Engine) -> str:
    return min(automatic(problem, engine), key=lambda algorithm: estimate(problem, algorithm, config, engine))
