"""The GEMM's tile, and how often to split K: whichever of a small menu a model of one SM finds fastest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewire.language import layout
from tilewire.language.tiles import SCALE_GROUP
from tilewire.ops.config import Config
from tilewire.ops.op import Algorithm, GemmShape, Machine, Placement, Problem, cdiv

MAX_SPLIT_TILES: int = layout.MAX_SPLIT_TILES.value

# Dense 16-bit FLOP/s of one SM. Hopper's is measured; the others are three quarters of the data sheet's.
_SM_FLOPS = {
    "sm_80": 2.2e12,
    "sm_90": 6.7e12,
    "sm_100": 1.1e13,
    "sm_103": 1.1e13,
    "gfx942": 3.2e12,
    "gfx950": 7e12,
}
_OTHER_SM_FLOPS = 1e12  # as on a GeForce
_FP32_SLOWDOWN = {"tf32": 2, "ieee": 16}
_SM_BYTES = 5e10  # a second, that an epilogue stores or loads
_UNIT_SECONDS = 4e-7  # between two tiles
_MEETING_SECONDS, _SECONDS_PER_SPLIT = 1.5e-6, 2e-7  # for the round trips of partial sums and their counter
_BESIDE_A_COLLECTIVE = (
    Placement.SHARED_SMS,
    Placement.SEPARATE_SMS,
)  # with too few registers for two products
_MOST_SPLITS, _MOST_ASKED_SPLITS = 6, 16
_LARGE_SHARED_MEMORY, _ROOM_FOR_A_WIDE_TILE = 200 << 10, 144 << 10


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    speed: float = 1  # of the tensor cores, against the best tile's
    half: float = 0.5  # the time that half its columns take
    warps: int = 0  # or as many as its size needs


# Measured on H100 and H200. A small tile is slow as it does little between two waits for its loads.
_MENU = (
    Tile(128, 256, 64, 1, 0.55),
    Tile(128, 192, 64, 0.92),
    Tile(128, 160, 64, 0.87),
    Tile(128, 128, 64, 0.88, 0.68),
    Tile(64, 256, 64, 0.94, 0.72),
    Tile(64, 192, 64, 0.79),
    Tile(64, 128, 128, 0.84, 0.9),
    Tile(64, 64, 128, 0.63, 0.9),
    Tile(32, 64, 256, 0.4),
    Tile(16, 128, 128, 0.25),
    Tile(16, 64, 256, 0.24),
)
# Here the tensor cores wait while each product is added to the sum.
_PROMOTED_MENU = (
    Tile(128, 256, 128, 0.64, 1),
    Tile(128, 128, 128, 0.52, 0.7, warps=8),
    Tile(64, 128, 128, 0.38, 0.9),
    Tile(64, 64, 256, 0.25, 0.9),
    Tile(16, 64, 256, 0.09),
)
# For other GPUs, whose operands pass through registers.
_PLAIN_MENU = (Tile(128, 256, 64, 1, 0.55), Tile(128, 128, 64, 0.9, warps=8), Tile(64, 128, 64, 0.7))


def holds_large_tiles(machine: Machine) -> bool:
    """sm_120 has Hopper's instructions, but in its 99 KiB they would get one stage, and so no pipeline."""
    return machine.hardware.supports_pdl and machine.hardware.shared_memory >= _LARGE_SHARED_MEMORY


def is_promoted(problem: Problem) -> bool:
    """Whether its fp8 products leave the tensor cores for an fp32 sum after each 128."""
    return problem.dtype.itemsize == 1 and (problem.option("by_block") or not problem.option("fast_accum"))


def _menu(problem: Problem, machine: Machine) -> tuple[Tile, ...]:
    itemsize, hardware = problem.dtype.itemsize, machine.hardware
    if hardware.arch == "cpu":
        return (Tile(64, 64, 64),)
    if itemsize == 4:
        return (Tile(128, 128, 32) if problem.option("precision") == "tf32" else Tile(64, 64, 32),)
    if not holds_large_tiles(machine):
        menu = _PLAIN_MENU[hardware.shared_memory < _ROOM_FOR_A_WIDE_TILE or is_promoted(problem) :]
    elif is_promoted(problem):
        return _PROMOTED_MENU
    else:
        menu = _MENU
    return tuple(tile._replace(k=min(tile.k * 2 // itemsize, 256)) for tile in menu)


def first_block(width: int, promoted: bool = False) -> int:
    """A tile is this power of two wide, and then perhaps a smaller or equal one.

    Promoted sums of fp8 take registers for one block's product, and a block has one scale.
    """
    return min(1 << width.bit_length() - 1, SCALE_GROUP.value if promoted else width)


def has_half_tiles(block_m: int, block_n: int, splits: int) -> bool:
    """Whether the last wave's tiles may be halved, to give more SMs work."""
    return block_m >= 64 and block_n == first_block(block_n) and splits == 1


def _flops(problem: Problem, machine: Machine) -> float:
    slowdown = 0.5 if problem.dtype.itemsize == 1 else _FP32_SLOWDOWN.get(problem.option("precision"), 1)
    return _SM_FLOPS.get(machine.hardware.arch, _OTHER_SM_FLOPS) / slowdown


def _with_memory(busy: float, problem: Problem, shape: GemmShape, machine: Machine) -> float:
    """The longer of the SMs' time and the memory's, and more where the two are close."""
    segments, m, n, k = shape
    reading = (segments * m * (k + n) + k * n) * problem.dtype.itemsize / machine.speeds.memory
    return math.sqrt(math.hypot(busy**2, reading**2))


def gemm_seconds(
    problem: Problem, shape: GemmShape, tile: Tile, splits: int, sms: int, machine: Machine
) -> float:
    segments, m, n, k = shape
    itemsize, stored = problem.outputs[0].dtype.itemsize, min(tile.m, m) * tile.n
    flops = _flops(problem, machine) * tile.speed
    multiplying = 2 * tile.m * tile.n * cdiv(cdiv(k, tile.k), splits) * tile.k / flops
    unit = _UNIT_SECONDS + multiplying + stored * itemsize / splits / _SM_BYTES
    waves, last_wave = divmod(segments * cdiv(m, tile.m) * cdiv(n, tile.n) * splits, sms)
    is_halved = has_half_tiles(tile.m, tile.n, splits) and 2 * last_wave <= sms
    busy = unit * (waves + (last_wave > 0) * (tile.half if is_halved else 1))
    exchanged = 2 * stored * 4 * (1 - 1 / splits)
    adding = _MEETING_SECONDS + splits * _SECONDS_PER_SPLIT + exchanged / _SM_BYTES if splits > 1 else 0
    return _with_memory(busy, problem, shape, machine) + adding


def least_seconds(problem: Problem, shape: GemmShape, sms: int, machine: Machine) -> float:
    """With the work spread evenly over the SMs."""
    return _with_memory(2 * math.prod(shape) / (sms * _flops(problem, machine)), problem, shape, machine)


def tile_of(block_m: int, block_n: int, block_k: int, problem: Problem, machine: Machine) -> Tile:
    """A tile that is not on the menu is taken to be as fast as the nearest in size."""
    nearest = min(_menu(problem, machine), key=lambda tile: abs(tile.m - block_m) + abs(tile.n - block_n))
    if problem.dtype.itemsize == 1:  # the tensor cores' least, and a block's most
        block_k = max(min(block_k, SCALE_GROUP.value) if problem.option("by_block") else block_k, 32)
    warps = nearest.warps if nearest[:2] == (block_m, block_n) else 0
    return nearest._replace(m=block_m, n=block_n, k=block_k, warps=warps)


def choose_tile(
    problem: Problem, algorithm: Algorithm, shape: GemmShape, config: Config, sms: int, machine: Machine
) -> tuple[Tile, int]:
    def splits_of(tile: Tile) -> Sequence[int]:
        tiles = max(1, shape.segments * cdiv(shape.m, tile.m) * cdiv(shape.n, tile.n))
        if not algorithm.splits_k or config.batch_invariant or tiles > MAX_SPLIT_TILES:
            return [1]
        if machine.hardware.arch == "cpu":
            return [min(config.split_k or 1, _MOST_ASKED_SPLITS)]
        if config.split_k:  # they must be resident together, with room left for a collective
            return [min(config.split_k, _MOST_ASKED_SPLITS, sms, cdiv(machine.hardware.sms, 2))]
        return range(1, max(1, min(sms // tiles, _MOST_SPLITS, shape.k // tile.k)) + 1)

    def as_asked(tile: Tile) -> Tile:
        width = config.block_n or tile.n
        if not algorithm.any_width or (is_promoted(problem) and algorithm.placement in _BESIDE_A_COLLECTIVE):
            width = first_block(width, is_promoted(problem))
        return tile_of(config.block_m or tile.m, width, config.block_k or tile.k, problem, machine)

    menu = _menu(problem, machine)
    if machine.hardware.arch != "sm_90" and algorithm.placement is not Placement.IN_TURN:
        menu = tuple(tile for tile in menu if tile.n <= 128)  # wider ones leave no registers for signals
    tallest = max(4 * shape.m - 1, min(tile.m for tile in menu))  # padding takes room from the stages of `b`
    tiles = dict.fromkeys(as_asked(tile) for tile in menu if config.block_m or tile.m <= tallest)
    candidates = [(tile, splits) for tile in tiles for splits in splits_of(tile)]
    return min(candidates, key=lambda both: gemm_seconds(problem, shape, both[0], both[1], sms, machine))
