"""When a context's world ends. Iris programs never close a context: they drop it, each rank in its own time.

Closing is collective, so no finalizer may do it. Instead the context and every tensor that it gave out hold
one `Lease`, and making the next context, which is collective too, closes each world whose lease has gone on
all ranks. The runtime closes the rest at exit.
"""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist

from tilewire.runtime import World, init

_GROUP_HEAP_SIZE = 1  # a group's world only carries operations, through its workspace


class Lease:
    """Keeps `world` open, and with it the worlds of the process groups that its context has been given."""

    def __init__(self, world: World, *, owns_world: bool = False) -> None:
        self.world, self.owns_world = world, owns_world
        self.worlds: dict[Any, World] = {None: world}  # by group

    def extend_to(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keep the world open for as long as `tensor` or any view of it lives."""
        tensor.untyped_storage().lease = self  # type: ignore[attr-defined]
        return tensor

    def world_of(self, group: Any) -> World:
        """The world of a process group's ranks. The first call for a group is collective among them."""
        if group is dist.group.WORLD:
            return self.world
        if group not in self.worlds:
            world = self.world
            if not self.owns_world:
                raise ValueError(f"a context on a given world takes no group; got {group!r}")
            self.worlds[group] = init(
                group=group,
                mode=world.mode,
                link=world.link,
                heap_size=_GROUP_HEAP_SIZE,
                workspace_size=world._launcher.workspace_bytes,
                timeout=world._control.timeout,
            )
        return self.worlds[group]


_leases: list[tuple[weakref.ref[Lease], dict[Any, World]]] = []


def open_world(heap_size: int, **options: Any) -> Lease:
    """A new world on the default process group. Collective."""
    if _close_unused_worlds():
        gc.collect()  # a world's mappings and descriptors go with its objects, which refer to each other
    lease = Lease(init(group=dist.group.WORLD, heap_size=heap_size, **options), owns_world=True)
    _leases.append((weakref.ref(lease), lease.worlds))
    return lease


def _close_unused_worlds() -> bool:
    count = len(_leases)
    _leases[:] = [(lease, worlds) for lease, worlds in _leases if not _ended(lease() is None, worlds)]
    return len(_leases) < count


def _ended(unused: bool, worlds: dict[Any, World]) -> bool:
    world = worlds[None]
    if world._control.failed:
        return True  # its ranks can no longer meet, and the runtime reports the fault at exit
    if not world._launcher.closed and not all(world._sync_and_gather("iris.iris()", unused)):
        return False
    for each in worlds.values():
        each.close()
    return True
