"""The cost model behind `algorithm="auto"`: seconds, from FLOPs, bytes and the world's measured speeds."""

import math
from fractions import Fraction

from tilewire.ops.config import Config, KernelConfig
from tilewire.ops.op import Algorithm, GemmShape, Machine, Placement, Problem, Traffic, cdiv, to_everyone
from tilewire.ops.transport.chunks import chunk_bytes
from tilewire.ops.transport.copy_engine import copy_pause, count_chunks
from tilewire.ops.transport.links import has_slow_link
from tilewire.ops.tuning.heuristics import gemm_shape, resolve_config
from tilewire.ops.tuning.tiles import gemm_seconds, is_promoted, least_seconds, tile_of

LAUNCH = 2e-6
_VENDOR_ON_WHOLE_CARD, _VENDOR_IN_PARTITION = 0.98, 1.15  # its time over ours; it plans for a whole card
_VENDOR_WHEN_PROMOTED = 0.77  # its warps take turns at the tensor cores, where Triton's keep in step
_FEW_ROWS = 16
_UNTUNED_SLOWDOWN = 1.4  # of ours, on hardware and types that it has not been tuned for
_RATE_BESIDE_GEMM = 6.5e9  # bytes a second that one program reads in what a GEMM leaves of its SM
_INTERFERENCE = 0.5  # the part of a transfer's memory time that a GEMM beside it loses
_COPIES_BEHIND_GEMM = 1.15  # how much longer copies over PCIe take, when they wait for tiles and for sums
_READS_BEHIND_GEMM = 1.08  # the same for a gather by a kernel, which has fewer programs there
_STALL_BY_PCIE = 0.25  # the part of a kernel's transfer over PCIe for which it stalls a GEMM on its SMs
_PCIE_FLAGS_AT_ONCE = 4  # more programs than this, on one card, queue for their flags
_CACHED_BYTES = 24 << 20  # half of Hopper's L2
_COPY_ROW_BYTES = 256  # starting a row costs a copy engine as much as these
_ROUNDS_PER_BARRIER = 12  # most of a round's barrier hides behind other programs' data


def is_competitive(machine: Machine) -> bool:
    """Whether our GEMM is known to keep up with the vendor's. The interpreter is there to run ours."""
    return machine.hardware.arch in ("sm_90", "cpu")


def obstacle_to(problem: Problem, algorithm: Algorithm, config: Config, machine: Machine) -> str | None:
    if config.batch_invariant and (algorithm.vendor_gemm or not algorithm.automatic):
        return "is not batch-invariant"
    return algorithm.obstacle(problem, machine)


def usable(problem: Problem, config: Config, machine: Machine) -> dict[str, Algorithm]:
    algorithms = problem.op.algorithms.items()
    return {name: one for name, one in algorithms if not obstacle_to(problem, one, config, machine)}


def automatic(problem: Problem, config: Config, machine: Machine) -> dict[str, Algorithm]:
    return {name: one for name, one in usable(problem, config, machine).items() if one.automatic}


def link_bytes(problem: Problem, traffic: Traffic, ranks: int) -> Fraction:
    """The bytes that one rank sends to the others, on average."""
    return problem.communication.input_bytes * traffic.link(ranks)


def _is_staged(problem: Problem, traffic: Traffic, machine: Machine) -> bool:
    """A GEMM can write its product where peers read it, unless that is across PCIe."""
    follows_gemm = problem.gemm is not None and not problem.op.communicates_first
    return traffic.staging(machine.size) > 0 and (
        not follows_gemm or machine.link == "host" or bool(traffic.copies) or traffic.shard_by_shard
    )


def memory_time(problem: Problem, traffic: Traffic, machine: Machine) -> float:
    passes = traffic.memory(machine.size) + traffic.staging(machine.size) * _is_staged(
        problem, traffic, machine
    )
    return passes * problem.communication.input_bytes / machine.speeds.memory


def barrier_time(machine: Machine, programs: int) -> float:
    queue = programs * machine.hardware.ranks_per_card / _PCIE_FLAGS_AT_ONCE if has_slow_link(machine) else 1
    return machine.speeds.latency * max(1, queue)


def _chunks(problem: Problem, traffic: Traffic, machine: Machine) -> int:
    assert traffic.copies is not None
    return count_chunks(machine, problem.communication.input_bytes, traffic.copies(machine.size))


def _one_way(traffic: Traffic, machine: Machine) -> bool:
    """Then one direction of PCIe is the limit, and stays busy while a program waits for its next round."""
    return machine.link == "host" and machine.size > 2 and traffic.mostly_reads


def overhead(problem: Problem, traffic: Traffic, programs: int, machine: Machine) -> float:
    """What a collective spends on flags and on starting copies."""
    if traffic.copies:
        copies = 3 + _chunks(problem, traffic, machine) * traffic.copies(machine.size)
        return traffic.barriers * machine.speeds.latency + copies * copy_pause(machine)
    waits_between_rounds = has_slow_link(machine) and not _one_way(traffic, machine)
    rounds = problem.message_bytes // (programs * chunk_bytes(machine)) if waits_between_rounds else 0
    barriers = traffic.barriers + _is_staged(problem, traffic, machine)
    return (barriers + rounds / _ROUNDS_PER_BARRIER) * barrier_time(machine, programs)


def _row_bytes(problem: Problem) -> int:
    """Of what lies side by side both in a collective's input and in its output."""
    dim, shapes = problem.option("dim") or 0, (problem.shapes[0], problem.outputs[0].shape)
    return min(math.prod(shape[dim:]) for shape in shapes) * problem.dtype.itemsize


def _link_rate(problem: Problem, traffic: Traffic, machine: Machine) -> float:
    speeds, one_way = machine.speeds, _one_way(traffic, machine)
    if traffic.copies:  # it sends its shard at full speed, during the first of the turns
        share = (machine.size - 2) / (machine.size - 1) if one_way else 0
        row = max(1, _row_bytes(problem.communication))
        return speeds.copies / (1 - share + share / speeds.copies_one_way) * row / (row + _COPY_ROW_BYTES)
    efficiency = traffic.pcie_efficiency if machine.link == "host" else 1
    return speeds.link * efficiency * (speeds.link_one_way if one_way else 1)


def transfer_time(problem: Problem, traffic: Traffic, programs: int, machine: Machine) -> float:
    sending = float(link_bytes(problem, traffic, machine.size)) / _link_rate(problem, traffic, machine)
    busy = max(sending, memory_time(problem, traffic, machine))
    return LAUNCH + overhead(problem, traffic, programs, machine) + busy


def _reading_weights(problem: Problem, shape: GemmShape, config: KernelConfig, machine: Machine) -> float:
    """Each group of rows reads all of `b` again, unless the L2 cache holds it."""
    nbytes, tile_rows = (
        shape.n * shape.k * problem.dtype.itemsize,
        shape.segments * cdiv(shape.m, config.block_m),
    )
    together = max(config.group_m, config.gemm_sms // max(1, cdiv(shape.n, config.block_n) * config.split_k))
    is_cached = nbytes * machine.hardware.ranks_per_card < _CACHED_BYTES
    return 0 if is_cached else cdiv(tile_rows, together) * nbytes / machine.speeds.memory


def gemm_time(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    hardware, tile = (
        machine.hardware,
        tile_of(config.block_m, config.block_n, config.block_k, problem, machine),
    )
    shape, sms = gemm_shape(problem, algorithm, machine), min(config.gemm_sms, hardware.sms)
    seconds = LAUNCH + gemm_seconds(problem, shape, tile, config.split_k, sms, machine)
    if not algorithm.vendor_gemm:
        seconds = max(seconds, _reading_weights(problem, shape, config, machine))
        return seconds * (
            1 if hardware.arch == "sm_90" and problem.dtype.itemsize <= 2 else _UNTUNED_SLOWDOWN
        )
    if machine.mode == "split" and machine.size > 1:
        # A few rows leave the tensor cores idle anyway, and then the vendor's kernel by row is the slower.
        gains = is_promoted(problem) and (config.block_m > _FEW_ROWS or problem.option("by_block"))
        return seconds * _VENDOR_IN_PARTITION * (_VENDOR_WHEN_PROMOTED if gains else 1)
    # It has a tile for every shape, so it leaves no SM idle for long.
    return min(seconds * _VENDOR_ON_WHOLE_CARD, 2 * LAUNCH + least_seconds(problem, shape, sms, machine))


def collective(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    return transfer_time(problem, algorithm.traffic, config.comm_sms, machine)


def cheapest_collective(problem: Problem, config: KernelConfig, machine: Machine) -> tuple[float, str]:
    """Of a GEMM that communicates in a kernel of its own: the seconds, and the algorithm."""
    candidates = automatic(problem.communication, Config(), machine).items()
    times = {name: transfer_time(problem, one.traffic, config.comm_sms, machine) for name, one in candidates}
    name = min(times, key=times.__getitem__)
    return times[name], name


def in_turn(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    communicating = (
        cheapest_collective(problem, config, machine)[0] if machine.size > 1 and problem.collective else 0
    )
    return gemm_time(problem, algorithm, config, machine) + communicating


def _exposed(problem: Problem, traffic: Traffic, config: KernelConfig, machine: Machine) -> float:
    """The part of the rows that must pass one stage before the other can start on them."""
    assert problem.gemm is not None
    segments, m, n, _ = problem.gemm
    wave = config.gemm_sms / max(1, cdiv(n, config.block_n) * config.split_k)
    all_shards_at_once = segments > 1 and not (
        problem.op.communicates_first or traffic.copies or traffic.shard_by_shard
    )
    together = max(config.group_m, wave, machine.size if all_shards_at_once else 1)
    exposed = min(1, 1.5 * together / max(segments * cdiv(m, config.block_m), 1))
    return (
        max(exposed, 1 / _chunks(problem, traffic, machine)) if traffic.copies and segments == 1 else exposed
    )


def overlapping(problem: Problem, algorithm: Algorithm, config: KernelConfig, machine: Machine) -> float:
    """A pipeline of two stages: the slower, and the exposed part of the other."""
    traffic, gemm_waits = algorithm.traffic, problem.op.communicates_first
    gemm = gemm_time(problem, algorithm, config, machine)
    transfer = transfer_time(problem, traffic, config.comm_sms, machine)
    exposed = _exposed(problem, traffic, config, machine)
    # A GEMM that waits starts on its own shard, and one that pushes ends on it, with only a sum to follow.
    left_over = 0 if gemm_waits or (traffic.shard_by_shard and has_slow_link(machine)) else exposed
    lost = memory_time(problem, traffic, machine) * (1 if gemm_waits else _INTERFERENCE)
    if gemm_waits and not traffic.copies:  # its shards are fetched in turn
        transfer /= machine.speeds.one_peer
    if has_slow_link(machine) and not traffic.copies:
        lost += _STALL_BY_PCIE * transfer
        transfer *= _READS_BEHIND_GEMM if traffic.mostly_reads and not gemm_waits else 1
        if gemm_waits and machine.link == "host":  # a whole shard is staged before any peer reads it
            transfer += problem.input_bytes / (machine.speeds.link * machine.speeds.link_one_way)
    elif has_slow_link(machine) and not gemm_waits:
        transfer *= _COPIES_BEHIND_GEMM
    elif not traffic.copies and problem.message_bytes:
        # Programs that the GEMM has held back regain their speed when it ends.
        reads = machine.size if traffic.link is to_everyone else 1
        held_back = reads * problem.communication.input_bytes / (config.comm_sms * _RATE_BESIDE_GEMM)
        left_over = max(left_over, 1 - (1 - exposed) * gemm / held_back)
    return max(gemm + (1 - exposed) * lost + left_over * transfer, transfer + exposed * gemm)


def estimate(problem: Problem, algorithm: Algorithm, config: Config, machine: Machine) -> float:
    cost = in_turn if problem.gemm and machine.size == 1 else algorithm.cost
    return cost(problem, algorithm, resolve_config(problem, algorithm, config, machine), machine)


def cheapest(problem: Problem, config: Config, machine: Machine) -> str:
    candidates = automatic(problem, config, machine)
    if problem.gemm is None and machine.link == "host":
        # Its tensors may lie on the heap, and then every copy would cross the link twice.
        candidates = {name: one for name, one in candidates.items() if not one.traffic.copies}
    if has_slow_link(machine) and machine.hardware.supports_pdl:
        # The few SMs that are set aside cannot fill it, and sharing SMs costs the GEMM none.
        candidates = {
            name: one for name, one in candidates.items() if one.placement is not Placement.SEPARATE_SMS
        }
    if is_promoted(problem):  # there packets from the epilogue are slower than a kernel of their own
        candidates = {
            name: one for name, one in candidates.items() if one.placement is not Placement.ONE_WAVE
        }
    if not is_competitive(machine):
        candidates = {name: one for name, one in candidates.items() if one.vendor_gemm} or candidates
    return min(candidates, key=lambda name: estimate(problem, candidates[name], config, machine))
