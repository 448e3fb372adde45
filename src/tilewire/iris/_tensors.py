"""What `ccl` and `ops` share: checking Iris's 2-D shapes, and its way of scattering a result by tiles."""

import torch

from tilewire.runtime import World


def matrix_shape(operation: str, name: str, tensor: torch.Tensor) -> tuple[int, int]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{operation}: {name} must be a tensor; got {type(tensor)}")
    if tensor.ndim != 2:
        raise ValueError(f"{operation}: {name} must have two dimensions; got {tuple(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def require_shape(operation: str, name: str, tensor: torch.Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{operation}: {name} must have shape {shape}; got {tuple(tensor.shape)}")


def write_own_tiles(
    out: torch.Tensor,
    whole: torch.Tensor,
    world: World,
    block: tuple[int, int],
    group_m: int,
    interleaved: bool,
) -> None:
    """Copy this rank's tiles of `whole` into `out`.

    Tiles are numbered as by `tw.tile_coords`, and dealt to the ranks in turn or in consecutive runs.
    """
    rows, columns = (
        torch.arange(length, device=out.device) // size for length, size in zip(out.shape, block, strict=True)
    )
    tiles_m, tiles_n = (-(-length // size) for length, size in zip(out.shape, block, strict=True))
    row, column = torch.arange(tiles_m, device=out.device)[:, None], torch.arange(tiles_n, device=out.device)
    top = row - row % group_m
    tile = top * tiles_n + column * (tiles_m - top).clamp(max=group_m) + row - top
    owner = tile % world.size if interleaved else tile // -(-tile.numel() // world.size)
    torch.where((owner == world.rank)[rows][:, columns], whole, out.detach(), out=out.detach())
