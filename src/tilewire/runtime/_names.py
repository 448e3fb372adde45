"""Names for worlds, because an operator of torch's takes strings and not objects.

A name is the same on every rank, so ranks share compiled graphs. It holds the world's size, because shapes
depend on that and torch keeps compiled graphs from one job to the next.
"""

import itertools
import threading
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tilewire.errors import TilewireError

if TYPE_CHECKING:
    from tilewire.runtime._world import World

_numbers = itertools.count()
# In `split` mode one process holds every rank's world under one name, and the thread tells them apart.
_worlds: "WeakValueDictionary[str | tuple[str, int], World]" = WeakValueDictionary()


def give_name(world: "World") -> str:
    threaded = world.mode == "split"
    name = f"world_{'split' if threaded else next(_numbers)}_of_{world.size}"
    _worlds[(name, threading.get_ident()) if threaded else name] = world
    return name


def world_named(name: str) -> "World":
    world = _worlds.get(name) or _worlds.get((name, threading.get_ident()))
    if world is None:
        raise TilewireError(
            f"there is no {name} here: it has been closed, or is in split mode and belongs to another thread"
        )
    return world
