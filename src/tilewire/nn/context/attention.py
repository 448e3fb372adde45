"""The attention function and the mask function that we register with `transformers`.

Plain causal attention has no mask, and runs on `tw.attention`. For any other, a rank makes the mask's rows
for its own queries, gathers all keys and values, and calls the function that the whole model would.
"""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewire.errors import TilewireError
from tilewire.nn.context.split import Split
from tilewire.nn.layers.operators import all_gather_for_shards
from tilewire.ops.attention import attention
from tilewire.ops.attention.layouts import in_sequence_order
from tilewire.runtime import World

NAME = "tilewire"
SINKS = ("s_aux", "sinks")


class Method(NamedTuple):
    """How a model's attention runs. It holds nothing of a step, as a checkpoint may repeat a layer later."""

    world: World
    layout: str
    algorithm: str
    was_eager: bool
    needs_eager: bool


@dataclass
class Sequence:
    """What the masks of a forward pass are made for."""

    split: Split
    packed_positions: Tensor | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sequence: Sequence | None = None
        self.stand_in: Any = None  # it makes the masks and attends while a model is checked


thread = _Thread()


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


def is_split(model: nn.Module) -> bool:
    configs = (vars(module).get("config") for module in model.modules())
    return any(getattr(config, "_attn_implementation", None) == NAME for config in configs)


@torch.compiler.disable
def _mask(mask_function: Callable[..., Tensor], attention_mask: Tensor, **options: Any) -> Tensor | None:
    """(batch, 1, own tokens, all tokens). `attention_mask` is the padding mask of all tokens."""
    from transformers.masking_utils import sdpa_mask

    if thread.stand_in:
        return thread.stand_in.mask(mask_function, options["batch_size"], options["q_length"])  # type: ignore[no-any-return]
    if thread.sequence is None:
        raise TilewireError(
            "context_parallel: the model's masks cannot be made outside its decoder's forward"
        )
    split, positions = thread.sequence.split, thread.sequence.packed_positions
    is_plain = (
        options.get("allow_is_causal_skip") and (options.get("local_size") or split.length) >= split.length
    )
    if is_plain and positions is None and attention_mask.all():
        return None
    if positions is not None:
        mask_function = _within_documents(mask_function, positions)
    own = split.own_indices()
    options |= {
        "kv_length": split.length,
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    return sdpa_mask(
        mask_function=lambda batch, head, query, key: mask_function(batch, head, own[query], key),
        attention_mask=attention_mask,
        **options,
    )


def _within_documents(mask_function: Callable[..., Tensor], positions: Tensor) -> Callable[..., Tensor]:
    documents = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(-1)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_near = mask_function(batch, head, positions[batch, query], positions[batch, key])
        return is_near & (documents[batch, query] == documents[batch, key])

    return is_seen


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """It takes (batch, heads, tokens, D), and gives (batch, tokens, heads, D)."""
    if thread.stand_in:
        return thread.stand_in.attend(module, q, k, v, attention_mask, options), None
    method: Method = module._tilewire_attention  # type: ignore[assignment]
    world, layout, mask = method.world, method.layout, attention_mask
    needs_eager = method.needs_eager or any(options.get(name) is not None for name in ("softcap", *SINKS))
    if mask is None and not needs_eager and not options.get("dropout"):
        how: dict[str, Any] = {
            "scale": options.get("scaling"),
            "layout": layout,
            "algorithm": method.algorithm,
        }
        return attention(q, k, v, world, causal=True, **how).transpose(1, 2).contiguous(), None

    k, v = (
        in_sequence_order(all_gather_for_shards(x, 2, world._name), 2, world.size, layout) for x in (k, v)
    )
    if mask is None:
        own = Split(world, layout, k.shape[2]).own_indices()
        mask = (own[:, None] >= torch.arange(k.shape[2], device=k.device))[None, None]
    k, v = k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]]
    if needs_eager or method.was_eager:
        function = sys.modules[type(module).__module__].eager_attention_forward
        mask = q.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(q.dtype).min)
    else:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward as function
    return function(module, q, k, v, mask, **options)[0], None
