"""Cutting a run of elements into ranges."""

from collections.abc import Iterator
from itertools import pairwise

from tilewire.kernels.gemm.schedule import TileSchedule
from tilewire.ops.op import cdiv

Range = tuple[int, int]


def ranges(length: int, step: int) -> list[Range]:
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def aligned_ranges(rows: int, most: int) -> list[Range]:
    """Each starts at a multiple of 16 rows if it can, so that all are aligned and share their kernels."""
    return ranges(rows, most if rows <= most else most // 16 * 16 or most)


def even_ranges(length: int, chunks: int, multiple: int = 1) -> list[Range]:
    return ranges(length, cdiv(length, chunks * multiple) * multiple)


def wave_ranges(length: int, chunks: int, multiple: int, producer: TileSchedule | None) -> list[Range]:
    """Up to `chunks` ranges of a GEMM's product, each complete as a wave of its tiles ends.

    A range that reached into the next wave would hold the link idle until that had ended too.
    """
    if producer is None:
        return even_ranges(length, chunks, multiple)
    units_in_group = producer.group_m * producer.tiles_n * producer.splits
    waves = cdiv(producer.tiles_m * producer.tiles_n * producer.splits, producer.programs)
    stops = {0, length}
    for chunk in range(1, chunks):
        groups = max(1, chunk * waves // chunks) * producer.programs // units_in_group
        elements = groups * producer.group_m * producer.block_m * producer.n
        stops.add(min(elements // multiple * multiple, length))
    return list(pairwise(sorted(stops)))


def rectangles(start: int, stop: int, width: int) -> Iterator[tuple[slice, slice, int]]:
    """A range of a row-major matrix as at most three blocks: their rows, columns and first element."""
    while start < stop:
        row, column = divmod(start, width)
        rows = max(1, (stop - start) // width) if column == 0 else 1
        columns = min(width - column, stop - start)
        yield slice(row, row + rows), slice(column, column + columns), start
        start += rows * columns
