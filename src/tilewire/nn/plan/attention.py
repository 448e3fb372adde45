"""Giving each rank whole heads of an attention module, and telling the module its own number of them.

Attributes only suggest which modules have heads. The check of the first step shows whether that was right.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
_WIDTHS = ("all_head_size", "split_size", "inner_dim")  # of all heads together
_GROUPS = "num_key_value_groups"  # query heads for each key and value head
_QUERIES = re.compile(r"(^|_)(w?q|query|w?qkv)(_|$)|^c_attn$|^in_proj$", re.IGNORECASE)
_KEYS_OR_VALUES = re.compile(r"(to_|w|linear_)?(k|v|key|value|(?P<both>kv|key_value))(_proj)?", re.IGNORECASE)
_WHOLE = "_tilewire_whole"  # the attributes as they were


def _numbers(module: object, names: Sequence[str]) -> dict[str, int]:
    return {name: value for name in names if type(value := getattr(module, name, None)) is int}


def _linears(module: nn.Module) -> dict[str, nn.Linear]:
    children = {name: getattr(child, "base_layer", child) for name, child in module.named_children()}
    return {name: child for name, child in children.items() if isinstance(child, nn.Linear)}


def keeps_its_queries_whole(module: nn.Module, sharded: Collection[str]) -> bool:
    """Then the `sharded` children are something else's, such as the MLP's of a whole block."""
    queries = [name for name in _linears(module) if _QUERIES.search(name)]
    return bool(queries) and not any(name in sharded for name in queries)


def key_and_value_heads(module: nn.Module, width: int) -> dict[str, float]:
    """The heads that each `Linear` for keys or values makes, unless it makes another layer's input."""
    inputs = {linear.in_features for linear in _linears(module).values()}
    return {
        name: linear.out_features / width / (2 if match["both"] else 1)
        for name, linear in _linears(module).items()
        if (match := _KEYS_OR_VALUES.fullmatch(name))
        and linear.out_features not in inputs - {linear.in_features}
    }


def shared_heads(module: nn.Module, width: int, ranks: int) -> dict[str, int]:
    """The layers for keys or for values that have so few heads that several ranks need each."""
    return {
        name: int(heads)
        for name, linear in _linears(module).items()
        if (match := _KEYS_OR_VALUES.fullmatch(name))
        and not match["both"]
        and (heads := linear.out_features / width).is_integer()
        and heads < ranks
        and ranks % heads == 0
    }


def head_width(module: nn.Module, widest: int) -> int | None:
    """The features of one head, or None if `module` has no heads. `widest` is the width of its queries."""
    widths, counts = _numbers(module, _HEAD_WIDTHS), _numbers(module, _HEAD_COUNTS)
    return next(iter([*widths.values(), *(widest // count for count in counts.values() if count)]), None)


def require_whole_heads(name: str, parts: Sequence[int], width: int, ranks: int) -> None:
    counts = [part // width for part in parts if part % width == 0]
    if any(count % ranks for count in counts):
        usable = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        raise ValueError(
            f"{name} has {' + '.join(map(str, counts))} heads of {width} features, so {ranks} ranks would "
            f"cut a head; for this layer use {' or '.join(map(str, usable))} ranks"
        )


def require_heads_alike(
    name: str, module: nn.Module, sharded: Collection[str], width: int, count: int
) -> None:
    """What stays whole must serve each of the `count` heads in the same way."""
    only_queries = all(map(_QUERIES.search, sharded))
    for child, heads in key_and_value_heads(module, width).items():
        if only_queries and heads > 1 and heads.is_integer():
            raise ValueError(f"{name}.{child} has {heads:.0f} heads, and must be sharded with the queries")
    for inner, items in module.named_modules(prefix=name):
        if isinstance(items, nn.ModuleList) and len(items) == count:
            shapes = {parameter.shape for parameter in items.parameters()}
            if shapes == {(width,)}:
                raise ValueError(f"{inner} has a module for each head; leave {name}'s layers out of the plan")


def count_own_heads(module: nn.Module, ranks: int, key_heads: int | None) -> None:
    """A module that reshapes by its number of heads now has this rank's.

    `key_heads` is the number of key and value heads if there are fewer than ranks. Each rank then has one.
    """

    def own_counts(owner: object) -> dict[str, int]:
        counts = {name: count // ranks for name, count in _numbers(owner, [*_HEAD_COUNTS, *_WIDTHS]).items()}
        counts |= {name: max(count // ranks, 1) for name, count in _numbers(owner, _KV_HEAD_COUNTS).items()}
        groups = _numbers(owner, [_GROUPS]) if key_heads else {}
        return counts | {name: count * (key_heads or 1) // ranks for name, count in groups.items()}

    own: dict[str, Any] = own_counts(module)
    # In `transformers` it may take the counts from a config that the whole model shares.
    if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
        own["config"] = _OwnConfig(config, own_counts(config))
    vars(module).setdefault(_WHOLE, {name: getattr(module, name) for name in own})
    vars(module).update(own)


def make_whole(module: nn.Module) -> None:
    """Give the module all its heads again."""
    vars(module).update(vars(module).pop(_WHOLE, {}))
    if views := vars(module).get("_tilewire_views"):
        views.cut = set()


@contextmanager
def as_if_whole(module: nn.Module) -> Iterator[None]:
    whole, views = vars(module).get(_WHOLE), vars(module).get("_tilewire_views")
    own, cut = {name: getattr(module, name) for name in whole or ()}, views.cut if views else set()
    make_whole(module)
    try:
        yield
    finally:
        if whole is not None:
            vars(module).update(own, **{_WHOLE: whole})
        if views:
            views.cut = cut


class _OwnConfig:
    """A rank's counts of heads, and whatever else the model's config holds at the time."""

    def __init__(self, shared: Any, counts: dict[str, int]) -> None:
        vars(self).update(counts, _shared=shared)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_shared":  # as `copy` asks, before it has filled in a copy
            raise AttributeError(name)
        return getattr(self._shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._shared, name, value)
