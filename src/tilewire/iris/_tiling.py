"""Iris's reduce-scatters keep the whole shape, and give each rank some of its tiles."""

from dataclasses import dataclass

import torch

from tilewire.ops.op import cdiv
from tilewire.runtime import World


@dataclass(frozen=True)
class Tiling:
    """Tiles are numbered as by `tw.tile_coords`, and go to the ranks round-robin or in runs."""

    block_m: int
    block_n: int
    group_m: int
    round_robin: bool = False

    def own_rows(self, rows: int, world: World) -> slice | None:
        """This rank's rows, if all ranks own equal ranges of whole rows: then a reduce-scatter serves."""
        if self.round_robin or rows % (world.size * self.group_m * self.block_m):
            return None
        height = rows // world.size
        return slice(world.rank * height, (world.rank + 1) * height)

    def copy_own_tiles(self, out: torch.Tensor, whole: torch.Tensor, world: World) -> None:
        out, (m, n) = out.detach(), out.shape
        tiles_m, tiles_n = cdiv(m, self.block_m), cdiv(n, self.block_n)
        row = torch.arange(tiles_m, device=out.device)[:, None]
        column = torch.arange(tiles_n, device=out.device)
        top = row - row % self.group_m
        tile = top * tiles_n + column * (tiles_m - top).clamp(max=self.group_m) + row - top
        owner = tile % world.size if self.round_robin else tile // cdiv(tile.numel(), world.size)
        own = (owner == world.rank).repeat_interleave(self.block_m, 0).repeat_interleave(self.block_n, 1)
        torch.where(own[:m, :n], whole, out, out=out)
