"""What users call: dispatch, combine, and a whole mixture-of-experts layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.ops import core
from tilewire.ops.config import Config, require_config
from tilewire.ops.experts import exchange, grouped_gemm, route
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.ops.op import Machine, cdiv
from tilewire.ops.tuning.buckets import bucket
from tilewire.ops.tuning.cost_model import is_competitive
from tilewire.runtime import World, one_of, require_world, whole_number

_BATCH_INVARIANT_TILE_ROWS = 64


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


def _require_tensors(operation: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor; got {type(tensor)}")


def _require_tokens(operation: str, x: Tensor, ids: Tensor, world: World, max_tokens: int | None) -> None:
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
def _most_tokens(tokens: int, world: World) -> int:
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


def _route(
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


def _send(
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
    _require_tensors("dispatch", x=x, ids=ids)
    _require_tokens("dispatch", x, ids, world, max_tokens)
    one_of("dispatch: algorithm", algorithm, ("auto", *exchange.DISPATCH.algorithms))
    capacity = max_tokens or _most_tokens(len(x), world)
    routed = _route(ids, world, experts, capacity, align, max_tokens is not None, config)
    zeros = exchange.ZERO_UNUSED | (exchange.ZERO_PADDING if align > 1 else 0)
    return _send(x, routed, world, zeros, out, algorithm, config), routed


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
    _require_tensors("combine", rows=rows, weights=weights)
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


def _require_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> None:
    one_of("moe: activation", activation, tuple(grouped_gemm.ACTIVATIONS))
    core.require_dtype("moe", "x", x, core.FLOATS)
    for name, weight in (("gate_up", gate_up), ("down", down)):
        core.require_dtype("moe", name, weight, (x.dtype,))
    if (
        down.ndim != 3
        or down.shape[1] != x.shape[1]
        or gate_up.shape != (len(down), 2 * down.shape[2], x.shape[1])
    ):
        raise ValueError(
            f"moe: with H = {x.shape[1]}, gate_up must be (E/W, 2I, H) and down (E/W, H, I); "
            f"got {tuple(gate_up.shape)} and {tuple(down.shape)}"
        )
    if down.numel() == 0:
        raise ValueError(f"moe: E/W, H and I must each be at least 1; got {tuple(down.shape)}")
    if weights.shape != ids.shape:
        raise ValueError(f"moe: weights must be {tuple(ids.shape)}, like ids; got {tuple(weights.shape)}")


def with_aligned_rows(x: Tensor, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Grouped GEMMs take rows of whole 16-byte units. Zeros change neither a sum nor a gated product."""
    more_h, more_i = (-length % (16 // x.element_size()) for length in down.shape[1:])
    if not more_h and not more_i:
        return x, gate_up, down
    gate_up = pad(gate_up.unflatten(1, (2, -1)), (0, more_h, 0, more_i)).flatten(1, 2)
    return pad(x, (0, more_h)), gate_up, pad(down, (0, more_i, 0, more_h))


def _suits_torch(machine: Machine, dtype: torch.dtype, is_trained: bool, may_wait: bool) -> bool:
    """torch's grouped GEMM makes the host wait, except in bf16 on sm_90 and sm_10x."""
    if not vendor_can_run(machine):
        return False
    if is_trained and dtype == torch.bfloat16:
        return True
    never_waits = dtype == torch.bfloat16 and machine.hardware.arch.startswith("sm_10")
    return not is_competitive(machine) and (may_wait or never_waits)


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    world: World,
    *,
    activation: str = "silu",
    max_tokens: int | None = None,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Tensor:
    """A mixture of experts: `dispatch`, `down(activation(gate(x)) * up(x))` for each row, and `combine`.

    `x` and the result are (T, H); `ids` and `weights` are (T, k). This rank's experts are `gate_up`
    (E/W, 2I, H), gate first, and `down` (E/W, H, I). `activation` is "silu", "gelu", "gelu_tanh" or "relu".
    With `max_tokens` nothing waits for the host.

    The algorithm "sequential" uses our grouped GEMM, with the activation in its epilogue. "unfused" uses
    torch's, and keeps the gate's and the up projection's products for the backward pass.
    """
    _require_tensors("moe", x=x, ids=ids, weights=weights, gate_up=gate_up, down=down)
    if out is None:
        x, gate_up, down = core.autocast(x), core.autocast(gate_up), core.autocast(down)
    _require_tokens("moe", x, ids, world, max_tokens)
    _require_experts(x, ids, weights, gate_up, down, activation)
    require_config("moe", config)
    is_invariant = config is not None and config.batch_invariant
    one_of(
        "moe: algorithm",
        algorithm,
        ("auto", "sequential") if is_invariant else ("auto", "sequential", "unfused"),
    )
    is_trained = torch.is_grad_enabled() and (x.requires_grad or gate_up.requires_grad or down.requires_grad)
    if algorithm == "auto":
        suits_torch = _suits_torch(world._launcher, x.dtype, is_trained, may_wait=max_tokens is None)
        algorithm = "unfused" if suits_torch and not is_invariant else "sequential"

    hidden, capacity = x.shape[1], max_tokens or _most_tokens(len(x), world)
    x, gate_up, down = with_aligned_rows(x, gate_up, down)
    if algorithm == "unfused":
        align = 16 // x.element_size()
    else:
        usual = (
            _BATCH_INVARIANT_TILE_ROWS
            if is_invariant
            else grouped_gemm.tile_rows(capacity * ids.shape[1] / len(down))
        )
        align = config.block_m if config is not None and config.block_m else usual
    routed = _route(ids, world, len(down) * world.size, capacity, align, max_tokens is not None, config)
    if max_tokens is None:
        routed = routed._replace(rows=bucket(max(1, routed.rows // align)) * align)
    # Only a weight's gradient mixes rows, and then only an expert's own.
    rows = _send(x, routed, world, exchange.ZERO_PADDING if is_trained else 0, None, "auto", config)
    for weight, its_activation in ((gate_up, activation), (down, None)):
        if algorithm == "unfused":
            rows = grouped_gemm.by_torch(rows, weight, routed.offsets, its_activation)
        else:
            rows = grouped_gemm.by_our_gemm(
                rows, weight, routed.offsets, its_activation, world, align, config
            )
    return combine(rows[:, :hidden], weights, routed, world, out=out, config=config)
