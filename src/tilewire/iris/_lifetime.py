"""When a context's world ends. Iris programs never close a context: they drop it, each rank in its own time.

Closing is collective, so no finalizer may do it. Instead the context and every tensor that it gave out refer
to one `Worlds`. Making the next context, which is collective too, closes the worlds of each that has been
dropped on all ranks. The runtime closes the rest at exit.
"""

import gc
import weakref
from typing import Any, Protocol

import torch
import torch.distributed as dist

from tilewire.runtime import World, init

_GROUP_HEAP_SIZE = 1  # a group's world only carries operations, through its workspace


class Worlds:
    """Keeps `world` open, and with it the worlds of the process groups that its context has been given."""

    def __init__(self, world: World, *, owns_world: bool = False) -> None:
        self.world, self.owns_world = world, owns_world
        self.by_group: dict[Any, World] = {None: world}

    def keep_open_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keep the world open for as long as `tensor` or any view of it lives."""
        tensor.untyped_storage().worlds = self  # type: ignore[attr-defined]
        return tensor

    def of(self, group: Any) -> World:
        """The world of a process group's ranks. The first call for a group is collective among them."""
        if group is dist.group.WORLD:
            return self.world
        if group not in self.by_group:
            world = self.world
            if not self.owns_world:
                raise ValueError(f"a context on a given world takes no group; got {group!r}")
            self.by_group[group] = init(
                group=group,
                mode=world.mode,
                link=world.link,
                heap_size=_GROUP_HEAP_SIZE,
                workspace_size=world._launcher.regions.workspace_size,
                timeout=world._control.timeout,
            )
        return self.by_group[group]


class HasWorlds(Protocol):
    """All that `ccl` and `ops` use of a context."""

    world: World
    _worlds: Worlds


_opened: list[tuple[weakref.ref[Worlds], dict[Any, World]]] = []


def open_world(heap_size: int, **options: Any) -> Worlds:
    """A new world on the default process group. Collective."""
    if _close_unused_worlds():
        gc.collect()  # a world's mappings and descriptors go with its objects, which refer to each other
    worlds = Worlds(init(group=dist.group.WORLD, heap_size=heap_size, **options), owns_world=True)
    _opened.append((weakref.ref(worlds), worlds.by_group))
    return worlds


def _close_unused_worlds() -> bool:
    count = len(_opened)
    _opened[:] = [(held, by_group) for held, by_group in _opened if not _ended(held() is None, by_group)]
    return len(_opened) < count


def _ended(unused: bool, by_group: dict[Any, World]) -> bool:
    world = by_group[None]
    if world._control.failed:
        return True  # its ranks can no longer synchronise, and the runtime reports the fault at exit
    if not world._launcher.closed and not all(world._sync_and_gather("iris.iris()", unused)):
        return False
    for each in by_group.values():
        each.close()
    return True
