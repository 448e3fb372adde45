"""The GEMM's tile, and how often to split K: whichever of a small menu a model of one SM finds fastest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewire.language import layout
from tilewire.ops.config import Config
from tilewire.ops.op import Algorithm, GemmShape, Machine, Problem, cdiv

MAX_SPLIT_TILES: int = layout.MAX_SPLIT_TILES.value

# Dense 16-bit FLOP/s of one SM. Hopper's is measured; the others are three quarters of the data sheet's.
_SM_FLOPS = {"sm_80": 2.2e12, "sm_90": 6.7e12, "sm_100": 1.1e13, "gfx942": 3.2e12, "gfx950": 7e12}
_OTHER_SM_FLOPS = 1e12
_FP32_SLOWDOWN = {"tf32": 2, "ieee": 16}
_SM_BYTES = 3.6e10  # a second, that an epilogue stores or loads
_UNIT_SECONDS = 3e-7  # between two tiles
_SPLIT_SECONDS = 2e-6  # for the round trips of the partial sums and their counter
_MOST_SPLITS = 6
_LARGE_SHARED_MEMORY = 200 << 10


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    speed: float = 1  # of the tensor cores, against the best tile's
    half: float = 0.5  # the time that half its columns take


# Measured on H100 and H200. A small tile is slow as it does little between two waits for its loads.
_MENU = (
    Tile(128, 256, 64, 1, 0.55),
    Tile(256, 128, 64, 0.92, 0.7),
    Tile(128, 192, 64, 0.89),
    Tile(128, 160, 64, 0.84),
    Tile(128, 128, 64, 0.87, 0.68),
    Tile(64, 256, 64, 0.92, 0.71),
    Tile(64, 192, 64, 0.81),
    Tile(64, 128, 128, 0.83, 0.9),
    Tile(64, 64, 128, 0.61, 0.9),
    Tile(32, 64, 256, 0.42),
    Tile(16, 128, 128, 0.28),
    Tile(16, 64, 256, 0.29),
)


def holds_large_tiles(machine: Machine) -> bool:
    """sm_120 has Hopper's instructions, but in its 99 KiB they would get one stage, and so no pipeline."""
    return machine.hardware.supports_pdl and machine.hardware.shared_memory >= _LARGE_SHARED_MEMORY


def _menu(problem: Problem, machine: Machine) -> tuple[Tile, ...]:
    if machine.hardware.arch == "cpu":
        return (Tile(64, 64, 64),)
    if problem.dtype.itemsize == 4:
        return (Tile(128, 128, 32) if problem.option("precision") == "tf32" else Tile(64, 64, 32),)
    return _MENU if holds_large_tiles(machine) else (Tile(128, 128, 64), Tile(64, 128, 64, 0.7))


def first_block(width: int) -> int:
    """A tile is this power of two wide, and then perhaps a smaller one."""
    return 1 << width.bit_length() - 1


def has_half_tiles(block_m: int, block_n: int, splits: int) -> bool:
    """Whether the last wave's tiles may be halved, to give more SMs work."""
    return block_m >= 64 and block_n == first_block(block_n) and splits == 1


def _flops(problem: Problem, machine: Machine) -> float:
    return _SM_FLOPS.get(machine.hardware.arch, _OTHER_SM_FLOPS) / _FP32_SLOWDOWN.get(
        problem.option("precision"), 1
    )


def _with_memory(busy: float, problem: Problem, shape: GemmShape, machine: Machine) -> float:
    """The longer of the SMs' time and the memory's, and more where the two are close."""
    segments, m, n, k = shape
    reading = (segments * m * (k + n) + k * n) * problem.dtype.itemsize / machine.speeds.memory
    return math.sqrt(math.hypot(busy**2, reading**2))


def gemm_seconds(
    problem: Problem, shape: GemmShape, tile: Tile, splits: int, sms: int, machine: Machine
) -> float:
    segments, m, n, k = shape
    itemsize, stored = problem.dtype.itemsize, min(tile.m, m) * tile.n
    flops = _flops(problem, machine) * tile.speed
    multiplying = 2 * tile.m * tile.n * cdiv(cdiv(k, tile.k), splits) * tile.k / flops
    unit = _UNIT_SECONDS + multiplying + stored * (itemsize if splits == 1 else 4) / _SM_BYTES
    waves, last_wave = divmod(segments * cdiv(m, tile.m) * cdiv(n, tile.n) * splits, sms)
    is_halved = has_half_tiles(tile.m, tile.n, splits) and 2 * last_wave <= sms
    busy = unit * (waves + (last_wave > 0) * (tile.half if is_halved else 1))
    adding = _SPLIT_SECONDS + splits * stored * 4 / _SM_BYTES if splits > 1 else 0
    return _with_memory(busy, problem, shape, machine) + adding


def least_seconds(problem: Problem, shape: GemmShape, sms: int, machine: Machine) -> float:
    """With the work spread evenly over the SMs."""
    return _with_memory(2 * math.prod(shape) / (sms * _flops(problem, machine)), problem, shape, machine)


def tile_of(block_m: int, block_n: int, block_k: int, problem: Problem, machine: Machine) -> Tile:
    """A tile that is not on the menu is taken to be as fast as the nearest in size."""
    nearest = min(_menu(problem, machine), key=lambda tile: abs(tile.m - block_m) + abs(tile.n - block_n))
    return nearest._replace(m=block_m, n=block_n, k=block_k)


def choose_tile(
    problem: Problem, algorithm: Algorithm, shape: GemmShape, config: Config, sms: int, machine: Machine
) -> tuple[Tile, int]:
    def splits_of(tile: Tile) -> Sequence[int]:
        tiles = max(1, shape.segments * cdiv(shape.m, tile.m) * cdiv(shape.n, tile.n))
        if not algorithm.splits_k or config.batch_invariant or tiles > MAX_SPLIT_TILES:
            return [1]
        if config.split_k or machine.hardware.arch == "cpu":
            return [config.split_k or 1]
        return range(1, max(1, min(sms // tiles, _MOST_SPLITS, shape.k // tile.k)) + 1)

    tiles = [
        tile_of(
            config.block_m or tile.m, config.block_n or tile.n, config.block_k or tile.k, problem, machine
        )
        for tile in _menu(problem, machine)
        if algorithm.any_width or tile.n == first_block(tile.n)
    ]
    candidates = [(tile, splits) for tile in tiles for splits in splits_of(tile)]
    return min(candidates, key=lambda both: gemm_seconds(problem, shape, both[0], both[1], sms, machine))
