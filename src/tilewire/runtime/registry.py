"""Names for worlds, because an operator of torch's takes strings and not objects.

A name is the same on every rank, so ranks share compiled graphs. It holds the world's size, because shapes
depend on that and torch keeps compiled graphs from one job to the next.
"""

import itertools
import threading
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from tilewire.errors import TilewireError

_World = TypeVar("_World")


class Registry(Generic[_World]):
    """In `split` mode one process holds every rank's world under one name, told apart by thread."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._worlds = WeakValueDictionary[str | tuple[str, int], _World]()

    def add(self, world: _World, size: int, mode: str) -> str:
        threaded = mode == "split"
        name = f"world_{'split' if threaded else next(self._numbers)}_of_{size}"
        self._worlds[(name, threading.get_ident()) if threaded else name] = world
        return name

    def find(self, name: str) -> _World:
        world = self._worlds.get(name) or self._worlds.get((name, threading.get_ident()))
        if world is None:
            raise TilewireError(
                f"there is no {name} here: it has been closed, or is in split mode and belongs to another "
                "thread"
            )
        return world
