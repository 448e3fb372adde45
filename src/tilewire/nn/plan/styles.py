"""Reading a plan: the styles, and the modules that its patterns name."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn

from tilewire.nn.layers.experts import are_experts, are_quantized_experts
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.linear import is_conv1d
from tilewire.nn.layers.quantized import is_quantized
from tilewire.nn.plan.adapters import is_adapted
from tilewire.runtime import whole_number

COLWISE, COLWISE_GATHER = "colwise", "colwise_gather"
ROWWISE, ROWWISE_SPLIT = "rowwise", "rowwise_split_input"
VOCABULARY, EMBEDDING_COLWISE = "embedding_rowwise", "embedding_colwise"
SEQUENCE_REGION, WHOLE = "sequence", "replicate"
EXPERTS = "experts"
PER_HEAD = "per head"  # "colwise" for a parameter of its own, such as attention sinks
NAMED_STYLES = (
    *(COLWISE, COLWISE_GATHER, ROWWISE, ROWWISE_SPLIT),
    *(VOCABULARY, EMBEDDING_COLWISE, EXPERTS, SEQUENCE_REGION, WHOLE),
)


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

_TRANSFORMERS_STYLES: dict[str, Style] = {
    **dict.fromkeys(["colwise_gather_output", "colwise_rep"], COLWISE_GATHER),
    "unit_colwise": COLWISE,
    "unit_rowwise": ROWWISE,
    "rowwise_rep": ROWWISE_SPLIT,
    "packed_colwise": Packed(1, 1),
    # These say where gradients are summed, which the check of the first step finds out.
    **dict.fromkeys(["replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"], WHOLE),
    "sequence_parallel": WHOLE,
    **dict.fromkeys(["moe_tp_experts", "ep_dispatch_experts"], EXPERTS),
    # These are for the parts of a mixture, which the style of its experts covers.
    **dict.fromkeys(
        ["grouped_gemm", "packed_rowwise", "ep_router", "all_reduce", "moe_identity_expert"], WHOLE
    ),
}


def resolve(model: nn.Module, plan: Mapping[str, Style], is_own: bool) -> dict[str, Style]:
    """The style of each module or parameter that the plan names, by its full name.

    A model's own plan serves all configurations of it, so what that names may be missing, or of another type.
    """
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan must map patterns to styles, such as {{'up': 'colwise'}}; got {plan!r}")
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    styles: dict[str, Style] = {}
    for pattern, given in plan.items():
        style = _style(pattern, given)
        names = [name for name in (*modules, *parameters) if name and _matches(name, pattern, is_own)]
        names = [name for name in names if name in modules] or names
        if not names and not is_own:
            linears = {name.rpartition(".")[2] for name, m in modules.items() if _is_linear(m)}
            raise ValueError(
                f"the pattern {pattern!r} names no module; the names of the model's Linear layers end in "
                f"{', '.join(sorted(linears)) or 'nothing, as it has none'}"
            )
        for name in names if style != WHOLE else ():
            if name in modules and style != SEQUENCE_REGION and is_adapted(modules[name]):
                name += ".base_layer"
            own = _style_for(model, name, modules.get(name), style, is_own)
            if own != WHOLE and repr(styles.setdefault(name, own)) != repr(own):
                raise ValueError(f"the plan gives {name} two styles, {styles[name]!r} and {own!r}")
    if is_own:  # it may name them in its `ep_plan` alone
        styles |= {
            name: EXPERTS for name, m in modules.items() if _style_for(model, name, m, EXPERTS, True) != WHOLE
        }
    return styles


def _style(pattern: str, given: Style) -> Style:
    style = _TRANSFORMERS_STYLES.get(given, given) if isinstance(given, str) else given
    if not isinstance(style, Packed) and style not in NAMED_STYLES:
        raise ValueError(
            f"the style of {pattern!r} must be {', '.join(map(repr, NAMED_STYLES))}, a tw.nn.Packed or a "
            f"style of transformers; got {given!r}"
        )
    return style


def _matches(name: str, pattern: str, is_own: bool) -> bool:
    """In a plan of transformers, `*` stands for one index."""
    if not is_own:
        return fnmatchcase(f".{name}", f"*.{pattern}")
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts[-len(wanted) :], wanted))


def _is_linear(module: nn.Module) -> bool:
    is_known = type(module).forward is nn.Linear.forward or is_quantized(module)
    return is_conv1d(module) or (isinstance(module, nn.Linear) and is_known)


def _style_for(model: nn.Module, name: str, module: nn.Module | None, style: Style, is_own: bool) -> Style:
    """The style that suits what `name` is."""
    parent = model.get_submodule(name.rpartition(".")[0])
    if style == SEQUENCE_REGION and module is not None:
        return style
    if module is None:
        if style == COLWISE and model.get_parameter(name).ndim < 3 and not _is_linear(parent):
            return PER_HEAD
        problem = "is a parameter; name the layer that holds it"
    elif isinstance(module, ParallelLayer):
        problem = "is already sharded"
    elif style == EXPERTS:
        if (are_experts(module) or are_quantized_experts(module)) and not is_adapted(parent):
            return EXPERTS
        problem = "must be experts of transformers, with no adapters or norm, to have the style 'experts'"
    elif isinstance(module, nn.Embedding) and style in (VOCABULARY, ROWWISE, EMBEDDING_COLWISE):
        return EMBEDDING_COLWISE if style == EMBEDDING_COLWISE else VOCABULARY
    elif not _is_linear(module) or style in (VOCABULARY, EMBEDDING_COLWISE):
        kind = "Embedding" if style in (VOCABULARY, EMBEDDING_COLWISE) else "Linear"
        problem = f"is a {type(module).__name__}, and only a torch.nn.{kind} can have the style {style!r}"
    elif isinstance(parent, nn.MultiheadAttention):
        problem = "cannot be sharded: MultiheadAttention reads its weight and never calls it"
    else:
        return style
    if is_own:
        return WHOLE
    raise TypeError(f"{name} {problem}")


def tied_weights(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    aliases: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    return [names for names in aliases.values() if len(names) > 1]
