"""Training a model of `transformers` on sequences that are split between the ranks."""

import copy
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from tilewire.nn.context import attention
from tilewire.nn.context.model import ContextParallel
from tilewire.nn.interop import compiler, transformers
from tilewire.nn.layers.layer import parallel_layers, require_model
from tilewire.nn.layers.replicas import require_same_weights, share_generators
from tilewire.ops.attention.sequence import choose_algorithm
from tilewire.runtime import World, require_world

_Model = TypeVar("_Model", bound=nn.Module)


def context_parallel(model: _Model, world: World, *, algorithm: str = "auto") -> _Model:
    """Let each rank compute 1/W of the tokens of a model of `transformers`, in place; returns `model`.

    Collective. All ranks hold the same whole weights, and are given the same whole batch. They get the
    unsharded model's outputs, loss and gradients. In training mode a language model that is given `labels`
    returns no logits, since no rank computes them all. `algorithm` is that of `tw.attention`.

    A model whose tokens meet outside its attention function raises a `TilewireError` in its first step.
    """
    require_model(model)
    require_world(world)
    pretrained: Any = next((m for m in model.modules() if hasattr(type(m), "get_decoder")), None)
    if pretrained is None or pretrained.config.is_encoder_decoder:
        raise ValueError(
            f"context_parallel takes a model of transformers with no encoder; got {type(model).__name__}. In "
            "any other model, call tw.attention"
        )
    decoder = pretrained.get_decoder()
    if decoder is pretrained or not hasattr(decoder, "config"):
        decoder = pretrained.base_model
    if parallel_layers(model) or attention.is_split(model):
        raise ValueError("context_parallel takes a whole model, and this one is already sharded")
    config = decoder.config
    if getattr(decoder, "layerdrop", 0):
        raise ValueError(
            "context_parallel: ranks could drop different layers; set the model's layerdrop to 0"
        )
    chosen = choose_algorithm(algorithm, getattr(config, "num_attention_heads", 1), world.size)
    require_same_weights("context_parallel", chain(model.named_parameters(), model.named_buffers()), world)
    if world.size == 1:
        return model

    share_generators(world)
    attention.register()
    compiler.install()
    layout = "contiguous" if chosen == "ulysses" else "zigzag"  # Ulysses balances causal work by itself
    was_eager = config._attn_implementation == "eager"
    method = attention.Method(world, layout, algorithm, was_eager, needs_eager=not decoder._supports_sdpa)
    own = copy.deepcopy(config)  # another model may have been made from it
    own._attn_implementation_internal = attention.NAME  # the setter would pass it on to sub-configs
    for module in model.modules():
        if vars(module).get("config") is config:
            module.config = own
    ContextParallel(pretrained, decoder, method)
    transformers.generate_alike(pretrained, world)
    return model
