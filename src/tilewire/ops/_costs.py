"""The cost model behind `algorithm="auto"`: seconds, from FLOPs, bytes and the world's measured speeds."""

import math

from tilewire.ops._algorithms import ONE_AFTER_THE_OTHER, automatic, link_bytes
from tilewire.ops._config import Config
from tilewire.ops._heuristics import TALL_TILE_SPEED, Tuning, tune
from tilewire.ops._pipeline import copy_pause, count_all_reduce_chunks, count_chunks
from tilewire.ops._problem import Problem
from tilewire.ops._rounds import SPAN_BYTES, cdiv
from tilewire.runtime import Launcher

# Dense 16-bit FLOP/s of one SM. Hopper's is measured; the others are three quarters of the data sheet's.
_SM_FLOPS = {"sm_80": 2.2e12, "sm_90": 6.2e12, "sm_100": 1.1e13, "gfx942": 3.2e12, "gfx950": 7e12}
_OTHER_SM_FLOPS = 1e12
_FP32_SLOWDOWN = {"tf32": 2, "ieee": 16}

_LAUNCH = 2e-6
_EPILOGUE_STEPS = 3  # storing a tile takes as long as this many steps along K
_SMALL_TILE_SPEED = 0.5  # it waits for its operands
_VENDOR_SLOWDOWN = {"whole card": 0.98, "partition": 1.15}  # against our GEMM
_UNTUNED_SLOWDOWN = 1.4  # of ours, on hardware and types that it has not been tuned for
_FOLLOWER_RATE = 6.5e9  # bytes a second that one program reads in what a GEMM leaves of its SM
_INTERFERENCE = 0.5  # the part of a transfer's memory time that a GEMM beside it loses
_STALLED_BY_HOST_LINK = 0.5  # the part of a GEMM's time that is lost to programs that cross PCIe on its SMs
_HOST_FOLLOWER_SLOWDOWN = 1.1
_BARRIERS = {"low_latency": 1, "one_shot": 3, "two_shot": 5, "pipelined": 4}
# Of a reduction. Packets cross PCIe one by one, and one shot does not keep both directions busy.
_HOST_LINK_EFFICIENCY = {"low_latency": 0.5, "one_shot": 0.7}
_HOST_FLAGS_AT_ONCE = 4  # more programs than this, on one card, queue for their flags in host memory
_ROUNDS_PER_BARRIER = 12  # most of a round's barrier hides behind other programs' data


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
    return 2.5 + 2 * others * staged  # 2 with a symmetric output and 3 without, which no plan may depend on


def _memory_time(problem: Problem, algorithm: str, launcher: Launcher, staged: bool) -> float:
    passes = _memory_passes(problem.operation, algorithm, launcher.size, staged or algorithm == "pipelined")
    return passes * problem.input_bytes / launcher.speeds.memory


def _barrier(launcher: Launcher, programs: int) -> float:
    queue = (
        programs * launcher.hardware.ranks_per_card / _HOST_FLAGS_AT_ONCE if launcher.link == "host" else 1
    )
    return launcher.speeds.latency * max(1, queue)


def _copied_apart(problem: Problem, ranks: int) -> int:
    """The runs of a shard that take a copy each, because other ranks' shards lie between them."""
    if problem.operation != "reduce_scatter":
        return 1
    shape, dim = problem.shapes[0], problem.option("dim")
    return shape[0] // ranks if dim is None else math.prod(shape[:dim])  # a GEMM's product is in segments


def _chunks(problem: Problem, launcher: Launcher) -> int:
    nbytes = problem.message_bytes(launcher.size)
    if problem.operation.endswith("all_reduce"):
        return count_all_reduce_chunks(launcher, nbytes)
    return count_chunks(launcher, nbytes, launcher.size)


def _mostly_reads(problem: Problem, launcher: Launcher) -> bool:
    """Then one direction of PCIe is the limit, and stays busy while a program waits for its next round."""
    return launcher.link == "host" and launcher.size > 2 and problem.operation == "all_gather"


def _overhead(problem: Problem, algorithm: str, launcher: Launcher) -> float:
    """What a collective spends on flags and on starting copies."""
    ranks, nbytes, barriers = launcher.size, problem.message_bytes(launcher.size), _BARRIERS[algorithm]
    if algorithm == "pipelined":
        copies_in_chunk = (ranks - 1) * (2 if problem.operation == "all_reduce" else 1)
        copies = 3 + max(_chunks(problem, launcher), _copied_apart(problem, ranks)) * copies_in_chunk
        return barriers * launcher.speeds.latency + copies * copy_pause(launcher)
    if launcher.link != "host":
        return barriers * launcher.speeds.latency
    programs = tune(problem, algorithm, Config(), launcher).comm_sms
    rounds = 0 if _mostly_reads(problem, launcher) else nbytes // (programs * SPAN_BYTES["host"])
    return (barriers + rounds / _ROUNDS_PER_BARRIER) * _barrier(launcher, programs)


def _link_rate(problem: Problem, algorithm: str, launcher: Launcher) -> float:
    speeds, reads = launcher.speeds, _mostly_reads(problem, launcher)
    if algorithm == "pipelined":  # it sends its shard at full speed, during the first of the turns
        one_way = (launcher.size - 2) / (launcher.size - 1) if reads else 0
        return speeds.copies / (1 - one_way + one_way / speeds.copies_one_way)
    if launcher.link == "host" and "reduce" in problem.operation:
        return speeds.link * _HOST_LINK_EFFICIENCY.get(algorithm, 1)
    return speeds.link * (speeds.link_one_way if reads else 1)


def _collective(problem: Problem, algorithm: str, launcher: Launcher, staged: bool = True) -> float:
    sending = float(link_bytes(problem, algorithm, launcher.size)) / _link_rate(problem, algorithm, launcher)
    busy = max(sending, _memory_time(problem, algorithm, launcher, staged))
    return _LAUNCH + _overhead(problem, algorithm, launcher) + busy


def _gemm(problem: Problem, tuning: Tuning, launcher: Launcher) -> float:
    hardware, rows, n, k = launcher.hardware, problem.segments * problem.m, problem.n, problem.k
    sm_flops = _SM_FLOPS.get(hardware.arch, _OTHER_SM_FLOPS)
    sm_flops /= _FP32_SLOWDOWN.get(problem.option("precision"), 1)
    if tuning.block_m < 128:
        sm_flops *= _SMALL_TILE_SPEED
    elif tuning.block_m > tuning.block_n:
        sm_flops *= TALL_TILE_SPEED
    tiles = problem.segments * cdiv(problem.m, tuning.block_m) * cdiv(n, tuning.block_n)
    waves = cdiv(2 * tiles, min(tuning.gemm_sms, hardware.sms)) / 2
    depth = (cdiv(k, tuning.block_k) + _EPILOGUE_STEPS) * tuning.block_k
    multiplying = waves * 2 * tuning.block_m * tuning.block_n * depth / sm_flops
    reading = (rows * k + k * n + rows * n) * problem.dtype.itemsize / launcher.speeds.memory
    return _LAUNCH + max(multiplying, reading)


def _our_gemm(problem: Problem, tuning: Tuning, launcher: Launcher) -> float:
    tuned = launcher.hardware.arch == "sm_90" and problem.dtype.itemsize == 2
    return _gemm(problem, tuning, launcher) * (1 if tuned else _UNTUNED_SLOWDOWN)


def _vendor_gemm(problem: Problem, launcher: Launcher) -> float:
    """It has tiles of every size."""
    tiles = [Config(), Config(block_m=128, block_n=128), Config(block_m=64, block_n=64)]
    best = min(_gemm(problem, tune(problem, "unfused", tile, launcher), launcher) for tile in tiles)
    return (
        best
        * _VENDOR_SLOWDOWN["partition" if launcher.mode == "split" and launcher.size > 1 else "whole card"]
    )


def _is_staged(problem: Problem, launcher: Launcher) -> bool:
    """Otherwise the GEMM writes its product where peers can read it."""
    return problem.operation == "all_gather_matmul" or launcher.link == "host"


def _apart(problem: Problem, algorithm: str, tuning: Tuning, launcher: Launcher) -> float:
    whole, collective = problem.as_one_matrix(), problem.collective()
    gemm = _vendor_gemm(whole, launcher) if algorithm == "unfused" else _our_gemm(whole, tuning, launcher)
    if launcher.size == 1:
        return gemm
    staged = _is_staged(problem, launcher)
    return gemm + min(
        _collective(collective, name, launcher, staged) for name in automatic(collective, launcher)
    )


def _pull(problem: Problem, tuning: Tuning, launcher: Launcher) -> float:
    """No cache keeps what came over a link, so each column of tiles reads it again."""
    collective, speeds = problem.collective(), launcher.speeds
    staging = _LAUNCH + collective.input_bytes * max(
        2 / speeds.memory, (launcher.link == "host") / speeds.link
    )
    within_card = launcher.link == "device" and launcher.hardware.ranks_per_card == launcher.size
    reads = 0 if within_card else cdiv(problem.n, tuning.block_n)
    reading = reads * float(link_bytes(problem, "pull", launcher.size)) / speeds.link
    gathering = _collective(collective, "one_shot", launcher) if problem.option("return_gathered") else 0
    busy = max(_our_gemm(problem, tuning, launcher), reading)
    return staging + _overhead(collective, "one_shot", launcher) + busy + gathering


def _exposed(problem: Problem, algorithm: str, tuning: Tuning, launcher: Launcher) -> float:
    """The part of the rows that must pass one stage before the other can start on them."""
    bands = problem.segments * cdiv(problem.m, tuning.block_m)
    wave = tuning.gemm_sms / max(1, cdiv(problem.n, tuning.block_n))
    all_shards_at_once = problem.operation == "matmul_reduce_scatter" and algorithm != "pipelined"
    together = max(tuning.group_m, wave, launcher.size if all_shards_at_once else 1)
    exposed = min(1, 1.5 * together / max(bands, 1))
    if algorithm == "pipelined" and problem.segments == 1:
        return max(exposed, 1 / _chunks(problem, launcher))
    return exposed


def _overlapping(problem: Problem, algorithm: str, tuning: Tuning, launcher: Launcher) -> float:
    """A pipeline of two stages: the slower, and the exposed part of the other."""
    collective, staged = problem.collective(), _is_staged(problem, launcher)
    gathers_first = problem.operation == "all_gather_matmul"
    carrier = algorithm if algorithm in ("two_shot", "pipelined") else "one_shot"
    gemm, memory = _our_gemm(problem, tuning, launcher), _memory_time(collective, carrier, launcher, staged)
    transfer = alone = _collective(collective, carrier, launcher, staged)
    if algorithm == "epilogue":  # every program stalls while its tile crosses the link, and has its flags
        return gemm + transfer + memory + _barrier(launcher, tuning.gemm_sms)
    if algorithm != "pipelined" and launcher.link == "host":
        transfer = transfer * _HOST_FOLLOWER_SLOWDOWN + gemm * (1 if gathers_first else _STALLED_BY_HOST_LINK)
    if algorithm == "pipelined" and gathers_first:  # a copy for each segment
        transfer += (problem.segments - launcher.size) * copy_pause(launcher)
    gemm += memory * (1 if gathers_first else _INTERFERENCE)
    exposed = left_over = _exposed(problem, algorithm, tuning, launcher)
    if algorithm != "pipelined" and launcher.link == "device" and collective.input_bytes:
        # Programs that the GEMM has held back regain their speed when it ends.
        sources = launcher.size if carrier == "one_shot" and collective.operation != "reduce_scatter" else 1
        held_back = sources * collective.input_bytes / (tuning.comm_sms * _FOLLOWER_RATE)
        left_over = max(exposed, 1 - (1 - exposed) * gemm / held_back)
    return max(gemm + left_over * alone, transfer + exposed * gemm)


def estimate(problem: Problem, algorithm: str, config: Config, launcher: Launcher) -> float:
    if not problem.is_gemm:
        return _collective(problem, algorithm, launcher)
    tuning = tune(problem, algorithm, config, launcher)
    if algorithm in ONE_AFTER_THE_OTHER or launcher.size == 1:
        return _apart(problem, algorithm, tuning, launcher)
    if algorithm == "pull":
        return _pull(problem, tuning, launcher)
    return _overlapping(problem, algorithm, tuning, launcher)


def cheapest(problem: Problem, config: Config, launcher: Launcher, *, within_gemm: bool = False) -> str:
    candidates = automatic(problem, launcher)
    if not problem.is_gemm and not within_gemm and launcher.link == "host":
        # Its tensors may lie on the heap, and then every copy would cross the link twice.
        candidates = [name for name in candidates if name != "pipelined"]
    return min(candidates, key=lambda algorithm: estimate(problem, algorithm, config, launcher))
