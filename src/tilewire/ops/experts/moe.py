"""A whole mixture-of-experts layer."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.ops import core
from tilewire.ops.collectives.all_reduce import all_reduce
from tilewire.ops.config import Config, require_config
from tilewire.ops.experts import exchange, grouped_gemm, tokens
from tilewire.ops.experts.weights import Experts
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.ops.op import Machine, cdiv
from tilewire.ops.tuning.buckets import bucket
from tilewire.ops.tuning.cost_model import is_competitive
from tilewire.runtime import World, one_of

_BATCH_INVARIANT_TILE_ROWS = 64


def _suits_torch(machine: Machine, dtype: torch.dtype, is_trained: bool, may_wait: bool) -> bool:
    """torch's grouped GEMM makes the host wait, except in bf16 on sm_90 and sm_10x."""
    if not vendor_can_run(machine):
        return False
    if is_trained and dtype == torch.bfloat16:
        return True
    never_waits = dtype == torch.bfloat16 and machine.hardware.arch.startswith("sm_10")
    return not is_competitive(machine) and (may_wait or never_waits)


def _on_own_slots(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: int,
    count: int,
    align: int,
    run: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """The part of each token's sum that `count` experts from `first` on give."""
    hot = ids.flatten() == first + torch.arange(count, device=ids.device)[:, None]
    lengths = (hot.sum(1) + align - 1) // align * align
    offsets, rows = lengths.cumsum(0), cdiv(ids.numel() + count * (align - 1) + 1, align) * align
    is_own = hot.any(0)
    places = torch.where(is_own, (hot * ((offsets - lengths)[:, None] + hot.cumsum(1) - 1)).sum(0), rows - 1)
    slots = torch.where(is_own[:, None], x.repeat_interleave(ids.shape[1], 0), 0)
    results = run(x.new_zeros(rows, x.shape[1]).index_copy(0, places, slots), offsets.int())
    terms = (
        torch.where(is_own[:, None], results[places], 0).float()
        * torch.where(is_own, weights.flatten(), 0)[:, None]
    )
    return torch.sum(terms.view(*ids.shape, results.shape[1]), 1).to(x.dtype)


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

    With `replicated`, all ranks give the same `x`, `ids` and `weights`, and get the same result. Only an
    all-reduce then crosses the link, and nothing waits for the host.

    The algorithm "sequential" uses our grouped GEMM, with the activation in its epilogue. "unfused" uses
    torch's, and keeps the gate's and the up projection's products for the backward pass.
    """
    tokens.require_tensors("moe", x=x, ids=ids, weights=weights)
    experts = Experts(gate_up, down, gate_up_bias, down_bias, activation)
    if out is None:
        x, experts = core.autocast(x), experts.autocast()
    tokens.require_tokens("moe", x, ids, world, max_tokens)
    experts.require_fit(x)
    if weights.shape != ids.shape:
        raise ValueError(f"moe: weights must be {tuple(ids.shape)}, like ids; got {tuple(weights.shape)}")
    require_config("moe", config)
    is_invariant = config is not None and config.batch_invariant
    one_of(
        "moe: algorithm",
        algorithm,
        ("auto", "sequential") if is_invariant else ("auto", "sequential", "unfused"),
    )
    is_trained = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *experts[:4]))
    if algorithm == "auto":
        may_wait = max_tokens is None and not replicated
        suits_torch = _suits_torch(world._launcher, x.dtype, is_trained, may_wait)
        algorithm = "unfused" if suits_torch and not is_invariant else "sequential"

    hidden, count = x.shape[1], len(down)
    capacity = len(x) if replicated else max_tokens or tokens.most_tokens(len(x), world)
    experts = experts.with_aligned_rows()
    if experts.down.shape[1] != hidden:
        x = pad(x, (0, experts.down.shape[1] - hidden))
    if algorithm == "unfused":
        align = 16 // x.element_size()
    else:
        mean_rows = capacity * ids.shape[1] / count / (world.size if replicated else 1)
        usual = _BATCH_INVARIANT_TILE_ROWS if is_invariant else grouped_gemm.tile_rows(mean_rows)
        align = config.block_m if config is not None and config.block_m else usual

    def run(rows: Tensor, offsets: Tensor) -> Tensor:
        def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, name: str | None) -> Tensor:
            if algorithm == "unfused":
                return grouped_gemm.by_torch(rows, weight, bias, offsets, name)
            return grouped_gemm.by_our_gemm(rows, weight, bias, offsets, name, world, align, config)

        rows = experts.activate(multiply(rows, experts.gate_up, experts.gate_up_bias, experts.gate))
        return multiply(rows, experts.down, experts.down_bias, None)[:, :hidden]

    if replicated:
        x, weights = core.shared(x, world._name), core.shared(weights, world._name)
        own = _on_own_slots(x, ids, weights, world.rank * count, count, align, run)
        y: Tensor = all_reduce(own, world, out=out, config=config)
        return y
    routed = tokens.find_route(
        ids, world, count * world.size, capacity, align, max_tokens is not None, config
    )
    if max_tokens is None:
        routed = routed._replace(rows=bucket(max(1, routed.rows // align)) * align)
    # Only a weight's gradient mixes rows, and then only an expert's own.
    rows = tokens.send(x, routed, world, exchange.ZERO_PADDING if is_trained else 0, None, "auto", config)
    return tokens.combine(run(rows, routed.offsets), weights, routed, world, out=out, config=config)
