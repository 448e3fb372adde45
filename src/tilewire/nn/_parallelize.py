"""Sharding a model by a plan."""

from collections.abc import Mapping
from itertools import chain
from typing import TypeVar

from torch import nn

from tilewire.nn.check.checker import Checker
from tilewire.nn.context.attention import is_split
from tilewire.nn.interop import clipping, compiler, dtensors, optimizers, transformers, wrappers
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer, before_first_layer, parallel_layers, require_model
from tilewire.nn.layers.linear import ParallelLinear
from tilewire.nn.layers.replicas import require_same_weights, share_generators
from tilewire.nn.plan import adapters
from tilewire.nn.plan.regions import callable_within, regions_of
from tilewire.nn.plan.sharding import Options, Sharding
from tilewire.nn.plan.styles import COLWISE, SEQUENCE_REGION, Style, resolve
from tilewire.nn.step.scope import scope_of
from tilewire.ops import Config
from tilewire.runtime import World, require_world

_Model = TypeVar("_Model", bound=nn.Module)

# A program that shards nothing finds torch as it was.
before_first_layer += [compiler.install, clipping.install, optimizers.install, wrappers.install]


def parallelize(
    model: _Model,
    world: World,
    plan: Mapping[str, Style] | None = None,
    *,
    sequence_parallel: bool = False,
    gather_logits: bool = True,
    fp8: bool = False,
    config: Config | None = None,
) -> _Model:
    """Replace the layers that `plan` names with this rank's shards, in place; returns `model`.

    Collective. Without a plan it takes the model's own `tp_plan`. A plan maps patterns to styles. A pattern
    is a module's name or its end, with `*` for any text: "layers.*.mlp.up_proj", or just "up_proj". A style
    is "colwise", "rowwise", "colwise_gather", a `Packed`, or one of the names that transformers uses.

    The model then computes what the unsharded one does, gradients included, or it is refused: here with a
    `ValueError` that leaves it unchanged, or in its first step with a `TilewireError`. Ranks must start from
    the same weights, and all continue from the state of rank 0's random generators. If torch.distributed is
    initialised, all parameters become DTensors.

    With `sequence_parallel`, each rank holds 1/W of the tokens outside the sharded layers. That covers the
    module or the list of layers that the plan gives the style "sequence", and for a model's own plan its
    layers. If there is none, the model itself takes and gives this rank's tokens.

    With `gather_logits=False` a language model gives this rank's share of the vocabulary, and computes the
    loss for its `labels` with `cross_entropy`.

    With `fp8`, the sharded linear layers but the head quantize their operands by row, multiply in fp8, and
    gather tokens in fp8. The weights and their gradients keep their type. The layers and experts of a
    block-scaled fp8 checkpoint are sharded with their scales, and need no option.

    `config` is given to every sharded layer, as in `tw.Config(batch_invariant=True)`.
    """
    require_model(model)
    require_world(world)
    if any(layer.world is not world for layer in parallel_layers(model)):
        raise ValueError("the model has layers that are sharded over another world; use that one")
    if is_split(model):
        raise ValueError("parallelize cannot shard a model that context_parallel has split; use one of them")
    own_plan = transformers.own_plan(model)
    if plan is None and not own_plan:
        raise ValueError(
            f"{type(model).__name__} has no tp_plan; give a plan, such as "
            "{'up': 'colwise', 'down': 'rowwise'}"
        )
    is_own = plan is None or transformers.is_own_plan(plan, own_plan)
    styles = resolve(model, own_plan if plan is None else plan, is_own)
    if is_own:
        transformers.complete_ties(model, styles)
    head = None if gather_logits else transformers.head_of(model, styles)
    if head:
        styles[head] = COLWISE
    marked = [name for name, style in styles.items() if style == SEQUENCE_REGION]
    styles = {name: style for name, style in styles.items() if name not in marked}
    adapters.require_no_dora(model, styles)
    takes_slices = sequence_parallel and not marked and not hasattr(model, "get_input_embeddings")
    if sequence_parallel and not marked and not takes_slices:
        marked = transformers.lists_of_layers(model, styles, is_own)
    regions = regions_of(model, marked) if sequence_parallel else set()

    mesh = meshes.find_mesh(world)
    sharding = Sharding(model, styles, Options(world, mesh, config, is_own, head, fp8))
    sharded = {id(shard) for layer in parallel_layers(model) for _, shard, _ in layer._shards()}
    tensors = chain(model.named_parameters(), model.named_buffers())
    require_same_weights("parallelize", [item for item in tensors if id(item[1]) not in sharded], world)

    # Nothing is refused from here on.
    share_generators(world)
    sharding.apply()
    adapters.shard_new(model)
    _turn_off_fast_paths(model)
    transformers.adapt(model, world, head)
    if mesh:
        dtensors.distribute_parameters(model, world, mesh)
    checker = _watch(model, world, with_all_parameters=mesh is not None)
    checker.hooks.wrap(model, are_for_whole=True)
    checker.regions |= regions
    checker.takes_slices |= takes_slices
    for region in [model] if takes_slices else regions:  # until the first step shows what each can do
        for layer in parallel_layers(region):
            if isinstance(layer, ParallelLinear):
                layer.sequence_parallel = True
    checker.may_gather |= is_own
    return model


def _watch(model: nn.Module, world: World, with_all_parameters: bool) -> Checker:
    """A step may begin at any module that holds sharded layers, or DTensors."""
    earlier = [s.checker for s in map(scope_of, model.modules()) if s and isinstance(s.checker, Checker)]
    checker = earlier[0] if scope_of(model) else Checker(model, world)
    for other in earlier:
        checker.regions |= {other.model} if other.takes_slices and other is not checker else other.regions
    if not scope_of(model):
        model.register_load_state_dict_post_hook(checker.forget_steps)
    for module in model.modules():
        holds = any(True for _ in module.parameters()) if with_all_parameters else parallel_layers(module)
        is_bare_layer = isinstance(module, ParallelLayer) and "_tilewire_views" not in vars(module)
        if scope_of(module) or (holds and not is_bare_layer and callable_within(module) == [module]):
            checker.watch(module)
    checker.forget_steps()
    return checker


def _turn_off_fast_paths(model: nn.Module) -> None:
    """Without gradients, torch's encoder would read its layers' weights in place of calling them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and parallel_layers(module):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder) and parallel_layers(module):
            module.use_nested_tensor = False
