"""Making a plan's sharded layers. Nothing here changes the model until all of them can be made."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tilewire.nn.layers.embedding import FEATURES, VOCABULARY, shard_embedding
from tilewire.nn.layers.experts import count_experts, shard_experts
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.linear import (
    ColumnParallelLinear,
    ParallelLinear,
    RowParallelLinear,
    features,
    is_conv1d,
)
from tilewire.nn.layers.parameters import views_of
from tilewire.nn.plan import attention, hooks
from tilewire.nn.plan.styles import (
    COLWISE,
    COLWISE_GATHER,
    EMBEDDING_COLWISE,
    EXPERTS,
    PER_HEAD,
    ROWWISE,
    ROWWISE_SPLIT,
    Packed,
    Style,
    tied_weights,
)
from tilewire.ops import Config
from tilewire.runtime import World


@dataclass
class Options:
    world: World
    mesh: DeviceMesh | None
    config: Config | None
    is_own_plan: bool
    head: str | None  # the layer that gives sharded logits
    fp8: bool


class Sharding:
    def __init__(self, model: nn.Module, styles: dict[str, Style], options: Options) -> None:
        self.model, self.styles, self.options = model, dict(styles), options
        self.key_heads: dict[str, int | None] = {}  # by attention module; see `count_own_heads`
        self.shared_heads: dict[str, int] = {}  # by layer
        for name, style in styles.items() if options.is_own_plan else ():
            if style == EXPERTS and count_experts(model.get_submodule(name)) % options.world.size:
                del self.styles[name]
        siblings: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.styles:
            parent, _, child = name.removesuffix(".base_layer").rpartition(".")
            siblings[parent][child] = name
        for parent, names in siblings.items():
            self._divide_heads(parent, names)
        ties = list(filter(self._require_cut_alike, tied_weights(model)))
        self.layers: dict[str, ParallelLayer] = {}
        made: dict[nn.Module, ParallelLayer] = {}  # a module may have several names
        for name, style in self.styles.items():
            if style != PER_HEAD:
                whole = model.get_submodule(name)
                hooks.require_nothing_lost(name, whole)
                self.layers[name] = made[whole] = made[whole] if whole in made else self._shard(name, style)
                self.layers[name]._name = name
        if options.fp8:
            self._multiply_in_fp8()
        for names_of_one in ties:
            self._tie(names_of_one)

    def apply(self) -> None:
        world = self.options.world
        for name, layer in self.layers.items():
            hooks.carry_over(self.model.get_submodule(name), layer)
            self.model.set_submodule(name, layer)
        for parent, key_heads in self.key_heads.items():
            attention.count_own_heads(self.model.get_submodule(parent), world.size, key_heads)
        for name, style in self.styles.items():
            if style == PER_HEAD:
                owner, _, parameter = name.rpartition(".")
                views_of(self.model.get_submodule(owner), world).cut.add(parameter)

    def _multiply_in_fp8(self) -> None:
        """Not in the layer that gives the logits, whose rounding would go straight into the loss."""
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        for name, layer in self.layers.items():
            is_head = self.model.get_submodule(name) is getattr(head, "base_layer", head)
            if isinstance(layer, ParallelLinear) and not (layer._is_quantized or is_head):
                layer._multiply_in_fp8(by_block=False)

    def _parts(self, name: str) -> list[int]:
        style, (_, width) = self.styles[name], features(self.model.get_submodule(name))
        return style._widths(width) if isinstance(style, Packed) else [width]

    def _divide_heads(self, parent: str, names: dict[str, str]) -> None:
        """If these children of `parent` make its heads, see that each rank gets whole ones."""
        model, styles, ranks = self.model, self.styles, self.options.world.size
        module = model.get_submodule(parent)
        parts = {
            child: self._parts(name)
            for child, name in names.items()
            if name != self.options.head and (styles[name] == COLWISE or isinstance(styles[name], Packed))
        }
        if ranks == 1 or not parts or attention.keeps_its_queries_whole(module, parts):
            return
        outputs = [
            features(model.get_submodule(name))[0] for name in names.values() if styles[name] == ROWWISE
        ]
        widest = max(map(max, parts.values()))
        if not (width := attention.head_width(module, min(outputs or [widest]))):
            return
        few = attention.shared_heads(module, width, ranks)
        try:
            for child, own in sorted(parts.items(), key=lambda item: min(item[1])):
                if child not in few or len(own) > 1:
                    attention.require_whole_heads(names[child], own, width, ranks)
            attention.require_heads_alike(parent, module, parts, width, widest // width)
        except ValueError:
            if not self.options.is_own_plan:
                raise
            self._gather(names)
            return
        self.key_heads[parent] = next(iter(few.values()), None)
        self.shared_heads |= {names[child]: heads for child, heads in few.items() if child in parts}

    def _gather(self, names: dict[str, str]) -> None:
        """The weights are still divided, and every rank computes all heads."""
        for name in names.values():
            if (style := self.styles[name]) == PER_HEAD:
                del self.styles[name]
            elif style == ROWWISE:
                self.styles[name] = ROWWISE_SPLIT
            elif style == COLWISE or isinstance(style, Packed):
                self.styles[name] = COLWISE_GATHER

    def _shard(self, name: str, style: Style) -> ParallelLayer:
        whole, world, config = self.model.get_submodule(name), self.options.world, self.options.config
        try:
            if style == EXPERTS:
                return shard_experts(whole, world, config)
            if isinstance(whole, nn.Embedding):
                return shard_embedding(whole, world, FEATURES if style == EMBEDDING_COLWISE else VOCABULARY)
            if style in (ROWWISE, ROWWISE_SPLIT):
                return RowParallelLinear._of(whole, world, config=config, splits_input=style == ROWWISE_SPLIT)
            layer = ColumnParallelLinear._of(
                whole,
                world,
                gather_output=style == COLWISE_GATHER,
                parts=self._parts(name),
                config=config,
                mesh=self.options.mesh,
                may_be_uneven=name == self.options.head,
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if name in self.shared_heads:
            layer._share_heads(self.shared_heads[name])
        return layer

    def _require_cut_alike(self, names: list[str]) -> bool:
        """Whether the layers that share this parameter can go on sharing it. A frozen one may be copied."""
        if len({self._cut(name) for name in names}) == 1:
            return True
        if self.model.get_parameter(names[0]).requires_grad:
            sharded = next(name.rpartition(".")[0] for name in names if self._cut(name))
            raise ValueError(
                f"{' and '.join(names)} are tied, and sharding {sharded} would untie them; shard both by "
                "rows, as 'embedding_rowwise' and 'colwise_gather' do, or leave them out of the plan, or "
                "for inference call model.requires_grad_(False) first"
            )
        return False

    def _cut(self, parameter: str) -> tuple[int, str] | None:
        """The dimension along which the plan cuts it, and into which parts."""
        owner, _, name = parameter.rpartition(".")
        style, layer = self.styles.get(owner), self.model.get_submodule(owner)
        if style == EXPERTS:
            return 0, ""
        by_inputs = style in (ROWWISE, ROWWISE_SPLIT, EMBEDDING_COLWISE)
        if style is None or (name != "weight" and (by_inputs or name != "bias")):
            return None
        dim = by_inputs ^ is_conv1d(layer) if name == "weight" else 0
        return int(dim), repr(style) if isinstance(style, Packed) else ""

    def _tie(self, names: list[str]) -> None:
        owners = [(self.layers.get(owner), own) for owner, _, own in (name.rpartition(".") for name in names)]
        first, its_name = owners[0]
        is_cut = first is not None and self._cut(names[0]) is not None
        one = first._parameters[its_name] if first and is_cut else self.model.get_parameter(names[0])
        for layer, own in owners:
            if layer:
                layer._parameters[own] = one
