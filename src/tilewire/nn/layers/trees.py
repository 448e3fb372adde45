"""The tensors among a module's arguments or results, each with a path that names its place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Path = tuple[int | str, ...]


def map_tensors(change: Callable[[Path, Tensor], Any], tree: Any) -> Any:
    """A container in which nothing changes stays the same object, since its owner may write to it."""
    return _mapped(change, tree, ())[0]


def _mapped(change: Callable[[Path, Tensor], Any], tree: Any, path: Path) -> tuple[Any, bool]:
    """And whether anything changed."""
    if isinstance(tree, Tensor):
        changed = change(path, tree)
        return changed, changed is not tree
    if not isinstance(tree, (tuple, list, dict)):
        return tree, False
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    mapped = {key: _mapped(change, item, (*path, key)) for key, item in items}
    if not any(is_changed for _, is_changed in mapped.values()):
        return tree, False
    new = {key: item for key, (item, _) in mapped.items()}
    if isinstance(tree, dict):
        return type(tree)(new), True
    return type(tree)(*new.values()) if hasattr(tree, "_fields") else type(tree)(list(new.values())), True


def tensors_in(tree: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    map_tensors(found.setdefault, tree)
    return found


def storage_of(tensor: Tensor) -> Any:
    """One object for all views of a tensor. One with no ordinary storage stands for itself."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_ordinary and not tensor.is_nested else tensor
