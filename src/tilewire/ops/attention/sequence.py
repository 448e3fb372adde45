"""Attention over a sequence that is split between the ranks.

It is no `Op`, as torch's kernels allocate their own results and so cannot be steps of a launch plan.
"""

from numbers import Real

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.library import custom_op
from torch.nn.functional import pad

from tilewire.ops.attention import gathered, local, ring, ulysses
from tilewire.ops.attention.blocks import Call
from tilewire.ops.attention.layouts import LAYOUTS, require_whole_chunks
from tilewire.ops.core import FLOATS, autocast, require_dtype
from tilewire.runtime import World, one_of, require_world, world_named

_NAME = "attention"
_BY_BLOCKS = {"all_gather": gathered, "ring": ring}
ALGORITHMS = ("ulysses", *_BY_BLOCKS)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    world: World,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "contiguous",
    algorithm: str = "auto",
) -> Tensor:
    """Attention over the whole sequence, for this rank's tokens of it.

    `q` is (batch, heads, tokens, D), as for torch's `scaled_dot_product_attention`, and `k` and `v` may have
    fewer heads, each shared by a group. All ranks hold equally many tokens, which `split_sequence` picks for
    the `layout` "contiguous" or "zigzag". `scale` defaults to 1 / sqrt(D). The algorithms are "ulysses",
    for heads that divide among the ranks, "all_gather" and "ring".
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    _require_tensors(q, k, v, world)
    _require_options(q, k, causal, scale, layout)
    algorithm = choose_algorithm(algorithm, q.shape[1], world.size)
    scale, value_width = q.shape[-1] ** -0.5 if scale is None else float(scale), v.shape[-1]

    # Columns of zeros change no score, and give columns of zeros.
    width = max(q.shape[-1], value_width)
    width += -width % local.HEAD_MULTIPLE
    q, k, v = [x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1])) for x in (q, k, v)]
    out: Tensor
    if world.size == 1:
        out, _ = local.local_attention(q, k, v, causal, scale)
    elif algorithm == "ulysses":
        out = ulysses.attend(Call(world, causal, scale, layout), q, k, v)
    else:
        out, _ = _by_blocks(q, k, v, causal, scale, layout, world._name, algorithm)
    return out if width == value_width else out[..., :value_width].contiguous()


def usable_algorithms(heads: int, ranks: int) -> tuple[str, ...]:
    return (*_BY_BLOCKS,) if heads % ranks else ALGORITHMS


def choose_algorithm(algorithm: str, heads: int, ranks: int) -> str:
    """Ulysses balances causal work in any layout, and merges nothing. The ring needs the least memory."""
    one_of(f"{_NAME}: algorithm", algorithm, ("auto", *ALGORITHMS))
    usable = usable_algorithms(heads, ranks)
    if algorithm == "auto":
        return "ulysses" if "ulysses" in usable else "ring"
    if algorithm not in usable:
        raise ValueError(
            f"{_NAME}: algorithm={algorithm!r} splits the heads, and {heads} do not divide among {ranks} "
            "ranks; use 'auto', 'all_gather' or 'ring'"
        )
    return algorithm


def _require_tensors(q: Tensor, k: Tensor, v: Tensor, world: World) -> None:
    require_world(world)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{_NAME}: {name} must be a tensor; got {type(x)}")
        require_dtype(_NAME, name, x, FLOATS if name == "q" else (q.dtype,))
        if x.device != world.device:
            raise ValueError(
                f"{_NAME}: {name} is on {x.device}, but this rank runs on {world.device}; "
                f"use {name}.to(world.device)"
            )
    if not (
        all(x.ndim == 4 and x.numel() > 0 for x in (q, k, v))
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.shape[1] % k.shape[1] == 0
    ):
        raise ValueError(
            f"{_NAME}: q, k and v must be (batch, heads, tokens, D) and not empty, and the heads of k and v "
            f"must divide those of q; got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )


def _require_options(q: Tensor, k: Tensor, causal: bool, scale: float | None, layout: str) -> None:
    if not isinstance(causal, bool):
        raise TypeError(f"{_NAME}: causal must be True or False; got {causal!r}")
    if scale is not None and not isinstance(scale, (Real, torch.SymFloat)):
        raise TypeError(f"{_NAME}: scale must be a number; got {scale!r}")
    one_of(f"{_NAME}: layout", layout, LAYOUTS)
    if causal and q.shape[2] != k.shape[2]:
        raise ValueError(
            f"{_NAME}: causal=True needs as many keys as queries; got {k.shape[2]} and {q.shape[2]}"
        )
    if causal:
        require_whole_chunks(_NAME, q.shape[2], layout)


# A rank's blocks depend on its number, so they stay within operators, and all ranks compile the same graph.


@custom_op("tilewire::attention", mutates_args=())
def _by_blocks(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, layout: str, world: str, algorithm: str
) -> tuple[Tensor, Tensor]:
    out, lse = _BY_BLOCKS[algorithm].forward(Call(world_named(world), causal, scale, layout), q, k, v)
    return out, lse


@custom_op("tilewire::attention_backward", mutates_args=())
def _by_blocks_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
    layout: str,
    world: str,
    algorithm: str,
) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(world_named(world), causal, scale, layout)
    grads: local.Gradients = _BY_BLOCKS[algorithm].backward(call, grad, q, k, v, local.Attended(out, lse))
    return grads


local.differentiable(_by_blocks, _by_blocks_backward)
for _operator in (_by_blocks, _by_blocks_backward):  # peers count on each call
    _operator.register_effect(EffectType.ORDERED)
