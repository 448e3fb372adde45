"""What a kernel calls: remote memory, signals, tiles and spans."""

from tilewire.language.epochs import epoch, launch_count
from tilewire.language.memory import get, put, rank, remote, size
from tilewire.language.signals import barrier, signal, wait
from tilewire.language.spans import span_begin, span_end
from tilewire.language.tiles import gemm_tile, tile_coords

__all__ = [
    "barrier",
    "epoch",
    "gemm_tile",
    "get",
    "launch_count",
    "put",
    "rank",
    "remote",
    "signal",
    "size",
    "span_begin",
    "span_end",
    "tile_coords",
    "wait",
]
