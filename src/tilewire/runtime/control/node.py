"""Agreement between the ranks' hosts, and the one place where a fault becomes an exception."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewire.errors import MismatchError, RankFailure, TilewireError, WaitTimeout
from tilewire.language import layout
from tilewire.runtime.control.shm_store import Progress, ShmStore, name_ranks

_T = TypeVar("_T")

CLOSE = "close()"


class LeftFirst(Exception):
    """This rank has stopped waiting for the others to close. That is no fault: they go on without it."""


def each_side(headline: str, sides: Sequence[str]) -> str:
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in enumerate(sides):
        ranks_by_side.setdefault(side, []).append(rank)
    return "\n".join([f"{headline}:", *(f"  {name_ranks(r)}: {side}" for side, r in ranks_by_side.items())])


def left_early(rank: int, waiter: int, waiting_in: str) -> RankFailure:
    return RankFailure(f"rank {rank} finished early, while rank {waiter} waits for it in {waiting_in}")


class Control:
    def __init__(self, shm: ShmStore, timeout: float) -> None:
        self.shm, self.timeout = shm, timeout
        self.rank, self.size = shm.rank, shm.size
        self.locate: Callable[[int], str] = "heap offset {}".format
        self.activity = "a kernel"  # the last thing that this rank queued
        self.delivered = False  # whether the user's thread has been given the fault
        self._abort_flag = shm.abort_flag

    def exchange(
        self, topic: str, value: _T, *, timeout: float | None = None, progress: Progress | None = None
    ) -> list[_T]:
        """Every rank's `value`. All must come with the same `topic`."""
        try:
            gathered = self.shm.exchange(
                topic, value, timeout=timeout or self.timeout, check=self.raise_if_failed, progress=progress
            )
        except WaitTimeout as error:
            if topic == CLOSE and not self.failed:
                self.shm.leave()
                raise LeftFirst from None
            raise self.fail(error) from None
        topics = [their_topic for their_topic, _ in gathered]
        if topics.count(topic) != self.size:
            self.raise_if_failed()  # a kernel may know better what differs
            if CLOSE in topics:
                waiter = next(rank for rank, theirs in enumerate(topics) if theirs != CLOSE)
                raise self.fail(left_early(topics.index(CLOSE), waiter, topics[waiter]))
            raise self.fail(MismatchError(each_side("ranks make different calls", topics)))
        return [their_value for _, their_value in gathered]

    def require_equal(self, headline: str, sides: Sequence[Any]) -> None:
        if any(side != sides[0] for side in sides):
            raise self.fail(MismatchError(each_side(headline, [str(side) for side in sides])))

    def fail(self, error: TilewireError) -> TilewireError:
        """End the world for every rank; returns `error`, for the caller to raise."""
        if not self.failed:
            self.shm.post_failure(error)
        self.delivered = True
        return error

    @property
    def failed(self) -> bool:
        return bool(self._abort_flag[0])

    def raise_if_failed(self) -> None:
        if self._abort_flag[0]:
            self.delivered = True
            raise self.fault()

    def fault(self) -> Exception:
        """What set the abort flag. Every rank reads the same store, so every rank tells the cause."""
        for _ in range(100):  # the flag can be seen a moment before the report that was written first
            faulted = [rank for rank in range(self.size) if self.shm.reports[rank, layout.FAULT.value]]
            faulted.sort(key=lambda rank: rank != self.rank)
            # Hosts post only a first failure. A kernel's may follow from it, as after an aborted transfer.
            causes = [*self.shm.failures(), *map(self._explain, faulted)]
            if causes:
                alike = dict.fromkeys(str(cause) for cause in causes if type(cause) is type(causes[0]))
                return type(causes[0])("\n".join(alike))
            time.sleep(0.01)
        return RankFailure("a rank aborted and gave no reason")

    def _explain(self, rank: int) -> TilewireError:
        fields = (layout.FAULT, layout.PROGRAM, layout.FLAG, layout.WANTED, layout.SEEN)
        fault, program, flag, wanted, seen = (int(self.shm.reports[rank, field.value]) for field in fields)
        who = f"rank {rank}, program {program}"
        if fault == layout.MISMATCH.value:
            sides = sorted([(rank, wanted), (flag, seen)])
            lines = (f"  rank {side}: {self.shm.recall_call(side, signature)}" for side, signature in sides)
            return MismatchError("\n".join(["ranks make different calls:", *lines]))
        if fault == layout.NODES_DIFFER.value:
            ours, theirs = (self.shm.recall_call(rank, signature) for signature in (wanted, seen))
            return MismatchError(f"nodes make different calls:\n  this node: {ours}\n  node {flag}: {theirs}")
        if fault == layout.SIZES_DIFFER.value:
            return MismatchError(
                "ranks disagree about the sizes of an all-to-all; rank r's gather_sizes[s] must be "
                "rank s's scatter_sizes[r]"
            )
        if fault == layout.NEEDS_ATOMICS.value:
            return TilewireError(
                f"{who} called tw.signal(op='add'), but world.has_atomics is False on this link; "
                "give each sender its own flag and use op='set'"
            )
        if fault == layout.OTHER_NODE.value:
            return TilewireError(
                f"a kernel addressed the world's rank {flag}, which is not on its node; tw.remote, tw.signal "
                "and tw.barrier reach one node only, so use world.node.peers, and collectives between nodes"
            )
        if fault == layout.NO_EPOCH.value:
            return TilewireError(
                f"{who} read tw.epoch or tw.launch_count in a kernel launched as kernel[grid](...), which "
                "advances neither; launch it as world.launch(kernel, grid, ...), with world.peers among its "
                "arguments"
            )
        if fault == layout.CONCURRENT_CALLS.value:
            return TilewireError(
                f"rank {rank} began an operation before the one before it had ended; replay a "
                "torch.cuda.graph on the stream of the world's other calls, or capture it with world.capture"
            )
        if fault == layout.NO_SUCH_EXPERT.value:
            return TilewireError(
                f"rank {rank} routed a token to expert {seen}; ids must be from 0 to {wanted - 1}, or -1"
            )
        if fault == layout.TOO_MANY_TOKENS.value:
            return TilewireError(f"rank {rank} has {seen} tokens to dispatch, and max_tokens is {wanted}")
        if fault == layout.GRID_TOO_LARGE.value:
            return TilewireError(f"{who} called tw.barrier, which serves grids of up to {wanted} programs")
        ahead = self.shm.waiting_ahead(rank)
        return WaitTimeout(
            f"{who} gave up after {self.timeout:g} s waiting on {self.locate(flag)}: "
            f"wanted {wanted}, saw {seen}"
            + "".join(f"; rank {peer} had gone on to {topic}" for peer, topic, _ in ahead)
        )
