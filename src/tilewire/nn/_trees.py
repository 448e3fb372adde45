"""The tensors among a module's arguments or results, each with a path that names its place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Path = tuple[int | str, ...]


def map_tensors(change: Callable[[Path, Tensor], Any], tree: Any, path: Path = ()) -> Any:
    """A container in which nothing changes stays the same object, since its owner may write to it."""
    if isinstance(tree, Tensor):
        return change(path, tree)
    if not isinstance(tree, (tuple, list, dict)):
        return tree
    old = dict(tree.items()) if isinstance(tree, dict) else dict(enumerate(tree))
    new = {key: map_tensors(change, item, (*path, key)) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return tree
    if isinstance(tree, dict):
        return new if type(tree) is dict else type(tree)(new)
    return type(tree)(*new.values()) if hasattr(tree, "_fields") else type(tree)(list(new.values()))


def tensors_in(tree: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    map_tensors(found.setdefault, tree)
    return found
