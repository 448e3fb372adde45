"""Finds the moment when no rank can go on.

A rank is stuck when it has looked at everything that its programs wait for, found no change, and no rank
has made progress since just before it looked. If every rank is stuck at the same count of progress, or is in
a host barrier that a stuck rank has yet to reach, nobody will ever write again.
"""

from collections.abc import Callable

from tilewire.interpreter.checker.shadow import Shadow


class Deadlocks:
    def __init__(self, shadow: Shadow, rank: int) -> None:
        states, self._rank = shadow.states, rank
        self._progress, self._stuck_at = states["progress"], states["stuck_at"]
        self._barriers, self._waits = states["barriers"], states["waits"]
        self._looked_at = self._described_at = -1

    def made_progress(self) -> None:
        """Call after anything that could wake a program, before the next `idle` or `enter_barrier`."""
        self._progress[self._rank] += 1

    def enter_barrier(self) -> None:
        self.made_progress()
        self._barriers[self._rank] += 1

    def idle(self, describe_waits: Callable[[], str]) -> str | None:
        """Call after each look that found nothing to run. Returns who waits for what, if all are stuck."""
        # Read in this order, the progress counts all that a rank did before it entered its barrier.
        barriers = self._barriers.tolist()
        progress, before_the_look = int(self._progress.sum()), self._looked_at
        self._looked_at = progress
        if progress != before_the_look:
            return None
        if self._described_at != self._progress[self._rank]:
            self._described_at = int(self._progress[self._rank])
            self._waits[self._rank] = describe_waits().encode()
        self._stuck_at[self._rank] = progress

        lines = []
        for rank, stuck_at in enumerate(self._stuck_at.tolist()):
            if barriers[rank] > barriers[self._rank]:
                lines.append(f"  rank {rank} waits on the host for the others, in a barrier or at its end")
            elif stuck_at == progress:
                lines.append(self._waits[rank].decode(errors="replace"))
            else:
                return None
        return "\n".join(lines)
