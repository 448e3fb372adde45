"""Adding up a tile whose K is split among several programs.

Each leaves in memory what the others need of its part, and adds theirs to one band of its own rows. So
they share the work, and the order of a sum does not depend on timing. They are neighbours in the grid and
start together, so their wait for each other is short, and needs no more SMs at once than there are splits.
"""

import triton
import triton.language as tl

from tilewire.kernels.gemm.schedule import Unit
from tilewire.language import layout
from tilewire.language.blocks import cut_block
from tilewire.language.memory import word
from tilewire.language.signals import reached

# A tile's splits add this much to its counter in all, so the counter only grows and is never cleared.
_ALL_ARRIVED = tl.constexpr(256)


@triton.constexpr_function
def band_rows(block_m: int, splits: int) -> int:
    """Blocks are powers of two, so a few splits may get no band."""
    return max(block_m >> splits.bit_length() - 1, 1)


@triton.jit
def _band_at(part, top, like, height):
    rows = top + tl.arange(0, like.shape[0])[:, None]
    return part + rows * like.shape[1] + tl.arange(0, like.shape[1])[None, :], rows < height


@triton.jit
def _meet(call, tile, split, needs_the_others, SPLITS: tl.constexpr):
    counter = word(call.peers, layout.SPLITS_DONE) + tile
    share = tl.where(split == 0, _ALL_ARRIVED - SPLITS + 1, 1).to(tl.int64)
    tl.debug_barrier()
    before = tl.atomic_add(counter, share, sem="release", scope="gpu")
    return reached(counter, (before // _ALL_ARRIVED + 1) * _ALL_ARRIVED, needs_the_others, call.peers, "gpu")


@triton.jit
def sum_splits(call, schedule, partials, totals, unit, SPEC):
    """This unit's band of the tile: its sums, its place, whether it has any rows, and whether all is well."""
    SPLITS: tl.constexpr = SPEC.splits
    SIZE: tl.constexpr = SPEC.block_m * SPEC.block_n
    BAND: tl.constexpr = band_rows(SPEC.block_m, SPLITS)
    FIRST_BLOCK: tl.constexpr = SPEC.block_m * totals[0].shape[1]
    split, parts = unit.index % SPLITS, partials + tl.cast(unit.tile, tl.int64) * (SPLITS * SIZE)
    top, height = split * BAND, tl.minimum(schedule.m - unit.row, SPEC.block_m)
    kept = ()
    for i in tl.static_range(len(totals)):
        bands = cut_block(totals[i], 0, BAND)
        own = bands[0]
        for band in tl.static_range(len(bands)):
            at, mask = _band_at(parts + split * SIZE + i * FIRST_BLOCK, band * BAND, own, height)
            tl.store(at, bands[band], mask & (band != split))
            own = tl.where(band == split, bands[band], own)
        kept += (own,)
    ok, sums = _meet(call, unit.tile, split, top < height, SPLITS), ()
    for i in tl.static_range(len(totals)):
        at, mask = _band_at(parts + i * FIRST_BLOCK, top, kept[i], height)
        total = kept[i]  # type: ignore[var-annotated]
        for distance in tl.static_range(1, SPLITS):
            total += tl.load(at + (split + distance) % SPLITS * SIZE, mask, 0, cache_modifier=".cg")
        sums += (total,)
    return sums, Unit(unit.index, unit.tile, unit.segment, unit.row + top, unit.column), top < height, ok
