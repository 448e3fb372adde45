"""Recognising an attention module by its attributes, so that each rank gets whole heads."""

from collections.abc import Sequence

from torch import nn

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")


def _numbers(module: nn.Module, names: Sequence[str]) -> dict[str, int]:
    return {name: value for name in names if type(value := getattr(module, name, None)) is int}


def head_width(module: nn.Module, widest: int) -> int | None:
    """The features of one head, or None if `module` has no heads. `widest` is the width of its queries."""
    widths, counts = _numbers(module, _HEAD_WIDTHS), _numbers(module, _HEAD_COUNTS)
    return next(iter([*widths.values(), *(widest // count for count in counts.values())]), None)


def require_whole_heads(name: str, parts: Sequence[int], width: int, ranks: int) -> None:
    counts = [part // width for part in parts if part % width == 0]
    if any(count % ranks for count in counts):
        usable = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        raise ValueError(
            f"{name} has {' + '.join(map(str, counts))} heads of {width} features, so {ranks} ranks would "
            f"cut a head; for this layer use {' or '.join(map(str, usable))} ranks"
        )


def count_own_heads(module: nn.Module, ranks: int) -> None:
    """A module that reshapes by its number of heads now has this rank's."""
    for name, count in _numbers(module, (*_HEAD_COUNTS, *_KV_HEAD_COUNTS, "all_head_size")).items():
        setattr(module, name, count // ranks)
