"""Transfers by copy engine, chunk by chunk, on side streams that tiny kernels pace.

Each chunk has a place of its own in the workspace, so nothing is reused within a call. Steps are listed in
an order that would also work one after another, as they run where all streams share one hardware queue.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewire.kernels import stream_sync
from tilewire.kernels.chunks import Message, padded
from tilewire.kernels.gemm.schedule import TileSchedule
from tilewire.ops.op import Machine, cdiv
from tilewire.ops.transport import chunks
from tilewire.runtime import Copy, Launch, PlanBuilder, Step, Wait

CURRENT, SEND, RECEIVE, COLLECT = range(4)  # streams

_PAUSE_SECONDS = 1e-5
_MOST_COPIES = 24
_SMALL = {"num_warps": 4, "maxnreg": 48}  # three fit on each SM beside the GEMM

Copies = Iterable[tuple[Tensor, Tensor]]  # each a destination and a source


class Receipt(NamedTuple):
    """The step that a sender signals after some copies. Each stream signals in a lane of its own."""

    lane: int
    step: int


def copy_pause(machine: Machine) -> float:
    """Seconds to start a copy, with the kernels that pace it. Ranks that share a card wait longer."""
    return _PAUSE_SECONDS * max(1, machine.hardware.ranks_per_card / 2)


def count_chunks(machine: Machine, nbytes: int, copies: int) -> int:
    """For `nbytes` that travel in `copies` copies a chunk."""
    if machine.hardware.arch == "cpu":
        return max(1, min(3, nbytes // 4096))
    # Each chunk adds its pauses, and shortens the time to fill the pipeline. This balances the two.
    balanced = math.sqrt(nbytes / machine.speeds.copies / (copies * copy_pause(machine)))
    return max(1, min(_MOST_COPIES // copies, round(balanced)))


def capacity(plan: PlanBuilder, like: Tensor) -> int:
    """Elements that one call can pass through the workspace, leaving room to align the chunks."""
    return plan.workspace_bytes * 3 // 4 // like.element_size()


class Pipeline:
    """The steps of one call. `gemm` produces its data on the current stream, in the order of `producer`."""

    def __init__(
        self, plan: PlanBuilder, dtype: torch.dtype, *gemm: Launch, producer: TileSchedule | None = None
    ) -> None:
        self.plan, self.producer = plan, producer
        self._workspace, self._used = plan.workspace(dtype), 0
        # Starting with the next rank, so that no rank is everyone's first.
        self.others = [(plan.rank + distance) % plan.size for distance in range(1, plan.size)]
        self._signalled = dict.fromkeys((SEND, RECEIVE), 0)
        handshake = Launch(stream_sync.tilewire_handshake, 1, (), {"WHOLE_CALL": False, **_SMALL}, RECEIVE)
        self.steps: list[Step] = [*gemm, handshake]

    def _pace(self, stream: int, kernel: Any, *args: Any) -> None:
        waits = kernel is stream_sync.tilewire_wait_peers
        self.steps.append(Launch(kernel, 1, args, _SMALL, stream, holds_back_copies=waits))

    def room(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        self._used += count
        return self._workspace[self._used - count : self._used].view(shape)

    def after_tiles(self, stream: int, stop: int, segment: int) -> None:
        """Hold `stream` until the GEMM has written `stop` elements, in segments of that many."""
        if self.producer is not None:
            self._pace(stream, stream_sync.tilewire_wait_tiles, self.producer, stop, segment)

    def after(self, stream: int, *others: int) -> None:
        self.steps += [Wait(stream, other) for other in others]

    def copy(self, stream: int, copies: Copies) -> None:
        for dst, src in copies:
            if src.numel() == 0:
                continue
            if self.plan.in_host_memory(dst) and self.plan.in_host_memory(src):
                by_way_of = self.plan.empty(
                    src.shape, src.dtype
                )  # or the CPU would copy it, ten times slower
                self.steps += [Copy(by_way_of, src, stream), Copy(dst, by_way_of, stream)]
            else:
                self.steps.append(Copy(dst, src, stream))

    def send(self, stream: int, copies: Copies) -> Receipt:
        """Copy into the workspace, ours or a peer's, and tell every rank."""
        self.copy(stream, copies)
        self._signalled[stream] += 1
        receipt = Receipt(stream, self._signalled[stream])
        self._pace(stream, stream_sync.tilewire_signal_peers, *receipt)
        return receipt

    def receive(self, stream: int, receipt: Receipt, copies: Copies = ()) -> None:
        """Copy out of the workspace, once every rank has made the `send` that gave this `receipt`."""
        self._pace(stream, stream_sync.tilewire_wait_peers, *receipt)
        self.copy(stream, copies)

    def signal_progress(self, step: int) -> None:
        """Tell a GEMM that follows the `RECEIVE` stream how far that has got."""
        self._pace(RECEIVE, stream_sync.tilewire_signal_progress, step)

    def finish(self, out: Tensor, *last: Launch) -> None:
        """Add the call to the plan. `last` consume the data. A fault poisons `out`, which is dense."""
        sides = dict.fromkeys(step.stream for step in self.steps if step.stream)
        closing = Launch(stream_sync.tilewire_finish, 1, (out.view(-1).view(torch.int8), out.nbytes), _SMALL)
        self.plan.call(*self.steps, *last, *(Wait(CURRENT, side) for side in sides), closing)


class Inbox:
    """Where the other ranks' shares of a sum arrive: a row of `length` elements for each."""

    def __init__(self, line: Pipeline, length: int, vector: int) -> None:
        self._plan, self._line, self._vector = line.plan, line, vector
        self._rows = self._nearby = line.room(self._plan.size - 1, length)
        if self._plan.link == "host":  # a copy engine crosses PCIe faster than the sum's loads would
            self._nearby = self._plan.empty(self._rows.shape, self._rows.dtype)

    def at(self, peer: int) -> Tensor:
        """Our row of `peer`'s inbox."""
        me = self._plan.rank
        return self._plan.on_peer(self._rows[me - (me > peer)], peer)

    def fetching(self, peer: int, start: int, stop: int) -> Copies:
        """The copies that must follow the arrival of this part of `peer`'s share."""
        part = (peer - (peer > self._plan.rank), slice(start, stop))
        return [] if self._nearby is self._rows else [(self._nearby[part], self._rows[part])]

    def add(self, stream: int, own: Tensor, out: Tensor, start: int = 0) -> None:
        """`out` is the sum of `own` and the shares from element `start` on. Both are vectors or matrices."""
        plan, count, inner_size = self._plan, out.numel(), out.shape[-1]
        if count == 0:
            return
        constants = chunks.constants(plan, self._vector, beside_gemm=True)
        constants |= {"RANKS": plan.size, "BLOCK": constants["BLOCK"] // padded(plan.size)}
        programs = min(plan.hardware.sms, cdiv(count, constants["BLOCK"]))
        message = Message(count, inner_size, cdiv(count, programs * self._vector) * self._vector)
        own_gap, out_gap = (x.stride(0) - inner_size if count > inner_size else 0 for x in (own, out))
        tensors = (own, self._nearby[:, start:], out)
        for pointers in _in_any_alignment(tensors) if plan.dry_run and self._vector == 1 else [tensors]:
            args = (*pointers, message, own_gap, self._rows.shape[1], out_gap)
            self._line.steps.append(
                Launch(stream_sync.tilewire_sum_shares, programs, args, constants, stream)
            )


def _in_any_alignment(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Other token counts cut odd rows at other elements, and Triton compiles a pointer's alignment in."""
    return product(*([x.as_strided((1,), (1,), offset) for offset in (0, 1)] for x in tensors))
