"""Making a world of processes that torchrun, or any other launcher, has started."""

import atexit
import functools
import json
import os
import sys
import warnings
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.rendezvous import rendezvous

from tilewire import interpreter
from tilewire._launchers import TORCHRUN_VARIABLES, launched, launched_as_rank
from tilewire.errors import TilewireError, WaitTimeout
from tilewire.runtime.cluster import Cluster
from tilewire.runtime.control import fd_passing
from tilewire.runtime.control.shared_memory import SharedMemory
from tilewire.runtime.control.shm_store import ShmStore, create_shm_store, name_ranks
from tilewire.runtime.control.watchdog import end_process
from tilewire.runtime.settings import DEFAULT_HEAP_SIZE, DEFAULT_TIMEOUT, MAX_RANKS, Settings, make_settings
from tilewire.runtime.world import World

_worlds_made: Counter[str] = Counter()  # by group, so that each world has keys of its own in the store
_open_worlds: list[World] = []


def init(
    *,
    group: Any = None,
    mode: str = "auto",
    link: str = "device",
    heap_size: int = DEFAULT_HEAP_SIZE,
    workspace_size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    check: "bool | interpreter.Check" = False,
    compile_ahead: bool = True,
) -> World:
    """The `World` of a process of torchrun, srun or mpirun. Collective. Use it in `with`, or `close()` it.

    `group` is a process group or a one-dimensional `DeviceMesh`; by default the default group, or if there
    is none, all of the launcher's ranks. Only the group's store is used: no collective runs on it. The other
    options are those of `tw.spawn`. The ranks may lie on several machines, with as many on each.
    A rank keeps the GPU that the caller has chosen or used, and otherwise takes that of its local rank.
    """
    options = link, heap_size, workspace_size, timeout, check, compile_ahead
    if mode == "split" or (settings := make_settings(mode, *options)).mode == "split":
        raise ValueError("tw.init cannot use mode='split', whose ranks are threads; start them with tw.spawn")
    store, rank, size = _find_store(group)
    if settings.mode == "gpu":
        torch.cuda.set_device(choose_gpu(rank))

    patience = timedelta(seconds=max(settings.timeout, DEFAULT_TIMEOUT))
    store.set(f"node/{rank}", _node_identity())
    identities = [_fetch(store, f"node/{peer}", patience, f"rank {peer}") for peer in range(size)]
    nodes = _ranks_by_node(identities)
    if rank == 0:
        _warn_of_containers([json.loads(identity) for identity in identities])
    join = _join_node if len(nodes) == 1 else _join_cluster
    world = join(settings, store, rank, nodes, patience)
    _open_worlds[:] = [*(other for other in _open_worlds if not other._launcher.closed), world]
    if world._launcher.hardware.ranks_per_card > 1 and torch.cuda.device_count() >= world.node.size:
        warnings.warn(
            f"ranks share a GPU although another is free, and rank {rank} is on {world.device}; call "
            "torch.cuda.set_device(local_rank) before anything uses a GPU",
            stacklevel=2,
        )
    return world


def choose_gpu(rank: int) -> int:
    """Device 0 is current by default, but only the caller's choice or use gives it a context."""
    current = torch.cuda.current_device()
    if current != 0 or torch._C._cuda_hasPrimaryContext(0):  # type: ignore[attr-defined]
        return current
    if dist.is_initialized():
        bound = dist.distributed_c10d._get_default_group().bound_device_id
        if bound is not None and bound.index is not None:
            return bound.index
        rank = dist.get_rank()
    process = launched()
    local_rank = os.environ.get("LOCAL_RANK", process and process.local_rank)
    return int(rank if local_rank is None else local_rank) % torch.cuda.device_count()


def _find_store(group: Any) -> tuple[Store, int, int]:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be a one-dimensional DeviceMesh, such as mesh['tp']; got {group!r}")
        group = group.get_group()
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        name, (store, rank, size) = "launcher", connect_to_launcher()
    elif isinstance(group, dist.ProcessGroup):
        name, store, rank, size = group.group_name, group.get_group_store(), group.rank(), group.size()
    else:
        raise TypeError(f"group must be a process group that holds this rank, or a DeviceMesh; got {group!r}")
    _worlds_made[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"tilewire/{attempt}/{name}/{_worlds_made[name]}", store), rank, size


def under_launcher() -> bool:
    return launched_as_rank() is not None


@functools.cache
def connect_to_launcher() -> tuple[Store, int, int]:
    process = launched()
    if process is None:
        missing = [name for name in TORCHRUN_VARIABLES if name not in os.environ]
        raise ValueError(
            f"tw.init found no process group and no launcher ({', '.join(missing)} not set); "
            "run the script with torchrun, srun or mpirun, or start the ranks with tw.spawn"
        )
    if process.host is None:
        raise ValueError(
            f"{process.launcher} does not say where rank 0 runs; set MASTER_ADDR to that machine"
        )
    url = "env://" if process.launcher == "torchrun" else f"tcp://{process.host}:{process.port}"
    store, rank, size = next(rendezvous(url, process.rank, process.size))
    return store, rank, size


def _node_identity() -> str:
    """Equal for processes that can watch and reach each other, and that the launcher calls one node."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespaces = " ".join(str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net"))
    return json.dumps([boot, namespaces, os.environ.get("GROUP_RANK")])


def _warn_of_containers(identities: list[list[str | None]]) -> None:
    unnamed = {(boot, namespace) for boot, namespace, agent in identities if agent is None}
    if len({boot for boot, _ in unnamed}) < len(unnamed):
        warnings.warn(
            "ranks of one machine are in different PID or network namespaces, so they count as different "
            "nodes and talk over the network; give their containers the host's, or start one container for "
            "each machine and run torchrun inside it",
            stacklevel=3,
        )


def _fetch(store: Store, key: str, timeout: timedelta, whose: str) -> str:
    try:
        store.wait([key], timeout)
    except dist.DistStoreError as error:
        raise WaitTimeout(f"{whose} did not call tw.init within {timeout.total_seconds():g} s") from error
    return str(store.get(key).decode())


def _ranks_by_node(identities: list[str]) -> list[list[int]]:
    found: dict[str, list[int]] = {}
    for rank, identity in enumerate(identities):
        found.setdefault(identity, []).append(rank)
    nodes = list(found.values())
    each = len(nodes[0])
    if any(ranks != list(range(node * each, (node + 1) * each)) for node, ranks in enumerate(nodes)):
        raise ValueError(
            "each node must hold the same number of a world's ranks, and consecutive ones; the nodes hold "
            f"{'; '.join(map(name_ranks, nodes))}. Give every torchrun the same --nproc-per-node, or pass "
            "tw.init a group that is even"
        )
    if each > MAX_RANKS:
        raise ValueError(f"one machine serves up to {MAX_RANKS} ranks of a world; got {each}")
    return nodes


def _share_store(store: Store, rank: int, ranks: list[int], timeout: timedelta) -> SharedMemory:
    """The first rank makes it. If any cannot get it, all say so."""
    first = ranks[0]
    with ExitStack() as until_all_have_it:
        if rank == first:
            memory = create_shm_store(len(ranks))
            store.set(f"shm/{first}", until_all_have_it.enter_context(fd_passing.offering(memory.fd)))
        else:
            address = _fetch(store, f"shm/{first}", timeout, f"rank {first}")
            try:
                memory = SharedMemory(fd_passing.fetch(address, f"rank {first}", timeout.total_seconds()))
            except TilewireError as error:
                store.set(f"refusal/{rank}", f"on rank {rank}: {error}")
                raise
        store.set(f"refusal/{rank}", "")
        refusals = [_fetch(store, f"refusal/{peer}", timeout, f"rank {peer}") for peer in ranks]
    if any(refusals):
        raise TilewireError(next(filter(None, refusals)))
    return memory


def _join_node(
    settings: Settings, store: Store, rank: int, nodes: list[list[int]], timeout: timedelta
) -> World:
    ranks = nodes[rank // len(nodes[0])]
    memory = _share_store(store, rank, ranks, timeout)
    return World(settings, ShmStore(memory, rank - ranks[0], len(ranks)), end_process)


def _join_cluster(
    settings: Settings, store: Store, rank: int, nodes: list[list[int]], timeout: timedelta
) -> World:
    node, local_rank = divmod(rank, len(nodes[0]))
    # Connect first, so that a node that fails to start is seen to die.
    others = dist.ProcessGroupGloo(PrefixStore(f"control/{local_rank}", store), node, len(nodes), timeout)
    own = _join_node(settings, store, rank, nodes, timeout)
    return Cluster(own, settings, others, PrefixStore(f"network/{local_rank}", store))


@atexit.register
def _close_open_worlds() -> None:
    """A fault may still be on its way from the device. The heap lasts for as long as a peer maps it."""
    uncaught = getattr(sys, "last_value", None)
    for world in _open_worlds:
        if uncaught is not None:
            world._abandon(uncaught)
            continue
        try:
            world._close_at_exit()
        except Exception as error:
            end_process(error)
