"""Passing tensors round the ranks by copy engines, beside kernels of torch's that fill every SM.

No kernel of ours can count on an SM while one of those runs, so a transfer has no kernel until it ends. The
relay moves in stages. In stage i a rank copies what it sends into half i % 2 of its workspace, fetches what a
peer put in the other half in the stage before, and then meets all ranks of its node. That one barrier says
both that this stage's half is ready and that the other is free.

So the workspace is in use until all that was sent has arrived, and no other operation may come between.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tilewire.kernels.internode import tilewire_poison_after_fault
from tilewire.kernels.stream_sync import tilewire_handshake
from tilewire.ops.attention import local
from tilewire.ops.core.multinode import compare_with_other_nodes
from tilewire.ops.core.work import Work
from tilewire.ops.transport.hierarchical import flat
from tilewire.ops.transport.ranges import ranges
from tilewire.runtime import (
    Cluster,
    Copy,
    Launch,
    LaunchPlan,
    PlanBuilder,
    Transfer,
    Wait,
    World,
    aligned,
    signature_of,
)

_CURRENT, _FETCH = range(2)  # streams


@dataclass
class Message:
    """What a peer sends us. `tensor` is complete when no pieces are missing."""

    tensor: Tensor
    missing: int


class _Piece(NamedTuple):
    """Bytes that go so many nodes and local ranks on, and where those that come as far must be put."""

    sent: Tensor
    received: Tensor
    nodes_on: int
    ranks_on: int
    message: Message


class Relay:
    """All ranks send, receive and take stages alike. They compare the `description` at every stage."""

    def __init__(self, world: World, description: str) -> None:
        self._world, self._launcher, self._description = world, world._launcher, description
        self._half = self._launcher.regions.workspace_size // 2
        self._waiting, self._published, self._stages = deque[_Piece](), list[_Piece](), 0
        self._launcher.begin()
        self._launcher.device.settle()
        if isinstance(world, Cluster):
            compare_with_other_nodes(world, world._announce(description))

    def source(self, turn: int) -> int:
        """The rank whose tensor arrives when all send by `turn`. Turns 0 to W - 1 name every rank once."""
        world, node = self._world, self._world.node
        nodes_on, ranks_on = divmod(turn, node.size)
        return (world.rank - node.rank - nodes_on * node.size) % world.size + (
            node.rank - ranks_on
        ) % node.size

    def send(self, x: Tensor, turn: int, *, back: bool = False) -> Message:
        """Queue `x` for the rank that we are the `source` of, or if `back` for our own source."""
        nodes_on, ranks_on = (-n if back else n for n in divmod(turn, self._world.node.size))
        pieces = ranges(x.nbytes, self._half)
        message = Message(x.new_empty(x.shape), len(pieces))
        sent, received = (flat(tensor).view(torch.uint8) for tensor in (x, message.tensor))
        self._launcher.retain(sent)
        self._waiting += [_Piece(sent[a:b], received[a:b], nodes_on, ranks_on, message) for a, b in pieces]
        return message

    def receive(self, message: Message) -> Tensor:
        """Take any stages that it still needs, with nothing to hide them."""
        while message.missing:
            with self.stage():
                pass
        return message.tensor

    @contextmanager
    def stage(self) -> Iterator[None]:
        """One stage, beside what the block queues on the current stream."""
        leaving, arriving, room = list[_Piece](), self._published, self._half
        while self._waiting and len(self._waiting[0].sent) <= room:
            leaving.append(self._waiting.popleft())
            room -= aligned(len(leaving[-1].sent))
        work = self._start(leaving, arriving) if leaving or arriving else None
        yield
        if work:
            work.wait()
        self._published = leaving
        for piece in arriving:
            piece.message.missing -= 1

    def poison_after_fault(self, *results: Tensor) -> None:
        """Copy engines go on after a fault, and what they bring then looks like data."""
        for result in results:
            args = (flat(result).view(torch.uint8), result.nbytes, self._world._table)
            local.launch(self._world, tilewire_poison_after_fault, 1, args, {})

    def _start(self, leaving: Sequence[_Piece], arriving: Sequence[_Piece]) -> Work | None:
        launcher, world = self._launcher, self._world
        launcher.control.activity = self._description
        # What has crossed the network waits where the message will later be fetched to.
        tensors = [piece.received if piece.nodes_on else piece.sent for piece in leaving]
        tensors += [piece.received for piece in arriving]
        plan, self._stages = self._plan(tensors, len(leaving), arriving), self._stages + 1
        with launcher.on_async_stream() as stream:
            if isinstance(world, Cluster):
                hops = [Transfer("shift", p.sent, p.received, p.nodes_on) for p in leaving if p.nodes_on]
                with world._network.carrying(hops):
                    pass
            plan.queue(tensors)
            return None if stream is None else Work(launcher, stream, None, [piece.sent for piece in leaving])

    def _plan(self, tensors: Sequence[Tensor], leaving: int, arriving: Sequence[_Piece]) -> LaunchPlan:
        launcher, half = self._launcher, self._stages % 2
        sources = [(launcher.rank - piece.ranks_on) % launcher.size for piece in arriving]
        key = (Relay, self._description, launcher.peers.dtype, half, *map(len, tensors), None, *sources)
        if (cached := launcher.plans.get(key)) is not None:
            return cached  # type: ignore[no-any-return]
        signature = signature_of(self._description)
        launcher.control.shm.remember_call(signature, self._description)
        plan = PlanBuilder(launcher, signature)
        arguments, halves = [*map(plan.argument, tensors)], plan.workspace(torch.uint8).view(2, -1)
        sent, received = arguments[:leaving], arguments[leaving:]
        copies = [Copy(room, x, _CURRENT) for x, room in _packed(sent, halves[half])]
        for (x, room), source in zip(_packed(received, halves[1 - half]), sources, strict=True):
            copies.append(Copy(x, plan.on_peer(room, source), _FETCH))
        fetched = [Wait(_CURRENT, _FETCH)] if received else []
        plan.call(*copies, *fetched, Launch(tilewire_handshake, 1, (), {"WHOLE_CALL": True, "num_warps": 4}))
        launcher.plans[key] = plan.build()
        return plan.build()


def _packed(pieces: Sequence[Tensor], half: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for piece in pieces:
        yield piece, half[start : start + len(piece)]
        start += aligned(len(piece))
