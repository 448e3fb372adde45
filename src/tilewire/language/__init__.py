"""What a kernel calls: remote memory, signals, tiles and spans."""

from tilewire.language._memory import epoch, get, put, rank, remote, size
from tilewire.language._signals import barrier, signal, wait
from tilewire.language._spans import span_begin, span_end
from tilewire.language._tiles import gemm_tile, tile_coords

__all__ = [
    "barrier",
    "epoch",
    "gemm_tile",
    "get",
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
