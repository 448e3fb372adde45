"""Transfers by copy engine, chunk by chunk, on side streams that tiny kernels pace.

Each chunk has a place of its own in the workspace, so nothing is reused within a call. Steps are listed in
an order that would also work one after another, as they run where all streams share one hardware queue.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from tilewire.kernels import stream_sync
from tilewire.kernels.chunks import padded
from tilewire.ops import _rounds as rounds
from tilewire.ops._rounds import NO_GATE, Gate, cdiv
from tilewire.runtime import Copy, Launch, Launcher, Step, Wait

CURRENT, SEND, RECEIVE, COLLECT = range(4)  # streams

_PAUSE_SECONDS = 1e-5
_MOST_COPIES = 24
_SMALL = {"num_warps": 4, "maxnreg": 48}  # three fit on each SM beside the GEMM

Copies = Iterable[tuple[torch.Tensor, torch.Tensor]]  # each a destination and a source


class Receipt(NamedTuple):
    """The step that a sender posts after some copies. Each stream posts in a lane of its own."""

    lane: int
    step: int


def copy_pause(launcher: Launcher) -> float:
    """Seconds to start a copy, with the kernels that pace it. Ranks that share a card wait longer."""
    return _PAUSE_SECONDS * max(1, launcher.hardware.ranks_per_card / 2)


def count_chunks(launcher: Launcher, nbytes: int, copies: int = 1) -> int:
    """For `nbytes` that travel in `copies` copies a chunk."""
    if launcher.hardware.arch == "cpu":
        return max(1, min(3, nbytes // 4096))
    # Each chunk adds its pauses, and shortens the time to fill the pipeline. This balances the two.
    balanced = math.sqrt(nbytes / launcher.speeds.copies / (copies * copy_pause(launcher)))
    return max(1, min(_MOST_COPIES // copies, round(balanced)))


def count_all_reduce_chunks(launcher: Launcher, nbytes: int) -> int:
    """Two ranks swap whole chunks, and more send a share of each to every rank."""
    return count_chunks(launcher, nbytes, 1 if launcher.size == 2 else launcher.size)


def ranges(length: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def even_ranges(length: int, chunks: int, multiple: int = 1) -> list[tuple[int, int]]:
    return ranges(length, cdiv(length, chunks * multiple) * multiple)


def wave_ranges(length: int, chunks: int, multiple: int, gate: Gate) -> list[tuple[int, int]]:
    """Up to `chunks` ranges of a GEMM's product, each complete as a wave of its tiles ends.

    A range that reached into the next wave would hold the link idle until that had ended too.
    """
    if not gate.producers:
        return even_ranges(length, chunks, multiple)
    waves = cdiv(cdiv(length, gate.band) * gate.tiles_n, gate.producers)
    stops = {0, length}
    for chunk in range(1, chunks):
        groups = max(1, chunk * waves // chunks) * gate.producers // (gate.group_m * gate.tiles_n)
        stops.add(min(groups * gate.group_m * gate.band // multiple * multiple, length))
    return list(pairwise(sorted(stops)))


def within_segments(start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range that runs over segments of `length` into (segment, start, stop)."""
    for segment in range(start // length, cdiv(stop, length)):
        yield segment, max(start - segment * length, 0), min(stop - segment * length, length)


class Pipeline:
    """The steps of one call. `first` are the kernels that produce its data, on the current stream."""

    def __init__(self, launcher: Launcher, like: torch.Tensor, *first: Launch, gate: Gate = NO_GATE) -> None:
        self._launcher, self._gate = launcher, gate
        self._workspace, self._used = launcher.workspace(like.dtype), 0
        # Starting with the next rank, so that no rank is everyone's first.
        self.others = [(launcher.rank + distance) % launcher.size for distance in range(1, launcher.size)]
        self._posted = dict.fromkeys((SEND, RECEIVE), 0)
        self.steps: list[Step] = [*first]
        self._pace(RECEIVE, stream_sync.tilewire_begin)

    @staticmethod
    def capacity(launcher: Launcher, like: torch.Tensor) -> int:
        """Elements that one call can pass, leaving room to align the chunks."""
        return launcher.workspace_bytes * 3 // 4 // like.element_size()

    def _pace(self, stream: int, kernel: Any, *args: Any) -> None:
        waits = kernel is stream_sync.tilewire_await_peers
        self.steps.append(Launch(kernel, 1, args, _SMALL, stream, holds_back_copies=waits))

    def room(self, *shape: int) -> torch.Tensor:
        count = torch.Size(shape).numel()
        self._used += count
        return self._workspace[self._used - count : self._used].view(shape)

    def after_tiles(self, stream: int, stop: int, segment: int) -> None:
        """Hold `stream` until the GEMM has written `stop` elements, in runs of `segment`."""
        if self._gate.producers:
            self._pace(stream, stream_sync.tilewire_await_tiles, stop, segment, *self._gate)

    def after(self, stream: int, *others: int) -> None:
        self.steps += [Wait(stream, other) for other in others]

    def copy(self, stream: int, copies: Copies) -> None:
        for dst, src in copies:
            if self._launcher.in_host_memory(dst) and self._launcher.in_host_memory(src):
                by_way_of = torch.empty_like(src)  # or the CPU would copy it, at a tenth of the link's rate
                self.steps += [Copy(by_way_of, src, stream), Copy(dst, by_way_of, stream)]
            elif src.numel():
                self.steps.append(Copy(dst, src, stream))

    def send(self, stream: int, copies: Copies) -> Receipt:
        """Copy into the workspace, ours or a peer's, and tell every rank."""
        self.copy(stream, copies)
        self._posted[stream] += 1
        receipt = Receipt(stream, self._posted[stream])
        self._pace(stream, stream_sync.tilewire_post, *receipt)
        return receipt

    def receive(self, stream: int, receipt: Receipt, copies: Copies = ()) -> None:
        """Copy out of the workspace, once every rank has made the `send` that gave this `receipt`."""
        self._pace(stream, stream_sync.tilewire_await_peers, *receipt)
        self.copy(stream, copies)

    def report(self, step: int) -> None:
        """Tell a GEMM that follows the `RECEIVE` stream how far that has got."""
        self._pace(RECEIVE, stream_sync.tilewire_report, step)

    def finish(self, out: torch.Tensor, *last: Launch) -> list[Step]:
        """`last` are the kernels that consume the data. `out` is dense, and is poisoned after a fault."""
        sides = dict.fromkeys(step.stream for step in self.steps if step.stream)
        closing = Launch(stream_sync.tilewire_finish, 1, (out.view(-1).view(torch.int8), out.nbytes), _SMALL)
        return [*self.steps, *last, *(Wait(CURRENT, side) for side in sides), closing]


class Inbox:
    """Where the other ranks' shares of a sum arrive: a row of `length` elements for each."""

    def __init__(self, launcher: Launcher, line: Pipeline, length: int, vector: int) -> None:
        self._launcher, self._line, self._vector = launcher, line, vector
        self._rows = self._nearby = line.room(launcher.size - 1, length)
        if launcher.link == "host":  # a copy engine crosses PCIe faster than the sum's loads would
            self._nearby = torch.empty_like(self._rows)

    def at(self, peer: int) -> torch.Tensor:
        """Our row of `peer`'s inbox."""
        me = self._launcher.rank
        return self._launcher.on_peer(self._rows[me - (me > peer)], peer)

    def fetching(self, peer: int, start: int, stop: int) -> Copies:
        """The copies that must follow the arrival of this part of `peer`'s share."""
        part = (peer - (peer > self._launcher.rank), slice(start, stop))
        return [] if self._nearby is self._rows else [(self._nearby[part], self._rows[part])]

    def add(self, stream: int, own: torch.Tensor, out: torch.Tensor, start: int = 0) -> None:
        """`out` is the sum of `own` and the shares from element `start` on."""
        launcher, count = self._launcher, out.numel()
        if count == 0:
            return
        constants = rounds.constants(launcher, self._vector, beside_gemm=True)
        constants |= {"RANKS": launcher.size, "BLOCK": constants["BLOCK"] // padded(launcher.size)}
        programs = min(launcher.hardware.sms, cdiv(count, constants["BLOCK"]))
        args = (own, self._nearby[:, start:], out, count, self._rows.shape[1])
        self._line.steps.append(Launch(stream_sync.tilewire_sum_shares, programs, args, constants, stream))
