"""What users call: dispatch and combine."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewire.ops import core
from tilewire.ops.config import Config
from tilewire.ops.experts import combine as combining
from tilewire.ops.experts import dispatch as dispatching
from tilewire.ops.experts import nodes, route
from tilewire.ops.op import cdiv
from tilewire.ops.tuning.buckets import bucket
from tilewire.runtime import World, one_of, require_world, whole_number


class Route(NamedTuple):
    """Where `dispatch` sent each slot, for `combine`.

    Attributes:
        offsets: for each of this rank's experts, the row at which its rows and their padding end, in int32.
            `torch._grouped_mm` takes it as `offs`.
        counts: each expert's rows without the padding.
        scale: the scale of each row, if `dispatch` was given the tokens'.
    """

    owners: Tensor
    places: Tensor
    offsets: Tensor
    counts: Tensor
    rows: int
    ids: Tensor | None = None  # across machines, where `owners` are those of the ranks that we stand in for
    scale: Tensor | None = None


def require_tensors(operation: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor; got {type(tensor)}")


def require_tokens(operation: str, x: Tensor, ids: Tensor, world: World, max_tokens: int | None) -> None:
    require_world(world)
    if x.ndim != 2 or ids.ndim != 2 or len(x) != len(ids):
        raise ValueError(
            f"{operation}: x must be (T, H) and ids (T, k); got {tuple(x.shape)} and {tuple(ids.shape)}"
        )
    if max_tokens is not None:
        whole_number(f"{operation}: max_tokens", max_tokens, 1)


def _never_compiled(function: Callable[..., int]) -> Callable[..., int]:
    """`torch.compiler.disable`, for a program that has the compiler. Importing that takes seconds."""
    disabled = torch._disable_dynamo(function)
    return lambda *args: (disabled if "torch._dynamo" in sys.modules else function)(*args)


@_never_compiled
def most_tokens(tokens: int, world: World) -> int:
    """Rounded up, so that a few launch plans serve every count."""
    if world._device.is_capturing():
        raise ValueError(
            "in a CUDA graph, dispatch and moe need max_tokens; without it they wait for the host"
        )
    return bucket(max(1, *world._exchange("dispatch", tokens)))


@_never_compiled
def count_rows(offsets: Tensor, world: World) -> int:
    count = int(offsets[-1])
    world.raise_if_failed()
    return count


def find_route(
    ids: Tensor,
    world: World,
    experts: int,
    capacity: int,
    align: int,
    replicated: bool,
    config: Config | None,
) -> Route:
    """Within this rank's node, with as many `rows` as the most skewed routing could need."""
    count = nodes.count(world)
    options = (experts, capacity, align, replicated, world.rank // world.node.size if count > 1 else 0, count)
    owners, places, offsets, counts = core.dispatch(
        route.OP, world.node, (ids,), options, None, "auto", config
    )
    return Route(
        owners, places, offsets, counts, cdiv(places.numel() + len(offsets) * (align - 1), align) * align
    )


def send(
    x: Tensor, route: Route, world: World, zeros: int, out: Tensor | None, algorithm: str, config: Any
) -> Tensor:
    outs = None if out is None else (out,)
    rows: Tensor = core.dispatch(
        dispatching.OP, world.node, (x, *route[:4]), (route.rows, zeros), outs, algorithm, config
    )
    return rows


def bring_back(
    rows: Tensor,
    weights: Tensor | None,
    route: Route,
    world: World,
    out: Tensor | None,
    algorithm: str,
    config: Any,
) -> Tensor:
    outs = None if out is None else (out,)
    y: Tensor = core.dispatch(
        combining.OP, world.node, (rows, weights, *route[:4]), (), outs, algorithm, config
    )
    return y


def delivered(operation: str, result: Tensor, out: Tensor | None) -> Tensor:
    """`out=`, for a result that no kernel could write there."""
    if out is None:
        return result
    core.require_out(operation, out, result, result.device)
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{operation}: out= does not support automatic differentiation; leave it out")
    return out.copy_(result)


def across_nodes(
    rows: Tensor, weights: Tensor, route: Route, ids: Tensor, world: World, algorithm: str, config: Any
) -> Tensor:
    """Each slot comes home as a token of its own, with zeros from the other nodes, so nothing is rounded."""
    apart = route._replace(owners=route.owners.view(-1, 1), places=route.places.flatten(1)[..., None])
    slots = nodes.add_up(bring_back(rows, None, apart, world, None, algorithm, config), ids.numel(), world)
    factors, total = torch.where(ids >= 0, weights, 0).float(), rows.new_zeros((), dtype=torch.float32)
    for slot, terms in enumerate(slots.view(*ids.shape, rows.shape[1]).unbind(1)):
        total = total + factors[:, slot, None] * terms
    return total.to(rows.dtype)


def dispatch(
    x: Tensor,
    ids: Tensor,
    world: World,
    *,
    experts: int,
    max_tokens: int | None = None,
    align: int = 1,
    scale: Tensor | None = None,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> tuple[Tensor, Route]:
    """Send each token to its experts' ranks. Returns the rows for this rank's experts, and the `Route`.

    `x` is (T, H), of any type, and T may differ between ranks. `ids` is (T, k), and -1 skips a slot. Rank r
    holds the r-th run of `experts` / W experts. The rows are in order of expert, source rank, token and slot,
    and each expert's are padded with zeros to a multiple of `align`.

    Without `max_tokens`, the host waits to learn the number of rows. With it, nothing waits: there are as
    many rows as the most skewed routing could need, and those after the last expert's are zero. `scale` has a
    row for each token, as `quantize` gives it, and `route.scale` then has one for each row. The algorithms
    are "one_shot" and, for a few tokens, "low_latency".
    """
    require_tensors("dispatch", x=x, ids=ids, **({} if scale is None else {"scale": scale}))
    require_tokens("dispatch", x, ids, world, max_tokens)
    experts, align = whole_number("dispatch: experts", experts, 1), whole_number("dispatch: align", align, 1)
    if scale is not None and (scale.ndim != 2 or len(scale) != len(x)):
        raise ValueError(
            f"dispatch: scale must be ({len(x)}, groups), a row for each token; got {tuple(scale.shape)}"
        )
    one_of("dispatch: algorithm", algorithm, ("auto", *dispatching.OP.algorithms))
    capacity, count = max_tokens or most_tokens(len(x), world), nodes.count(world)
    if count == 1:
        routed = find_route(ids, world, experts, capacity, align, False, config)
    else:
        routed = find_route(
            nodes.gather(ids, capacity, world, -1), world, experts, count * capacity, align, False, config
        )
        routed = routed._replace(
            places=nodes.in_rank_order(routed.places, routed.offsets, count), ids=ids.clone()
        )
        x, scale = (
            nodes.gather(x, capacity, world),
            None if scale is None else nodes.gather(scale, capacity, world),
        )
    if max_tokens is None:
        routed = routed._replace(rows=count_rows(routed.offsets, world))
    zeros = dispatching.ZERO_UNUSED | (dispatching.ZERO_PADDING if align > 1 else 0)
    if scale is not None:
        routed = routed._replace(scale=send(scale, routed, world, zeros, None, "auto", config))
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
    in slot order, so it depends on neither the number of ranks nor the other tokens. The algorithms are
    "one_shot" and, for a few tokens, "low_latency".
    """
    require_tensors("combine", rows=rows, weights=weights)
    if not isinstance(route, Route):
        raise TypeError(f"combine: route must be the one that tw.dispatch returned; got {type(route)}")
    if rows.ndim != 2 or len(rows) != route.rows:
        raise ValueError(
            f"combine: rows must be ({route.rows}, H), as dispatch gave them; got {tuple(rows.shape)}"
        )
    require_world(world)
    if len(route.places) != world.node.size or (route.ids is None) != (nodes.count(world) == 1):
        raise ValueError("combine: route was made in another world; give combine the one that dispatch had")
    one_of("combine: algorithm", algorithm, ("auto", *combining.OP.algorithms))
    if route.ids is None:
        return bring_back(rows, weights, route, world, out, algorithm, config)
    combining.require_weights(weights, route.ids)
    return delivered("combine", across_nodes(rows, weights, route, route.ids, world, algorithm, config), out)
