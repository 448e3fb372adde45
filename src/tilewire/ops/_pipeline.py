"""Transfers by copy engine, chunk by chunk, on side streams that tiny kernels pace.

Each chunk has a place of its own in the workspace, so nothing is reused within a call. Steps are listed in
an order that would also work one after another, as they run where all streams share one hardware queue.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewire.ops import _rounds as rounds
from tilewire.ops._kernels import relay
from tilewire.ops._rounds import NO_GATE, Gate, cdiv
from tilewire.runtime._engine import Engine
from tilewire.runtime._steps import Copy, Join, Launch, Step

SEND, RECEIVE, COLLECT = 1, 2, 3  # streams
_SHARES, _RESULTS = 1, 2  # lanes: shares are on their way to an owner, results on their way to everyone

COPY_BYTES = 2 << 20  # a copy's start-up, and the kernels round it, cost about what 0.5 MB does on PCIe
MOST_CHUNKS = 16
_SMALL = {"num_warps": 4, "maxnreg": 48}  # three fit on each SM beside the GEMM


def count_chunks(engine: Engine, nbytes: int) -> int:
    if engine.hardware.arch == "cpu":
        return max(1, min(3, nbytes // 4096))
    return max(1, min(MOST_CHUNKS, nbytes // (COPY_BYTES * engine.size)))


def chunk_length(engine: Engine, length: int, unit_bytes: int, multiple: int = 1) -> int:
    """How many of `length` units to move at once."""
    return cdiv(cdiv(length, count_chunks(engine, length * unit_bytes)), multiple) * multiple


def ranges(length: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def within_segments(start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range that runs over segments of `length` into (segment, start, stop)."""
    for segment in range(start // length, cdiv(stop, length)):
        yield segment, max(start - segment * length, 0), min(stop - segment * length, length)


class Pipeline:
    """The steps of one call. `first` are the kernels that produce its data, on the current stream."""

    def __init__(self, engine: Engine, like: torch.Tensor, *first: Launch, gate: Gate = NO_GATE) -> None:
        self._engine, self._gate = engine, gate
        self._workspace, self._used = engine.workspace(like.dtype), 0
        # Starting with the next rank, so that no rank is everyone's first.
        self.others = [(engine.rank + distance) % engine.size for distance in range(1, engine.size)]
        self._posted = {_SHARES: 0, _RESULTS: 0}
        self.steps: list[Step] = [*first]
        self._pace(RECEIVE, relay.tilewire_begin)

    @staticmethod
    def capacity(engine: Engine, like: torch.Tensor) -> int:
        """Elements that one call can pass, leaving room to align the chunks."""
        return engine.workspace_bytes * 3 // 4 // like.element_size()

    def _pace(self, stream: int, kernel: Any, *args: Any) -> None:
        waits = kernel is relay.tilewire_await_peers
        self.steps.append(Launch(kernel, 1, args, _SMALL, stream, holds_back_copies=waits))

    def _copy(self, stream: int, dst: torch.Tensor, src: torch.Tensor) -> None:
        if src.numel():
            self.steps.append(Copy(dst, src, stream))

    def _post(self, stream: int, lane: int) -> int:
        self._posted[lane] += 1
        self._pace(stream, relay.tilewire_post, lane, self._posted[lane])
        return self._posted[lane]

    def room(self, *shape: int) -> torch.Tensor:
        count = torch.Size(shape).numel()
        self._used += count
        return self._workspace[self._used - count : self._used].view(shape)

    def after_tiles(self, stop: int, segment: int, shards: int = 1) -> None:
        """Send nothing more until the GEMM has written `stop` elements of each shard."""
        if self._gate.producers:
            for stream in SEND, RECEIVE:  # our own share is read where the GEMM leaves it
                self._pace(stream, relay.tilewire_await_tiles, stop, segment, shards, *self._gate)

    def reduce(
        self, shares: Sequence[torch.Tensor], out: torch.Tensor, stride: int, vector: int, programs: int
    ) -> torch.Tensor:
        """Send each rank its share, and sum ours into `out`. Returns the inbox, whose own row is unused."""
        engine, me = self._engine, self._engine.rank
        inbox = self.room(engine.size, stride)
        for peer in self.others:
            self._copy(SEND, engine.on_peer(inbox[me, : shares[peer].numel()], peer), shares[peer])
        self._pace(RECEIVE, relay.tilewire_await_peers, _SHARES, self._post(SEND, _SHARES))
        nearby, count = inbox, out.numel()
        if engine.link == "host":
            nearby = torch.empty(inbox.shape, dtype=inbox.dtype, device=out.device)
            for peer in self.others:
                self._copy(RECEIVE, nearby[peer, :count], inbox[peer, :count])
        if count:
            constants = rounds.constants(engine, vector, beside_gemm=True)
            constants |= {"RANKS": engine.size, "BLOCK": constants["BLOCK"] // 8}
            programs = min(programs, cdiv(count, constants["BLOCK"]))
            args = (shares[me], nearby, out, count, stride)
            self.steps.append(Launch(relay.tilewire_sum_shares, programs, args, constants, RECEIVE))
        return inbox

    def offer(self, stream: int, outbox: torch.Tensor, data: torch.Tensor) -> int:
        """Put `data` where every rank can fetch it; returns the step that says so."""
        self._copy(stream, outbox, data)
        return self._post(stream, _RESULTS)

    def fetch(
        self, stream: int, step: int | None, copies: Sequence[tuple[torch.Tensor, torch.Tensor, int]]
    ) -> None:
        """Once all have offered `step`, make each (destination, source, rank that holds the source) copy."""
        if step is not None:
            self._pace(stream, relay.tilewire_await_peers, _RESULTS, step)
        for dst, src, holder in copies:
            self._copy(stream, dst, src if holder == self._engine.rank else self._engine.on_peer(src, holder))

    def report(self, step: int) -> None:
        """Tell a GEMM that follows the `RECEIVE` stream how far that has got."""
        self._pace(RECEIVE, relay.tilewire_report, step)

    def finish(self, out: torch.Tensor, *last: Launch) -> list[Step]:
        """`last` are the kernels that consume the data. `out` is dense, and is poisoned after a fault."""
        closing = Launch(relay.tilewire_finish, 1, (out.view(-1).view(torch.int8), out.nbytes), _SMALL)
        return [*self.steps, *last, Join(), closing]
