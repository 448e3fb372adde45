"""Tiles and grids for a problem, where the user's `Config` leaves them open."""

import math
import warnings
from functools import partial

from tilewire.language import layout
from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.op import Algorithm, GemmShape, Machine, Placement, Problem, cdiv
from tilewire.ops.transport.chunks import SHORTEST_CHUNK_BYTES
from tilewire.ops.transport.links import has_slow_link
from tilewire.ops.tuning.tiles import Tile, choose_tile, holds_large_tiles

MAX_PROGRAMS: int = layout.MAX_PROGRAMS.value

_MOST_OPERANDS_PER_PROGRAM = 75  # rows and columns; at 124, an H100's memory would be saturated
_WORTH_A_NEW_GROUP = 0.9
_SMS_FOR_A_SLOW_LINK = 16  # more would only make each round, and so the last one, longer


def runs_alone(algorithm: Algorithm, machine: Machine) -> bool:
    """Whether the GEMM has no communication beside it, and so no shards to keep apart."""
    return algorithm.placement is Placement.IN_TURN or machine.size == 1


def gemm_shape(problem: Problem, algorithm: Algorithm, machine: Machine) -> GemmShape:
    assert problem.gemm is not None
    return problem.gemm.as_one_matrix() if runs_alone(algorithm, machine) else problem.gemm


def stages_that_fit(tile: Tile, itemsize: int, machine: Machine, out_itemsize: int | None = None) -> int:
    hardware, stage = machine.hardware, (tile.m + tile.n) * tile.k * itemsize
    # Except on Hopper and the large Blackwells, one stage is in registers.
    if not hardware.supports_pdl:  # and the epilogue uses the others' memory
        return min(4 if hardware.arch.startswith("sm_") else 2, (hardware.shared_memory - 1024) // stage + 1)
    epilogue = tile.m * tile.n // 2 * (out_itemsize or itemsize)
    fitting = (hardware.shared_memory - epilogue - 1024) // stage + (not holds_large_tiles(machine))
    return max(1, min(6 if itemsize <= 2 else 4, fitting))


def _wave_operands(shape: GemmShape, tile: Tile, programs: int, group_m: int) -> float:
    """The rows of `a` and columns of `b` that a wave of tiles reads, on average. L2 holds little more."""

    def touched(length: int) -> float:
        return (programs + length - math.gcd(programs, length)) / length

    tiles_m, tiles_n = shape.segments * cdiv(shape.m, tile.m), max(1, cdiv(shape.n, tile.n))
    group_m = max(1, min(group_m, tiles_m))
    rows = min(tiles_m, group_m * touched(group_m * tiles_n)) * min(tile.m, shape.m)
    return rows + min(shape.n, touched(group_m) * tile.n)


def _group(shape: GemmShape, tile: Tile, programs: int, over_slow_link: bool) -> int:
    """A wave shares the most operands when it is square, unless it would often straddle two groups."""
    square = 16 if programs > 96 else 8 if programs > 48 else 4
    operands = partial(_wave_operands, shape, tile, programs)
    if over_slow_link:  # which can start once a group is done, and had better not wait for a second wave
        in_one_wave = min(square, max(1, programs // max(1, cdiv(shape.n, tile.n))))
        if programs <= _SMS_FOR_A_SLOW_LINK:  # so few cannot keep the memory busy, however little they share
            return in_one_wave
        affordable = _WORTH_A_NEW_GROUP * operands(in_one_wave) < operands(square // 2)
        return in_one_wave if affordable else square // 2
    crowded = operands(square) > _MOST_OPERANDS_PER_PROGRAM * programs
    best = min((1, 2, 4, 8), key=operands)
    return best if crowded and operands(best) < _WORTH_A_NEW_GROUP * operands(square) else square


def _programs_for_a_slow_link(problem: Problem, algorithm: Algorithm, machine: Machine) -> int:
    """Each carries its share of the data, but the flags of all that are on a card are served one by one."""
    is_uneven = problem.on_all_ranks and problem.on_all_ranks.shapes != problem.shapes  # grids must agree
    balanced = _SMS_FOR_A_SLOW_LINK if is_uneven else math.sqrt(problem.message_bytes / SHORTEST_CHUNK_BYTES)
    wanted = math.ceil(balanced / machine.hardware.ranks_per_card)
    return max(1, min(wanted, _SMS_FOR_A_SLOW_LINK * algorithm.work_per_byte, machine.hardware.sms))


def _programs_for_a_fast_link(problem: Problem, algorithm: Algorithm, machine: Machine) -> int:
    sms, alone = machine.hardware.sms, algorithm.placement is Placement.IN_TURN
    if machine.mode == "split" or machine.size == 1:  # the link is the card's memory, and nothing else waits
        return 2 * sms if alone else sms
    if problem.op.communicates_first and not alone:  # its GEMM waits on every SM in any case
        return sms
    # NCCL's programs need whole SMs. And as an SM holds two of ours, three worlds' collectives fit at once.
    return max(1, 2 * sms // 3)


def _programs(problem: Problem, algorithm: Algorithm, config: Config, machine: Machine) -> tuple[int, int]:
    """The programs that multiply and that communicate. A side that waits leaves room for the other."""
    hardware, placement, gemm_waits = machine.hardware, algorithm.placement, problem.op.communicates_first
    sms, interpreted, copies = hardware.sms, hardware.arch == "cpu", algorithm.traffic.copies is not None
    slow_link = has_slow_link(machine) and not interpreted
    if interpreted:
        movers = sms
    elif slow_link:
        movers = _programs_for_a_slow_link(problem, algorithm, machine)
    else:
        movers = _programs_for_a_fast_link(problem, algorithm, machine)
    if placement is Placement.IN_TURN:
        return min(config.gemm_sms or sms, MAX_PROGRAMS), min(config.comm_sms or movers, MAX_PROGRAMS)
    one_kernel = machine.size == 1 or placement in (Placement.ONE_KERNEL, Placement.ONE_WAVE)
    if one_kernel or interpreted or (placement is Placement.SHARED_SMS and hardware.supports_pdl):
        if slow_link:  # requests that queue for it hold up the GEMM's, so a card makes no more than it needs
            movers = min(movers, max(4, _SMS_FOR_A_SLOW_LINK // hardware.ranks_per_card))
        if slow_link and gemm_waits and problem.gemm:  # and an all-gather's, which only read, queue the most
            movers = min(movers, max(2, sms // 4))
        most = sms if placement is Placement.ONE_WAVE else MAX_PROGRAMS
        if gemm_waits and copies:  # CUDA may copy with a kernel, though it has not been seen to on Hopper
            most = sms if hardware.arch in ("sm_90", "cpu") else sms - 1
        return min(config.gemm_sms or sms, most), min(config.comm_sms or movers, MAX_PROGRAMS)
    comm = min(config.comm_sms or (1 if copies else max(1, sms // 8)), sms // 2)
    return min(config.gemm_sms or sms - comm, sms - comm if gemm_waits else MAX_PROGRAMS), comm


def warn_of_limits(config: Config, settled: KernelConfig) -> None:
    for name in ("gemm_sms", "comm_sms"):
        asked, used = getattr(config, name), getattr(settled, name)
        if asked is not None and asked > used:
            warnings.warn(f"{name}={asked} could deadlock here; using {used}", stacklevel=2)


def resolve_config(problem: Problem, algorithm: Algorithm, config: Config, machine: Machine) -> KernelConfig:
    gemm_sms, comm_sms = _programs(problem, algorithm, config, machine)
    if problem.gemm is None:
        asked = {name: getattr(config, name) or 0 for name in KernelConfig._fields}
        return KernelConfig(**asked | {"gemm_sms": gemm_sms, "comm_sms": comm_sms})
    shape, sms = gemm_shape(problem, algorithm, machine), min(gemm_sms, machine.hardware.sms)
    tile, splits = choose_tile(problem, algorithm, shape, config, sms, machine)
    over_slow_link = has_slow_link(machine) and not runs_alone(algorithm, machine)
    stages = stages_that_fit(tile, problem.dtype.itemsize, machine, problem.outputs[0].dtype.itemsize)
    warps = tile.warps or (8 if tile.m * tile.n > 128 * 192 else 4)
    if algorithm.placement is Placement.ONE_WAVE and holds_large_tiles(machine):
        # It ends with its slowest program, and short queues keep them level. More warps add packets faster.
        stages, warps = min(stages, 3), 8 if shape.m > 8 else warps
    return KernelConfig(
        block_m=tile.m,
        block_n=tile.n,
        block_k=tile.k,
        split_k=splits,
        group_m=config.group_m or _group(shape, tile, gemm_sms, over_slow_link),
        num_stages=config.num_stages or stages,
        num_warps=config.num_warps or warps,
        gemm_sms=gemm_sms,
        comm_sms=comm_sms,
    )
