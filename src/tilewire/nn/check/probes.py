"""The numbers of a rehearsal: those that stand in for a layer's output, and how two passes' are compared."""

from typing import Any

import torch
from torch import Tensor

from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.embedding import ParallelEmbedding
from tilewire.nn.layers.experts import ParallelExperts
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.linear import ParallelLinear
from tilewire.ops.core import autocast


def probe(layer: ParallelLayer, x: Tensor, seed: int) -> Tensor:
    """In place of the whole layer's output. Its scale grows along the features, so shards are unlike."""
    if isinstance(layer, ParallelExperts):
        return _numbers(x.shape, x.dtype, x.device, seed)
    with torch.no_grad():
        like = meshes.local(layer._parameters["weight"]).new_empty(0)  # type: ignore[arg-type]
    if isinstance(layer, ParallelLinear) and layer._fp8:
        like = x.new_empty(0)
    if isinstance(layer, ParallelEmbedding):
        shape, dtype = (*x.shape, layer.embedding_dim), like.dtype
    else:
        shape, dtype = (*x.shape[:-1], layer.out_features), autocast(like).dtype
    return _numbers(shape, dtype, x.device, seed)


def _numbers(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    numbers = torch.randn(
        shape, generator=torch.Generator(device).manual_seed(seed), dtype=dtype, device=device
    )
    return numbers.mul_(torch.linspace(0.5, 1.5, shape[-1], dtype=dtype, device=device))


def sketch(x: Tensor) -> Tensor:
    """A few random sums of each token's features, which take far less memory than they do."""
    x = torch.atleast_1d(x.detach())
    weights = torch.randn(x.shape[-1], 4, generator=torch.Generator(x.device).manual_seed(0), device=x.device)
    with torch.autocast(x.device.type, enabled=False):
        return (x.float().nan_to_num(0, 0, 0) @ weights).to(
            x.dtype if x.is_floating_point() else torch.float32
        )


def is_close(got: Tensor, wanted: Any) -> bool:
    """Kernels may round differently for another number of heads. A fault changes the numbers outright."""
    tolerance = 3e-2 if got.element_size() < 4 else 3e-3
    got, wanted = got.double(), wanted.double()
    return got.shape == wanted.shape and bool((got - wanted).norm() <= tolerance * wanted.norm())
