"""A world that spans several machines: one node's world, and the control and data planes between nodes."""

import zlib
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import Store

from tilewire.errors import TilewireError
from tilewire.language import layout
from tilewire.runtime.control.internode import InternodeControl
from tilewire.runtime.control.shm_store import signature_of
from tilewire.runtime.device.base import COLD_CAPTURE
from tilewire.runtime.device.network import NetworkGroup
from tilewire.runtime.launch.cache import BoundedCache
from tilewire.runtime.memory.factories import Fill
from tilewire.runtime.memory.heap import describe_request
from tilewire.runtime.memory.peer_table import as_spanning_nodes
from tilewire.runtime.settings import DEFAULT_TIMEOUT, Settings
from tilewire.runtime.world import World, abandoned, registry

_T = TypeVar("_T")


class Cluster(World):
    """Node n holds the ranks from `n * node.size`. The launcher, heap and faults are the node's."""

    @torch.inference_mode(False)
    def __init__(self, node: World, settings: Settings, nodes: Any, store: Store) -> None:
        """`nodes` is a gloo group of the ranks that have this rank's local rank on each node."""
        first_rank = nodes.rank() * node.size
        self.rank, self.size = first_rank + node.rank, nodes.size() * node.size
        self.mode, self.link = node.mode, node.link
        self.device, self.has_atomics = node.device, node.has_atomics
        self._node, self._control, self._launcher = node, node._control, node._launcher
        self._device, self._table, self._user_kernels = node._device, node._table, node._user_kernels
        self._table[layout.FIRST_RANK.value], self._table[layout.WORLD_SIZE.value] = first_rank, self.size
        self._name = registry.add(self, self.size, self.mode)
        self._known_calls = BoundedCache[str, None]()
        self._history = 0  # a checksum of every call so far
        self._internode = InternodeControl(nodes, self._control)
        try:
            sides = self._sync_and_gather("start-up", settings, DEFAULT_TIMEOUT)
            self._control.require_equal("ranks start with different options", sides)
            self._network = NetworkGroup(store, nodes.rank(), nodes.size(), self.device, self._control)
            self._internode.on_fault = self._network.abort
            self._network.connect()
            self._sync_and_gather("start-up", None, DEFAULT_TIMEOUT)
        except BaseException as error:
            self._abandon(error)
            raise

    @property
    def peers(self) -> torch.Tensor:
        """The one opaque argument that a kernel needs. It reaches only the ranks of this node."""
        return as_spanning_nodes(self._launcher.peers)

    @property
    def node(self) -> World:
        """The world of the ranks on this machine."""
        return self._node

    def _announce(self, call: str) -> int:
        """Tell the other nodes of a call, and return its signature. Only its first use waits for them."""
        known = call in self._known_calls
        if not known and self._device.is_capturing():
            raise TilewireError(f"{call} {COLD_CAPTURE}")
        self._history = zlib.crc32(call.encode(), self._history)
        signature = signature_of(call)
        if known:
            self._internode.record(call)
        else:
            self._control.shm.remember_call(signature, call)
            self._internode.exchange(call, None)
            self._known_calls[call] = None
        return signature

    def _exchange(self, topic: str, value: _T) -> list[_T]:
        by_node = self._internode.exchange(topic, self._node._exchange(topic, value))
        return [side for node in by_node for side in node]

    def _sync_and_gather(self, topic: str, value: _T, timeout: float | None = None) -> list[_T]:
        self._launcher.check_usable()
        self._internode.record(
            topic, timeout
        )  # first, or a mismatch could keep each side waiting in its node
        own_node = self._node._sync_and_gather(topic, (value, self._history), timeout)
        by_node = self._internode.exchange(topic, own_node, timeout)
        values, histories = zip(*(side for node in by_node for side in node), strict=True)
        checksums = [f"calls with checksum {history:#x}" for history in histories]
        self._control.require_equal(f"ranks come to {topic} after different calls", checksums)
        return list(values)

    def _allocate(self, name: str, like: torch.Tensor, fill: Fill | None) -> torch.Tensor:
        requests = self._sync_and_gather("an allocation", describe_request(name, like))
        self._control.require_equal("ranks allocate differently", requests)
        tensor = self._node._allocate(name, like, fill)
        self._sync_and_gather("an allocation's end", None)
        return tensor

    def _launch_uncounted(self, kernel: Any, *args: Any) -> None:
        """These kernels release a node's ranks together, and this releases the nodes together."""
        self._node._launch_uncounted(kernel, *args)
        self._network.align()

    def _close_at_exit(self) -> None:
        """Other nodes would take a rank that left first for dead."""
        self.close()

    def _abandon(self, error: BaseException) -> None:
        self._node._abandon(error)
        self._internode.finish()
        abandoned.append(self)

    def _release(self) -> None:
        self._internode.finish()
        self._network.close()
        self._node.close()
