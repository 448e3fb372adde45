"""The GEMM's tile, and how often to split K: whichever of a small menu a model of one SM finds fastest."""

from typing import NamedTuple

from tilewire.language import layout
from tilewire.ops.config import Config
from tilewire.ops.op import Algorithm, GemmShape, Machine, Problem, cdiv

MAX_SPLIT_TILES: int = layout.MAX_SPLIT_TILES.value

# Dense 16-bit FLOP/s of one SM. Hopper's is measured; the others are three quarters of the data sheet's.
_SM_FLOPS = {"sm_80": 2.2e12, "sm_90": 6.2e12, "sm_100": 1.1e13, "gfx942": 3.2e12, "gfx950": 7e12}
_OTHER_SM_FLOPS = 1e12
_FP32_SLOWDOWN = {"tf32": 2, "ieee": 16}
_SM_BYTES = 6e10  # a second, between one SM and L2
_UNIT_SECONDS = 1e-6  # to fill the pipeline of loads
_SPLIT_SECONDS = 1.5e-6  # for the round trips of the partial sums and their counter
_MOST_SPLITS = 8


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    speed: float = 1  # of the tensor cores, against the best tile's


_MENU = (
    Tile(128, 256, 64),
    Tile(256, 128, 64, 0.92),
    Tile(128, 160, 64, 0.9),
    Tile(128, 128, 64, 0.85),
    Tile(64, 128, 128, 0.7),
    Tile(64, 64, 128, 0.6),
    Tile(16, 64, 256, 0.25),
)


def _menu(problem: Problem, machine: Machine) -> tuple[Tile, ...]:
    if machine.hardware.arch == "cpu":
        return (Tile(64, 64, 64),)
    if problem.dtype.itemsize == 4:
        return (Tile(128, 128, 32) if problem.option("precision") == "tf32" else Tile(64, 64, 32),)
    return _MENU if machine.hardware.supports_pdl else (Tile(128, 128, 64), Tile(64, 128, 64, 0.7))


def first_block(width: int) -> int:
    """A tile is this power of two wide, and then perhaps a smaller one."""
    return 1 << width.bit_length() - 1


def has_half_tiles(block_m: int, block_n: int, splits: int) -> bool:
    """Whether the last wave's tiles may be halved, to give more SMs work."""
    return block_m >= 64 and block_n == first_block(block_n) and splits == 1


def gemm_seconds(
    problem: Problem, shape: GemmShape, tile: Tile, splits: int, sms: int, machine: Machine
) -> float:
    """The slower of the busiest SM and the memory that all share."""
    segments, m, n, k = shape
    itemsize, rows = problem.dtype.itemsize, min(tile.m, m)
    flops = _SM_FLOPS.get(machine.hardware.arch, _OTHER_SM_FLOPS) * tile.speed
    flops /= _FP32_SLOWDOWN.get(problem.option("precision"), 1)
    depth = cdiv(cdiv(k, tile.k), splits) * tile.k
    unit = depth * max(2 * tile.m * tile.n / flops, (rows + tile.n) * itemsize / _SM_BYTES)
    unit += rows * tile.n * (itemsize if splits == 1 else 4) / _SM_BYTES
    units = segments * cdiv(m, tile.m) * cdiv(n, tile.n) * splits
    waves = cdiv(2 * units, sms) / 2 if has_half_tiles(tile.m, tile.n, splits) else cdiv(units, sms)
    reading = (segments * m * (k + n) + k * n) * itemsize / machine.speeds.memory
    adding = _SPLIT_SECONDS + splits * rows * tile.n * 4 / _SM_BYTES if splits > 1 else 0
    return _UNIT_SECONDS + max(waves * unit, reading) + adding


def tile_of(block_m: int, block_n: int, block_k: int, problem: Problem, machine: Machine) -> Tile:
    """A tile that is not on the menu is taken to be as fast as the nearest in size."""
    nearest = min(_menu(problem, machine), key=lambda tile: abs(tile.m - block_m) + abs(tile.n - block_n))
    return Tile(block_m, block_n, block_k, nearest.speed)


def choose_tile(
    problem: Problem, algorithm: Algorithm, shape: GemmShape, config: Config, sms: int, machine: Machine
) -> tuple[Tile, int]:
    def splits_of(tile: Tile) -> set[int]:
        tiles = max(1, shape.segments * cdiv(shape.m, tile.m) * cdiv(shape.n, tile.n))
        if not algorithm.splits_k or config.batch_invariant or tiles > MAX_SPLIT_TILES:
            return {1}
        if config.split_k or machine.hardware.arch == "cpu":
            return {config.split_k or 1}
        return {1, max(1, min(sms // tiles, _MOST_SPLITS, shape.k // tile.k))}

    tiles = [
        tile_of(
            config.block_m or tile.m, config.block_n or tile.n, config.block_k or tile.k, problem, machine
        )
        for tile in _menu(problem, machine)
        if algorithm.any_width or tile.n == first_block(tile.n)
    ]
    candidates = [(tile, splits) for tile in tiles for splits in sorted(splits_of(tile))]
    return min(candidates, key=lambda both: gemm_seconds(problem, shape, both[0], both[1], sms, machine))
