"""What a model of `transformers` needs beyond sharded layers. That package is never imported here."""

import functools
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tilewire.errors import TilewireError
from tilewire.nn.check.agreement import differing_inputs
from tilewire.nn.check.isolation import replaced
from tilewire.nn.interop.state import gathered_state, made_whole
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer, parallel_layers
from tilewire.nn.layers.linear import features
from tilewire.nn.layers.loss import cross_entropy
from tilewire.nn.layers.replicas import share_generators
from tilewire.nn.plan import attention
from tilewire.nn.plan.styles import COLWISE, COLWISE_GATHER, SEQUENCE_REGION, VOCABULARY, Style, tied_weights
from tilewire.runtime import World


def own_plan(model: nn.Module) -> dict[str, Style]:
    return dict(getattr(model, "tp_plan", None) or {})


def is_own_plan(plan: object, own: dict[str, Style]) -> bool:
    """Whether it is the model's own, perhaps with a region for sequence parallelism."""
    if not own or not isinstance(plan, Mapping):
        return False
    return {pattern: style for pattern, style in plan.items() if style != SEQUENCE_REGION} == own


def complete_ties(model: nn.Module, styles: dict[str, Style]) -> None:
    """A model's plan may name only one of the embedding and the head that is tied to it."""
    for names in tied_weights(model):
        owners = {name: model.get_submodule(name) for name in (name.rpartition(".")[0] for name in names)}
        if len(set(owners.values())) == 1 or not any(name in styles for name in owners):
            continue
        fitting = {name: _by_vocabulary(owner) for name, owner in owners.items()}
        is_possible = all(style and styles.get(name, style) == style for name, style in fitting.items())
        for name, style in fitting.items():
            styles.pop(name, None)
            if is_possible and style:
                styles[name] = style


def _by_vocabulary(module: nn.Module) -> str | None:
    if isinstance(module, nn.Embedding):
        return VOCABULARY
    return COLWISE_GATHER if type(module) is nn.Linear else None


def head_of(model: nn.Module, styles: dict[str, Style]) -> str:
    """The name of the layer that gives the logits."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    names: list[str] = [
        name for name, module in model.named_modules() if module is getattr(head, "base_layer", head)
    ]
    if not names or styles.get(names[0]) not in (COLWISE, COLWISE_GATHER):
        raise ValueError(
            "gather_logits=False needs a model with get_output_embeddings(), and a plan that gives that "
            f"layer the style 'colwise_gather'{f'; add {names[0]!r} to it' if names else ''}"
        )
    return names[0]


def lists_of_layers(model: nn.Module, styles: dict[str, Style], is_own: bool) -> list[str]:
    """The regions if a plan marks none: the outermost lists that hold sharded layers."""
    if not is_own:
        raise ValueError(
            f"{type(model).__name__} makes its masks and positions from the whole sequence; with "
            "sequence_parallel=True, add its list of layers to the plan, such as {'model.layers': 'sequence'}"
        )
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [name for name in lists if any(layer.startswith(f"{name}.") for layer in styles)]
    return [name for name in lists if not any(name.startswith(f"{outer}.") for outer in lists)]


def adapt(model: nn.Module, world: World, head: str | None) -> None:
    for module in model.modules():
        if not hasattr(type(module), "save_pretrained") or not parallel_layers(module):
            continue
        own = vars(module)
        save_whole(module, world)
        generate_alike(module, world)
        if hasattr(type(module), "resize_token_embeddings"):
            own["resize_token_embeddings"] = functools.partial(_resize_token_embeddings, module)
        if hasattr(type(module), "_init_weights"):
            own["_init_weights"] = functools.partial(_init_weights, module)
        if head and hasattr(type(module), "loss_function") and model.get_submodule(head) in module.modules():
            pretrained: Any = module
            vocabulary = features(model.get_submodule(head))[1]
            own["generate"] = _refuse_to_generate
            pretrained.loss_function = functools.partial(_loss, pretrained.loss_function, vocabulary, world)


def save_whole(model: nn.Module, world: World) -> None:
    vars(model).setdefault("save_pretrained", functools.partial(_save_pretrained, model, world))


def generate_alike(model: nn.Module, world: World) -> None:
    if hasattr(type(model), "generate") and world.size > 1:
        vars(model).setdefault("generate", functools.partial(_generate, model, world))


def _generate(model: Any, world: World, /, *args: Any, **options: Any) -> Any:
    """Each rank samples for itself, and the ranks' shards must all be given the same tokens."""
    share_generators(world)
    output = type(model).generate(model, *args, **options)
    if differing_inputs([getattr(output, "sequences", output)], world):
        remedy = ", and pass do_sample=False, as ranks in split mode share one generator"
        raise TilewireError(
            "generate gave different tokens on different ranks; give every rank the same prompt"
            + (remedy if world.mode == "split" else "")
        )
    return output


def _resize_token_embeddings(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    embedding, ends = model.get_input_embeddings(), _embedding_and_head(model)
    if not parallel_layers(ends) and not any(map(meshes.is_on_world, ends.parameters())):
        return type(model).resize_token_embeddings(
            model, new_num_tokens, pad_to_multiple_of, *args, **options
        )
    size = getattr(embedding, "base_layer", embedding).num_embeddings
    if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
        raise ValueError("a sharded vocabulary cannot be resized; resize it before tw.nn.parallelize")
    return embedding


def _embedding_and_head(model: Any) -> nn.ModuleList:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return nn.ModuleList(end for end in ends if end is not None)


def _refuse_to_generate(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("generate needs all logits; shard the model without gather_logits=False")


def _loss(
    whole_loss: Any, vocabulary: int, world: World, logits: Tensor, labels: Any, *args: Any, **options: Any
) -> Any:
    """The loss of a causal language model."""
    if logits.shape[-1] == vocabulary:
        return whole_loss(logits, labels, *args, **options)
    if whole_loss.__name__ != "ForCausalLMLoss":
        raise ValueError(f"{whole_loss.__name__} takes no sharded logits; leave out gather_logits=False")
    ignore_index, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
    if (targets := options.get("shift_labels")) is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = cross_entropy(
        logits.flatten(0, -2),
        targets.flatten().to(logits.device),
        world,
        ignore_index=ignore_index,
        reduction="mean" if count is None else "sum",
    )
    return loss if count is None else loss / torch.as_tensor(count, device=loss.device)


def _save_pretrained(model: Any, world: World, save_directory: Any, *args: Any, **options: Any) -> Any:
    """Collective, unless it is given a whole `state_dict`. One rank writes to each folder."""
    save = functools.partial(_save, model, save_directory, *args)
    given = options.get("state_dict")
    if options.get("distributed_checkpoint") or (given is not None and not _has_shards(model, given)):
        return save(**options)
    whole = gathered_state(model, _not_saved_by_peft(model) if is_peft_model(model) else ())
    options["state_dict"] = whole if given is None else {key: whole.get(key, given[key]) for key in given}
    folder = os.path.abspath(save_directory)  # noqa: PTH100
    writes = world._exchange("save_pretrained, which all ranks must call", folder).index(folder) == world.rank
    try:
        return save(**options) if writes else None
    finally:
        world._control.exchange("the end of save_pretrained", None, timeout=math.inf)


def is_peft_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def _not_saved_by_peft(model: nn.Module) -> list[Tensor]:
    """Nearly all of the model, which may not fit on one rank. peft can save biases and whole layers."""
    has_ends = hasattr(model, "get_output_embeddings")
    saved = {*_embedding_and_head(model).modules()} if has_ends else set()
    return [
        shard
        for prefix, layer in model.named_modules()
        if isinstance(layer, ParallelLayer) and layer not in saved and "modules_to_save" not in prefix
        for name, shard, _ in layer._shards()
        if name != "bias"
    ]


def _save(model: Any, *args: Any, **options: Any) -> Any:
    """A quantized model ignores the `state_dict` that it is given, and saves its own."""
    with ExitStack() as stack:
        if (given := options.get("state_dict")) is not None:
            stack.enter_context(replaced(vars(model), "state_dict", lambda *_, **__: dict(given)))
        return type(model).save_pretrained(model, *args, **options)


def _has_shards(model: nn.Module, state: Mapping[str, Any]) -> bool:
    shapes = {
        f"{prefix}.{name}": layout.whole_shape(shard)
        for prefix, layer in model.named_modules()
        if isinstance(layer, ParallelLayer)
        for name, shard, layout in layer._shards()
    }
    return any(
        meshes.is_on_world(x) or (key in shapes and x.shape != shapes[key]) for key, x in state.items()
    )


@torch.no_grad()
def _init_weights(model: Any, module: nn.Module) -> None:
    """The model initialises whole layers, a few at a time, so shards get the unsharded model's numbers."""
    with ExitStack() as stack:
        for part in [module, *module.children()]:
            stack.enter_context(made_whole(part))
        stack.enter_context(attention.as_if_whole(module))
        type(model)._init_weights(model, module)
