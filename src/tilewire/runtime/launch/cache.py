"""A dictionary that cannot grow without bound in a server that sees ever new shapes."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """It forgets the oldest entry. Reading costs what it does in a `dict`, which an LRU cache's would not."""

    def __init__(self, capacity: int = 4096) -> None:
        self._capacity = capacity

    def __setitem__(self, key: _Key, value: _Value) -> None:
        if len(self) >= self._capacity and key not in self:
            del self[next(iter(self))]
        super().__setitem__(key, value)
