"""Sharding a model by a plan."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, product
from typing import TypeVar, cast

from torch import nn

from tilewire.nn import _attention as attention
from tilewire.nn import _partial as partial
from tilewire.nn import _sequence as sequence
from tilewire.nn._linear import ColumnParallelLinear, RowParallelLinear, parallel_layers, require_model
from tilewire.nn._replicas import require_same_weights, share_generators
from tilewire.nn._styles import COLWISE_GATHER, ROWWISE, SEQUENCE_REGION, Packed, Style, resolve
from tilewire.ops import Config
from tilewire.runtime import World, require_world

_Model = TypeVar("_Model", bound=nn.Module)
_Layer = ColumnParallelLinear | RowParallelLinear
_ACTIVATION = re.compile(r"(act|activation|prelu)(_fn|_func|_function)?")


def parallelize(
    model: _Model,
    world: World,
    plan: Mapping[str, Style],
    *,
    sequence_parallel: bool = False,
    config: Config | None = None,
) -> _Model:
    """Replace the `Linear` layers that `plan` names with this rank's shards, in place; returns `model`.

    Collective. Ranks that start from different weights are refused, and all continue from the state of rank
    0's random generators. A pattern is a module's name or its end, with `*` for any
    text: "layers.*.mlp.up_proj", or just "up_proj". Its style is "colwise", "rowwise", "colwise_gather" or
    a `Packed`. A split that would cut an attention head is refused; an attention module's counts of heads,
    such as `num_heads`, become this rank's. If the plan is refused, the model is unchanged.

    With `sequence_parallel`, activations outside the sharded layers are (..., S/W, H), and the gradients of
    the parameters there are summed over the ranks. The model then takes and gives this rank's tokens, unless
    the plan gives a module or a list of layers the style "sequence": then only that part works on slices.

    `config` is given to every sharded layer, as in `tw.Config(batch_invariant=True)`.
    """
    require_model(model)
    require_world(world)
    styles = resolve(model, plan)
    marked = [name for name, style in styles.items() if style == SEQUENCE_REGION]
    regions = (marked or [_whole(model)]) if sequence_parallel else []
    for region in filter(None, regions):
        _require_splittable(model, region, regions)

    by_parent: dict[str, dict[str, Style]] = defaultdict(dict)
    for name, style in styles.items():
        if name not in marked:
            by_parent[name.rpartition(".")[0]][name] = style
    widths = {parent: _head_width(model, parent, own, world.size) for parent, own in by_parent.items()}
    layers = {
        name: _shard(
            model, name, style, world, any(not r or name.startswith(f"{r}.") for r in regions), config
        )
        for own in by_parent.values()
        for name, style in own.items()
    }

    sharded = {id(shard) for layer in parallel_layers(model) for shard in layer._shards()}
    tensors = chain(model.named_parameters(), model.named_buffers())
    require_same_weights("parallelize", [item for item in tensors if id(item[1]) not in sharded], world)

    # Nothing is refused from here on.
    share_generators(world)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    _turn_off_fast_paths(model)
    in_slices = {parameter for region in regions for parameter in model.get_submodule(region).parameters()}
    in_shards = set[nn.Parameter]()
    for parent, width in widths.items():
        module, its_layers = model.get_submodule(parent), [layers[name] for name in by_parent[parent]]
        if isinstance(module, nn.Sequential):
            in_shards.update(_between_shards(module))
        else:
            _adapt_activation(module, its_layers, world)
        if width:
            _adapt_attention(module, its_layers, width, world)
            in_shards.update(p for p in module.parameters() if p.shape == (width,))  # such as a head's norm
    complete = {parameter for layer in parallel_layers(model) for parameter in layer.parameters()}
    partial.sum_gradients(model, (in_slices | in_shards) - complete, world)
    for region in filter(None, regions):
        sequence.split_within(model, region, world)
    return model


def _require_splittable(model: nn.Module, region: str, regions: list[str]) -> None:
    if inner := next((name for name in regions if name.startswith(f"{region}.")), None):
        raise ValueError(f"{inner} lies within {region}; give only one of them the style 'sequence'")
    layers = sequence.layers_of(model, region)
    if not sequence.has_distinct_ends(layers, layers):
        raise ValueError(
            f"{region} is empty, or repeats its first or last layer; give the style 'sequence' to a module "
            "that is called once"
        )


def _turn_off_fast_paths(model: nn.Module) -> None:
    """Without gradients, torch's encoder would read its layers' weights in place of calling them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and parallel_layers(module):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder) and parallel_layers(module):
            module.use_nested_tensor = False


def _between_shards(sequential: nn.Sequential) -> Iterator[nn.Parameter]:
    """Those that act on this rank's features, such as an activation's."""
    inside = False
    for child in sequential:
        if isinstance(child, _Layer):
            inside = isinstance(child, ColumnParallelLinear) and not child.gather_output
        elif inside:
            yield from (parameter for parameter in child.parameters() if parameter.numel() == 1)


def _adapt_activation(module: nn.Module, layers: list[_Layer], world: World) -> None:
    """One that learns may come between the shards or outside them. The width of its input tells which."""
    rows = [layer for layer in layers if isinstance(layer, RowParallelLinear) and not layer.sequence_parallel]
    for (name, child), row in product(module.named_children(), rows):
        if not _ACTIVATION.fullmatch(name) or {p.numel() for p in child.parameters(recurse=False)} != {1}:
            continue
        width = row.in_features // world.size
        if width not in (row.out_features, *(layer.in_features for layer in layers)):
            partial.sum_gradients_at_width(child, width, world)
        elif world.size > 1 and any(parameter.requires_grad for parameter in child.parameters()):
            warnings.warn(
                f"if {type(module).__name__}.{name} acts between the shards, sum its gradients: "
                "parameter.register_hook(lambda grad: tw.all_reduce(grad, world))",
                stacklevel=3,
            )


def _whole(model: nn.Module) -> str:
    if hasattr(model, "get_input_embeddings"):
        raise ValueError(
            f"{type(model).__name__} makes its masks and positions from the whole sequence; with "
            "sequence_parallel=True, add its list of layers to the plan, such as {'model.layers': 'sequence'}"
        )
    return ""


def _linear(model: nn.Module, name: str) -> nn.Linear:
    return cast(nn.Linear, model.get_submodule(name))


def _parts(linear: nn.Linear, style: Style) -> list[int]:
    return style._widths(linear.out_features) if isinstance(style, Packed) else [linear.out_features]


def _head_width(model: nn.Module, parent: str, styles: Mapping[str, Style], ranks: int) -> int | None:
    """The width of the heads that these layers of `parent` divide among the ranks, if they do."""
    parts = {
        name: _parts(_linear(model, name), style)
        for name, style in styles.items()
        if style not in (ROWWISE, COLWISE_GATHER)
    }
    module, children = model.get_submodule(parent), [name.rpartition(".")[2] for name in parts]
    if not parts or attention.keeps_its_queries_whole(module, children):
        return None
    outputs = [_linear(model, name).in_features for name, style in styles.items() if style == ROWWISE]
    widest = max(map(max, parts.values()))
    width = attention.head_width(module, min(outputs or [widest]))
    if width:
        for name, own in sorted(parts.items(), key=lambda item: min(item[1])):
            attention.require_whole_heads(name, own, width, ranks)
        if ranks > 1:
            attention.require_heads_alike(parent, module, children, width, widest // width)
    return width


def _shard(
    model: nn.Module, name: str, style: Style, world: World, sequence_parallel: bool, config: Config | None
) -> _Layer:
    linear = _linear(model, name)
    try:
        if style == ROWWISE:
            return RowParallelLinear._of(linear, world, sequence_parallel, config)
        return ColumnParallelLinear._of(
            linear, world, style == COLWISE_GATHER, sequence_parallel, _parts(linear, style), config
        )
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _adapt_attention(module: nn.Module, layers: list[_Layer], width: int, world: World) -> None:
    projections = [layer for layer in layers if isinstance(layer, ColumnParallelLinear)]
    unsharded = [name for name, heads in attention.key_and_value_heads(module, width).items() if heads == 1]
    is_packed = any(len(layer.parts) > 1 for layer in projections)
    attention.count_own_heads(module, world.size, is_packed=is_packed, is_multi_query=bool(unsharded))
    if not projections[0].sequence_parallel:
        for name in unsharded:
            partial.sum_output_gradient(module.get_submodule(name), world)
    # With two row-parallel layers it is a whole block, whose residual must stay in slices.
    elif len(layers) - len(projections) <= 1:
        sequence.gather_input(module, world)
        for layer in projections:
            layer._input_is_gathered = True
