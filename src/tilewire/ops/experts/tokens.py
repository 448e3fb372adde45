"""What users call: dispatch and combine."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewire.ops import core
from tilewire.ops.config import Config
from tilewire.ops.experts import exchange, route
from tilewire.ops.op import cdiv
from tilewire.ops.tuning.buckets import bucket
from tilewire.runtime import World, one_of, require_world, whole_number


class Route(NamedTuple):
    """Where `dispatch` sent each slot, for `combine`.

    Attributes:
        offsets: for each of this rank's experts, the row at which its rows and their padding end, in int32.
            `torch._grouped_mm` takes it as `offs`.
        counts: each expert's rows without the padding.
    """

    used: Tensor
    places: Tensor
    offsets: Tensor
    counts: Tensor
    rows: int


def require_tensors(operation: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor; got {type(tensor)}")


def require_tokens(operation: str, x: Tensor, ids: Tensor, world: World, max_tokens: int | None) -> None:
    require_world(world)
    if world.node is not world:
        raise ValueError(f"{operation} works within one machine; give it world.node")
    if x.ndim != 2 or ids.ndim != 2 or len(x) != len(ids):
        raise ValueError(
            f"{operation}: x must be (T, H) and ids (T, k); got {tuple(x.shape)} and {tuple(ids.shape)}"
        )
    if max_tokens is not None:
        whole_number(f"{operation}: max_tokens", max_tokens, 1)


@torch.compiler.disable
def most_tokens(tokens: int, world: World) -> int:
    """Rounded up, so that a few launch plans serve every count."""
    if world._device.is_capturing():
        raise ValueError(
            "in a CUDA graph, dispatch and moe need max_tokens; without it they wait for the host"
        )
    return bucket(max(1, *world._exchange("dispatch", tokens)))


@torch.compiler.disable
def _count_rows(offsets: Tensor, world: World) -> int:
    count = int(offsets[-1])
    world.raise_if_failed()
    return count


def find_route(
    ids: Tensor,
    world: World,
    all_experts: int,
    capacity: int,
    align: int,
    is_static: bool,
    config: Config | None,
) -> Route:
    used, places, offsets, counts = route.place_slots(ids, world, all_experts, capacity, align, config)
    most = cdiv(places.numel() + len(offsets) * (align - 1), align) * align
    return Route(used, places, offsets, counts, most if is_static else _count_rows(offsets, world))


def send(
    x: Tensor, route: Route, world: World, zeros: int, out: Tensor | None, algorithm: str, config: Any
) -> Tensor:
    outs = None if out is None else (out,)
    rows: Tensor = core.dispatch(
        exchange.DISPATCH, world, (x, *route[:4]), (route.rows, zeros), outs, algorithm, config
    )
    return rows


def dispatch(
    x: Tensor,
    ids: Tensor,
    world: World,
    *,
    experts: int,
    max_tokens: int | None = None,
    align: int = 1,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> tuple[Tensor, Route]:
    """Send each token to its experts' ranks. Returns the rows for this rank's experts, and the `Route`.

    `x` is (T, H), of any type, and T may differ between ranks. `ids` is (T, k), and -1 skips a slot. Rank r
    holds the r-th run of `experts` / W experts. The rows are in order of expert, source rank, token and slot,
    and each expert's are padded with zeros to a multiple of `align`.

    Without `max_tokens`, the host waits to learn the number of rows. With it, nothing waits: there are as
    many rows as the most skewed routing could need, and those after the last expert's are zero. The algorithm
    is "one_shot".
    """
    require_tensors("dispatch", x=x, ids=ids)
    require_tokens("dispatch", x, ids, world, max_tokens)
    one_of("dispatch: algorithm", algorithm, ("auto", *exchange.DISPATCH.algorithms))
    capacity = max_tokens or most_tokens(len(x), world)
    routed = find_route(ids, world, experts, capacity, align, max_tokens is not None, config)
    zeros = exchange.ZERO_UNUSED | (exchange.ZERO_PADDING if align > 1 else 0)
    return send(x, routed, world, zeros, out, algorithm, config), routed


def combine(
    rows: Tensor,
    weights: Tensor,
    route: Route,
    world: World,
    *,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Tensor:
    """Bring the experts' results back: each of this rank's T tokens gets the weighted sum of its slots' rows.

    `rows` has a row, of any width, for each that `dispatch` gave. `weights` is (T, k). The sum is in fp32 and
    in slot order, so it depends on neither the number of ranks nor the other tokens. The algorithm is
    "one_shot".
    """
    require_tensors("combine", rows=rows, weights=weights)
    if not isinstance(route, Route):
        raise TypeError(f"combine: route must be the one that tw.dispatch returned; got {type(route)}")
    if rows.ndim != 2 or len(rows) != route.rows:
        raise ValueError(
            f"combine: rows must be ({route.rows}, H), as dispatch gave them; got {tuple(rows.shape)}"
        )
    outs = None if out is None else (out,)
    y: Tensor = core.dispatch(
        exchange.COMBINE, world, (rows, weights, *route[:4]), (), outs, algorithm, config
    )
    return y
