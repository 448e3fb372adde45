"""A whole mixture-of-experts layer."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.ops import core
from tilewire.ops.collectives.all_reduce import all_reduce
from tilewire.ops.config import Config, require_config
from tilewire.ops.experts import dispatch, fused, grouped_gemm, nodes, tokens
from tilewire.ops.experts.weights import Experts, Projection
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.ops.op import Machine
from tilewire.ops.tuning.buckets import bucket
from tilewire.ops.tuning.cost_model import is_competitive
from tilewire.runtime import World, one_of

_BATCH_INVARIANT_TILE_ROWS = 64
_BYTES_WORTH_A_WAIT = 64 << 20  # of rows for the most skewed routing; less is simply allocated


def _suits_torch(machine: Machine, dtype: torch.dtype, is_trained: bool, may_wait: bool) -> bool:
    """torch's grouped GEMM makes the host wait, except in bf16 on sm_90 and sm_10x."""
    if not vendor_can_run(machine):
        return False
    if is_trained and dtype == torch.bfloat16:
        return True
    never_waits = dtype == torch.bfloat16 and machine.hardware.arch.startswith("sm_10")
    return not is_competitive(machine) and (may_wait or never_waits)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _require_algorithm(algorithm: str, replicated: bool, needs_our_gemm: bool) -> None:
    ours = ("auto", "sequential") if replicated else ("auto", "sequential", "overlapped")
    one_of("moe: algorithm", algorithm, ours if needs_our_gemm else (*ours, "unfused"))


def _tile_rows(mean_rows: float, config: Config) -> int:
    return config.block_m or (
        _BATCH_INVARIANT_TILE_ROWS if config.batch_invariant else grouped_gemm.tile_rows(mean_rows)
    )


def _in_node(
    x: Tensor,
    weights: Tensor,
    experts: Experts,
    route: tokens.Route,
    world: World,
    zeros: int,
    align: int,
    out: Tensor | None,
    algorithm: str,
    config: Config | None,
) -> Tensor:
    first, second, dtype = experts.gate_up, experts.down, x.dtype
    if algorithm == "unfused":
        rows = tokens.send(x, route, world, zeros, None, "auto", config)
        rows = experts.activate(grouped_gemm.by_torch(rows, *first[:2], route.offsets, experts.gate))
        rows = grouped_gemm.by_torch(rows, *second[:2], route.offsets, None)
        return tokens.bring_back(rows, weights, route, world, out, "auto", config)

    x, scale = first.operand(x)
    scale = None if scale is None else tokens.send(scale, route, world, 0, None, "auto", config)
    inputs: tuple[Tensor | None, ...] = (x, *first[:2], *route[:4], scale, first.scale)
    options = (route.rows, zeros, align, experts.gate, dtype)
    rows = core.dispatch(fused.DISPATCH_GEMM, world.node, inputs, options, None, algorithm, config)

    rows, scale = second.operand(experts.activate(rows))
    inputs = (rows, *second[:2], weights, *route[:4], scale, second.scale)
    outs = None if out is None else (out,)
    y: Tensor = core.dispatch(fused.GEMM_COMBINE, world.node, inputs, (align, dtype), outs, algorithm, config)
    return y


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    world: World,
    *,
    activation: str | Callable[[Tensor], Tensor] = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    replicated: bool = False,
    max_tokens: int | None = None,
    out: Tensor | None = None,
    algorithm: str = "auto",
    config: Config | None = None,
) -> Tensor:
    """A mixture of experts: `dispatch`, `down(activation(gate(x)) * up(x))` for each row, and `combine`.

    `x` and the result are (T, H); `ids` and `weights` are (T, k). This rank's experts are `gate_up`
    (E/W, 2I, H), gate first, and `down` (E/W, H, I), with biases of (E/W, 2I) and (E/W, H). `activation` is
    "silu", "gelu", "gelu_tanh" or "relu", or a function from rows of the whole first product to rows of I.
    With `max_tokens` nothing waits for the host.

    Experts in fp8 need `gate_up_scale` and `down_scale`, by blocks of (128, 128), and have no gradients. The
    rows are then quantized in groups of 128 before each GEMM, and travel to their experts in fp8.

    With `replicated`, all ranks give the same `x`, `ids` and `weights`, and get the same result. Only an
    all-reduce then crosses the link, and nothing waits for the host.

    The algorithms "overlapped" and "sequential" use our grouped GEMM, with the activation in its epilogue.
    The first starts on the tokens that have arrived, and sends results as they finish. "unfused" uses torch's
    GEMM, and keeps all products for the backward pass.
    """
    tokens.require_tensors("moe", x=x, ids=ids, weights=weights)
    experts = Experts(
        Projection(gate_up, gate_up_bias, gate_up_scale), Projection(down, down_bias, down_scale), activation
    )
    if out is None:
        x, experts = core.autocast(x), experts.autocast()
    tokens.require_tokens("moe", x, ids, world, max_tokens)
    experts.require_fit(x)
    if weights.shape != ids.shape:
        raise ValueError(f"moe: weights must be {tuple(ids.shape)}, like ids; got {tuple(weights.shape)}")
    require_config("moe", config)
    asked, count = config or Config(), len(down) * world.size
    is_scaled, may_wait = gate_up_scale is not None, max_tokens is None and not replicated
    is_trained = _needs_gradient(x, *experts.gate_up, *experts.down)
    if is_scaled and (is_trained or _needs_gradient(weights)):
        raise RuntimeError("moe: experts in fp8 have no gradients; call it under torch.no_grad()")
    needs_our_gemm = asked.batch_invariant or is_scaled
    _require_algorithm(algorithm, replicated, needs_our_gemm)
    if (
        algorithm == "auto"
        and not needs_our_gemm
        and _suits_torch(world._launcher, x.dtype, is_trained, may_wait)
    ):
        algorithm = "unfused"

    (length, hidden), experts = x.shape, experts.with_aligned_rows()
    if experts.hidden != hidden:
        x = pad(x, (0, experts.hidden - hidden))
    capacity = max(1, length) if replicated else max_tokens or tokens.most_tokens(length, world)
    mean_rows = capacity * ids.shape[1] * (1 if replicated else world.size) / count
    align = 16 // x.element_size() if algorithm == "unfused" else _tile_rows(mean_rows, asked)
    is_gathered = not replicated and world.node is not world
    if replicated:
        x, weights = core.shared(x, world._name), core.shared(weights, world._name)
    elif is_gathered:
        x, weights = nodes.gather(x, capacity, world), nodes.gather(weights, capacity, world)
        ids, capacity = nodes.gather(ids, capacity, world, -1), len(x)

    route = tokens.find_route(ids, world, count, capacity, align, replicated, config)
    if may_wait and route.rows * x.shape[1] * x.element_size() > _BYTES_WORTH_A_WAIT:
        route = route._replace(rows=bucket(max(1, tokens.count_rows(route.offsets, world) // align)) * align)
    zeros = dispatch.ZERO_PADDING if is_trained else 0  # only a weight's gradient mixes an expert's rows
    if not (replicated or is_gathered or x.shape[1] != hidden):
        return _in_node(x, weights, experts, route, world, zeros, align, out, algorithm, config)
    y = _in_node(x, weights, experts, route, world, zeros, align, None, algorithm, config)[:, :hidden]
    if replicated:
        total: Tensor = all_reduce(y, world, out=out, config=config)
        return total
    return tokens.delivered("moe", nodes.add_up(y, length, world) if is_gathered else y.contiguous(), out)
