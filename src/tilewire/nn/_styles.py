"""Reading a plan: the styles, and the modules that its patterns name."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn

from tilewire.runtime import whole_number

COLWISE_GATHER, ROWWISE, SEQUENCE_REGION = "colwise_gather", "rowwise", "sequence"
NAMED_STYLES = ("colwise", COLWISE_GATHER, ROWWISE, SEQUENCE_REGION)


class Packed:
    """The column-wise style for a layer whose outputs lie side by side: each rank gets 1/W of each.

    The numbers are the outputs' proportions. `Packed(32, 8, 8)` suits a QKV weight with 32 query heads and
    8 key and value heads, and `Packed(1, 1)` a gate and an up projection in one.
    """

    def __init__(self, *proportions: int) -> None:
        if not proportions:
            raise ValueError("Packed needs the proportions of its outputs, such as Packed(1, 1, 1)")
        self._proportions = tuple(whole_number("each proportion of Packed", p, 1) for p in proportions)

    def __repr__(self) -> str:
        return f"Packed({', '.join(map(str, self._proportions))})"

    def _widths(self, features: int) -> list[int]:
        total = sum(self._proportions)
        if any(features * proportion % total for proportion in self._proportions):
            raise ValueError(f"{features} output features cannot be cut in the proportions of {self}")
        return [features * proportion // total for proportion in self._proportions]


Style = str | Packed


def resolve(model: nn.Module, plan: Mapping[str, Style]) -> dict[str, Style]:
    """The style of each module that the plan names, by the module's full name."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan must map patterns to styles, such as {{'up': 'colwise'}}; got {plan!r}")
    modules = dict(model.named_modules(remove_duplicate=False))
    styles: dict[str, Style] = {}
    for pattern, style in plan.items():
        if not isinstance(style, Packed) and style not in NAMED_STYLES:
            choices = ", ".join(map(repr, NAMED_STYLES))
            raise ValueError(f"the style of {pattern!r} must be {choices} or a tw.nn.Packed; got {style!r}")
        names = [name for name in modules if name and fnmatchcase(f".{name}", f"*.{pattern}")]
        if not names:
            linears = {name.rpartition(".")[2] for name, m in modules.items() if isinstance(m, nn.Linear)}
            raise ValueError(
                f"the pattern {pattern!r} names no module; the names of the model's Linear layers end in "
                f"{', '.join(sorted(linears)) or 'nothing, as it has none'}"
            )
        for name in names:
            if repr(styles.setdefault(name, style)) != repr(style):
                raise ValueError(f"the plan gives {name} two styles, {styles[name]!r} and {style!r}")
    _require_shardable(model, [name for name, style in styles.items() if style != SEQUENCE_REGION])
    return styles


def _require_shardable(model: nn.Module, names: list[str]) -> None:
    aliases: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    for name in names:
        layer = model.get_submodule(name)
        if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
            raise TypeError(f"{name} is a {type(layer).__name__}, and only a torch.nn.Linear can be sharded")
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
            raise TypeError(
                f"{name} cannot be sharded: MultiheadAttention reads its weight and never calls it"
            )
        if layer.weight.requires_grad and len(aliases[layer.weight]) > 1:
            raise ValueError(
                f"{' and '.join(aliases[layer.weight])} are tied, and sharding {name} would untie them; "
                "leave it out of the plan, or for inference call model.requires_grad_(False) first"
            )
